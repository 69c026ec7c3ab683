"""Refined clips and long videos, made by hand from stock calls."""

import diffusers
import numpy as np
import PIL.Image
import torch

from tests.memory.placed import build


def levels(frames):
    return (np.asarray(frames) * 255).round().astype(np.uint8)


def assert_same_frames(actual, expected):
    """A level may round the other way, and the next window then starts from that."""
    assert np.shape(actual) == np.shape(expected)
    errors = np.abs(np.asarray(actual, int) - expected).mean((1, 2, 3))
    assert errors.max() < 0.01, errors


def from_pictures(pipe, picture, prompts, seed, **arguments):
    """Each window starts from the last frame so far, and its own first frame is left out."""
    generator, frames = torch.Generator().manual_seed(seed), []
    for prompt in prompts:
        window = levels(pipe(image=picture, prompt=prompt, generator=generator, **arguments).frames[0])
        frames, picture = [*frames, *window[bool(frames) :]], PIL.Image.fromarray(window[-1])
    return np.array(frames)


def with_masks(pipe, prompts, seed, overlap, frames=(), control=None, **arguments):
    """VACE keeps the last frames so far, and fills in the rest."""
    generator, frames, length = torch.Generator().manual_seed(seed), list(frames), arguments["num_frames"]
    size = arguments["width"], arguments["height"]
    grey, black, white = (PIL.Image.new("RGB", size, (level,) * 3) for level in (128, 0, 255))
    for prompt in prompts:
        kept = list(map(PIL.Image.fromarray, frames[-overlap:]))
        new = control[len(frames) :][: length - len(kept)] if control else [grey] * (length - len(kept))
        given = {"video": kept + new, "mask": [black] * len(kept) + [white] * len(new)} if kept or control else {}
        frames += list(levels(pipe(prompt=prompt, generator=generator, **given, **arguments).frames[0])[len(kept) :])
    return np.array(frames)


@torch.no_grad()
def refined(pipe, draft, picture, sigmas, generator, **arguments):
    """The noised draft is the latents of an image-to-video call over the last `sigmas`."""
    vae, size = pipe.vae, {side: arguments[side] for side in ("height", "width")}
    mean, spread = (torch.tensor(vae.config[name]).view(1, -1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    video = pipe.video_processor.preprocess_video(list(map(PIL.Image.fromarray, draft)), **size)
    clean = (vae.encode(video).latent_dist.mode() - mean) / spread
    latents = (1 - sigmas[0]) * clean + sigmas[0] * torch.randn(clean.shape, generator=generator)
    call = {"latents": latents, "num_frames": len(draft), "num_inference_steps": len(sigmas)}
    return levels(at_sigmas(pipe, sigmas)(image=picture, **arguments | call).frames[0])


def at_sigmas(pipe, sigmas):
    pipe.scheduler = own = diffusers.FlowMatchEulerDiscreteScheduler()
    own.set_timesteps = lambda _, device: type(own).set_timesteps(own, device=device, sigmas=np.array(sigmas))
    return pipe


def wan_22():
    """Image to video with two experts."""
    pipe = build("wan-i2v-two-experts")
    pipe.vae.register_to_config(latents_mean=[0.1, -0.2, 0.3, 0], latents_std=[0.5, 1, 2, 1.5])
    return pipe
