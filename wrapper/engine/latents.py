"""Reading a pipeline's latents without its help: where they are heading, how they lie, and what colours they are."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..plans.geometry import Geometry, first_setting
from ..runtime.watching import Step
from ..traits import WITH_FRAMES_BEFORE_CHANNELS

_SIDE = 16  # of the latents that are made up
_PATCH = 2  # of equal latents. A decoder gives the texture of single ones little weight.
_SPREAD = 0.7  # of those latents. At 1, many of their colours would be clipped.
_CHANNELS_FOR_A_TRIAL = 4


def finished_latents(step: Step) -> Tensor:
    """The step's estimate of the clean latents."""
    scheduler, latents = step.scheduler, step.output[0]
    config = scheduler.config
    if len(step.output) > 1 and isinstance(step.output[1], Tensor):
        return step.output[1]
    if config.get("predict_x0") or "++" in config.get("algorithm_type", ""):  # These solvers keep their estimates.
        return scheduler.model_outputs[-1]
    if "FlowMatch" in type(scheduler).__name__:
        return latents + (scheduler.sigmas[-1] - scheduler.sigmas[scheduler.step_index]) * step.prediction
    if config.get("prediction_type") == "epsilon" and not hasattr(scheduler, "sigmas"):
        signal = scheduler.alphas_cumprod[int(scheduler.timesteps[min(-1, step.done - step.total)])]
        return (latents - (1 - signal).sqrt() * step.prediction) / signal.sqrt()
    return latents


def as_maps(latents: Tensor, geometry: Geometry, frames: int | None, shapes: Sequence[float]) -> Tensor | None:
    """(batch, frames, channels, rows, columns), or None if they lie in a way that is not known.

    `frames` are the result's, if they are known. A row of tokens does not say its shape, so it is taken to have the
    nearest to one of `shapes`, each of which is a height over a width.
    """
    count = None if frames is None else geometry.latent_frames(frames)
    if latents.ndim == 3:
        tokens, left_over = divmod(latents.shape[1], count or 1)
        if left_over:
            return None
        heights = (rows for rows in range(1, tokens + 1) if tokens % rows == 0)
        rows = min(heights, key=lambda rows: min(abs(math.log(rows**2 / tokens / shape)) for shape in shapes))
        maps = latents.unflatten(1, (-1, rows, tokens // rows)).movedim(-1, 2)
    elif latents.ndim == 4:
        maps = latents[:, None]
    else:
        maps = latents.flatten(0, -5)
        maps = (
            maps if type(geometry.denoiser).__name__.startswith(WITH_FRAMES_BEFORE_CHANNELS) else maps.transpose(1, 2)
        )
    patch = math.isqrt(maps.shape[2] // geometry.latent_channels)
    if maps.shape[2] != patch**2 * geometry.latent_channels:
        return None
    return functional.pixel_shuffle(maps[:, -(count or maps.shape[1]) :], patch)  # References and padding come first.


def for_the_decoder(maps: Tensor, vae: Any) -> Tensor:
    """Undo the scaling in which a denoiser has its latents. `maps` are (..., channels, rows, columns)."""
    if hasattr(vae, "bn"):  # It has figures for each place in a patch.
        mean, spread = vae.bn.running_mean, (vae.bn.running_var + vae.bn.eps).sqrt()
    else:
        mean, spread = (getattr(vae, name, vae.config.get(name)) for name in ("latents_mean", "latents_std"))

    def for_each_channel(values: Any, otherwise: float) -> Tensor | float:
        if values is None:
            return otherwise
        return torch.as_tensor(values).to(maps).reshape(maps.shape[-3], -1).mean(1)[:, None, None]

    scaled = maps * for_each_channel(spread, 1) / (first_setting(vae, "scaling_factor") or 1)
    return scaled + for_each_channel(mean, first_setting(vae, "shift_factor") or 0)


@torch.no_grad()
def fit_colours(geometry: Geometry, device: torch.device) -> Tensor:
    """The linear map (channels + 1, 3) from a latent and a 1 to the mean colour of its pixels, from -1 to 1.

    It is fitted to what the VAE makes of made-up latents, so no model needs a table of its own.
    """
    vae, channels, generator = geometry.vae, geometry.latent_channels, torch.Generator().manual_seed(0)
    has_frames = "temperal_downsample" in vae.config or any(isinstance(layer, nn.Conv3d) for layer in vae.modules())
    timestep = [torch.zeros(1, device=device)] if vae.config.get("timestep_conditioning") else []
    given, made = [], []
    for _ in range(math.ceil(channels / _CHANNELS_FOR_A_TRIAL)):
        noise = torch.randn(1, channels, _SIDE // _PATCH, _SIDE // _PATCH, generator=generator, device="cpu")
        maps = _SPREAD * functional.interpolate(noise, _SIDE)
        latents = for_the_decoder(maps, vae).to(device, vae.dtype)
        with torch.autocast(device.type, torch.bfloat16, enabled=vae.dtype == torch.float16):  # Many overflow in that.
            pixels = vae.decode(latents[:, :, None] if has_frames else latents, *timestep, return_dict=False)[0]
        pixels = (pixels[:, :3, -1] if has_frames else pixels[:, :3]).float().cpu().clamp(-1, 1)
        given.append(maps)
        made.append(functional.adaptive_avg_pool2d(pixels, _SIDE))
    inputs, colours = (torch.cat(items).movedim(1, -1).flatten(0, -2) for items in (given, made))
    return torch.linalg.lstsq(functional.pad(inputs, (0, 1), value=1), colours).solution.to(device)
