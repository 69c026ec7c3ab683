"""Video to video with both of Wan 2.2's experts, for which diffusers' pipeline has no place."""

import copy
import functools
from typing import Any

import torch
from diffusers import SchedulerMixin, WanPipeline, WanVideoToVideoPipeline
from PIL import Image
from torch import Tensor

from ..errors import UsageError


class WanExpertsVideoToVideoPipeline(WanPipeline):
    """The text-to-video loop, which chooses the expert, entered partway with the noised video for its latents."""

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
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "np",
        attention_kwargs: dict[str, Any] | None = None,
        max_sequence_length: int = 512,
    ) -> Any:
        if (steps := int(num_inference_steps * strength)) < 1:
            raise UsageError(f"A strength of {strength} leaves none of the {num_inference_steps} steps. Raise either.")
        own: Any = vars(self)  # Within a call, `self.scheduler` is a stand-in.
        whole = own["scheduler"]
        own.update(scheduler=_last_steps_of(whole, steps), _video=video)
        try:
            return super().__call__(
                prompt=prompt,
                negative_prompt=negative_prompt,
                height=height,
                width=width,
                num_frames=len(video),
                num_inference_steps=num_inference_steps,
                guidance_scale=guidance_scale,
                guidance_scale_2=guidance_scale_2,
                num_videos_per_prompt=num_videos_per_prompt,
                generator=generator,
                output_type=output_type,
                attention_kwargs=attention_kwargs,
                max_sequence_length=max_sequence_length,
            )
        finally:
            own.update(scheduler=whole, _video=None)

    def prepare_latents(
        self,
        batch_size: int,
        channels: int,
        height: int,
        width: int,
        num_frames: int,
        dtype: torch.dtype,
        device: torch.device,
        generator: torch.Generator | list[torch.Generator] | None,
        latents: None,
    ) -> Tensor:
        video = self.video_processor.preprocess_video(self._video, height=height, width=width).to(device, dtype)
        first_timestep = self.scheduler.timesteps[:1].repeat(batch_size)
        return WanVideoToVideoPipeline.prepare_latents(
            self, video, batch_size, channels, height, width, dtype, device, generator, None, first_timestep
        )


def _last_steps_of(scheduler: SchedulerMixin, steps: int) -> SchedulerMixin:
    """A copy whose schedule has only the end of the one that it is asked for."""
    shortened = copy.copy(scheduler)
    shortened.__class__, shortened.steps_kept = _shortened_class(scheduler.__class__), steps
    return shortened


@functools.cache
def _shortened_class(stock: Any) -> type:
    def set_timesteps(scheduler: Any, num_inference_steps: int, device: torch.device) -> None:
        getattr(stock, "whole_class", stock).set_timesteps(scheduler, num_inference_steps, device=device)
        skipped = max(0, num_inference_steps - scheduler.steps_kept) * scheduler.order
        scheduler.timesteps, scheduler.sigmas = scheduler.timesteps[skipped:], scheduler.sigmas[skipped:]

    members = {"set_timesteps": set_timesteps, "whole_class": getattr(stock, "whole_class", stock)}
    return type(stock.__name__, (stock,), members)
