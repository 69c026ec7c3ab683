"""Redrawing a clip with Wan 2.2's two experts, or with its first picture held. diffusers' pipeline can do neither.

Each is a stock loop that is entered partway, with the noised clip for its latents.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import DiffusionPipeline, WanImageToVideoPipeline, WanPipeline, WanVideoToVideoPipeline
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
        with _entering_partway(self, locals()) as arguments:
            return super().__call__(**arguments)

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
        with _entering_partway(self, locals()) as arguments:
            return super().__call__(**arguments | {"image": video[0] if image is None else image})

    def prepare_latents(self, image: Tensor, *stock: Any) -> tuple[Tensor, ...]:
        *shape_and_noise, _, last_image = stock
        return super().prepare_latents(image, *shape_and_noise, _noised_video(self, *shape_and_noise), last_image)


@contextmanager
def _entering_partway(pipe: DiffusionPipeline, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """From a call's own arguments to those of the stock loop, whose schedule then has only its last steps."""
    arguments = {name: value for name, value in given.items() if name not in ("self", "__class__")}
    video, strength, all_steps = arguments.pop("video"), arguments.pop("strength"), arguments["num_inference_steps"]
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
        yield arguments | {"num_frames": frames}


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
