"""Redrawing a clip with Wan 2.2's two experts, or with its first picture held. diffusers' pipeline can do neither.

Each is a stock loop that is entered partway, with the noised clip for its latents.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import WanImageToVideoPipeline, WanPipeline, WanVideoToVideoPipeline
from PIL import Image
from torch import Tensor

from ..errors import UsageError
from ..runtime.hooks import attached

_Generators = torch.Generator | list[torch.Generator] | None


class WanExpertsVideoToVideoPipeline(WanPipeline):
    def __call__(
        self,
        video: list[Image.Image],
        prompt: str | list[str] | None = None,
        negative_prompt: str | list[str] | None = None,
        strength: float = 0.8,
        height: int = 480,
        width: int = 832,
        num_inference_steps: int = 50,
        guidance_scale: float = 5.0,
        guidance_scale_2: float | None = None,
        num_videos_per_prompt: int = 1,
        generator: _Generators = None,
        output_type: str = "np",
        attention_kwargs: dict[str, Any] | None = None,
        max_sequence_length: int = 512,
    ) -> Any:
        with _entering_partway(self, video, strength, num_inference_steps) as frames:
            return super().__call__(
                prompt=prompt,
                negative_prompt=negative_prompt,
                height=height,
                width=width,
                num_frames=frames,
                num_inference_steps=num_inference_steps,
                guidance_scale=guidance_scale,
                guidance_scale_2=guidance_scale_2,
                num_videos_per_prompt=num_videos_per_prompt,
                generator=generator,
                output_type=output_type,
                attention_kwargs=attention_kwargs,
                max_sequence_length=max_sequence_length,
            )

    def prepare_latents(self, *stock: Any) -> Tensor:
        return _noised_video(self, *stock[:8])


class WanImageAndVideoToVideoPipeline(WanImageToVideoPipeline):
    """With no `image`, the video's first frame is held."""

    def __call__(
        self,
        video: list[Image.Image],
        image: Image.Image | None = None,
        last_image: Image.Image | None = None,
        prompt: str | list[str] | None = None,
        negative_prompt: str | list[str] | None = None,
        strength: float = 0.8,
        height: int = 480,
        width: int = 832,
        num_inference_steps: int = 50,
        guidance_scale: float = 5.0,
        guidance_scale_2: float | None = None,
        num_videos_per_prompt: int = 1,
        generator: _Generators = None,
        output_type: str = "np",
        attention_kwargs: dict[str, Any] | None = None,
        max_sequence_length: int = 512,
    ) -> Any:
        with _entering_partway(self, video, strength, num_inference_steps) as frames:
            return super().__call__(
                image=video[0] if image is None else image,
                last_image=last_image,
                prompt=prompt,
                negative_prompt=negative_prompt,
                height=height,
                width=width,
                num_frames=frames,
                num_inference_steps=num_inference_steps,
                guidance_scale=guidance_scale,
                guidance_scale_2=guidance_scale_2,
                num_videos_per_prompt=num_videos_per_prompt,
                generator=generator,
                output_type=output_type,
                attention_kwargs=attention_kwargs,
                max_sequence_length=max_sequence_length,
            )

    def prepare_latents(self, image: Tensor, *stock: Any) -> tuple[Tensor, ...]:
        *shape_and_noise, _, last_image = stock
        return super().prepare_latents(image, *shape_and_noise, _noised_video(self, *shape_and_noise), last_image)


@contextmanager
def _entering_partway(pipe: Any, video: list[Image.Image], strength: float, all_steps: int) -> Iterator[int]:
    """The schedule has only its last steps. It gives the number of frames that are redrawn."""
    if (steps := int(all_steps * strength)) < 1:
        raise UsageError(f"A strength of {strength} leaves none of the {all_steps} steps. Raise either.")
    own: Any = vars(pipe)  # Within a call, `pipe.scheduler` is a stand-in.
    scheduler, set_all_timesteps = own["scheduler"], own["scheduler"].set_timesteps

    @functools.wraps(set_all_timesteps)
    def set_timesteps(*args: Any, **kwargs: Any) -> None:
        set_all_timesteps(*args, **kwargs)
        skipped = max(0, all_steps - steps) * scheduler.order
        scheduler.timesteps, scheduler.sigmas = scheduler.timesteps[skipped:], scheduler.sigmas[skipped:]

    frames = len(video) - (len(video) - 1) % pipe.vae_scale_factor_temporal  # The VAE reads no others.
    with attached([(vars(scheduler), "set_timesteps", set_timesteps), (own, "_video", video[:frames])]):
        yield frames


def _noised_video(
    pipe: Any,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    num_frames: int,
    dtype: torch.dtype,
    device: torch.device,
    generator: _Generators,
) -> Tensor:
    video = pipe.video_processor.preprocess_video(pipe._video, height=height, width=width).to(device, dtype)
    first_timestep = pipe.scheduler.timesteps[:1].repeat(batch_size)
    return WanVideoToVideoPipeline.prepare_latents(
        pipe, video, batch_size, channels, height, width, dtype, device, generator, None, first_timestep
    )
