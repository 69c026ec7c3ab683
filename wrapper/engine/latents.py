"""Reading a pipeline's latents without its help: where they are heading, how they lie, and what colours they are."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..plans.geometry import Geometry, first_setting
from ..runtime.watching import Step
from ..traits import WITH_FRAMES_BEFORE_CHANNELS

_SIDE = 16  # of the latents that are made up
_CHANNELS_FOR_A_TRIAL = 4
# Made-up maps are sums of random squares. For each count of those along a side, their strength.
_LIGHT, _COLOUR, _LATENTS = {2: 0.7, 4: 0.4}, {4: 0.35, 16: 0.1, 32: 0.1}, {8: 0.7}


def finished_latents(step: Step) -> Tensor:
    """The step's estimate of the clean latents."""
    scheduler, latents = step.scheduler, step.output[0]
    config = scheduler.config
    if len(step.output) > 1 and isinstance(step.output[1], Tensor):
        return step.output[1]
    if "FlowMatch" in type(scheduler).__name__:
        return latents + (scheduler.sigmas[-1] - scheduler.sigmas[scheduler.step_index]) * step.prediction
    keeps_estimates = config.get("predict_x0") or "++" in config.get("algorithm_type", "")
    if keeps_estimates and hasattr(scheduler, "model_outputs"):  # A configuration may have another scheduler's keys.
        return scheduler.model_outputs[-1]
    if config.get("prediction_type") == "epsilon" and not hasattr(scheduler, "sigmas"):
        signal = scheduler.alphas_cumprod[int(scheduler.timesteps[min(-1, step.done - step.total)])]
        return (latents - (1 - signal).sqrt() * step.prediction) / signal.sqrt()
    return latents


def as_maps(latents: Tensor, geometry: Geometry, frames: int | None, shapes: Sequence[float]) -> Tensor:
    """(batch, frames, channels, rows, columns).

    `frames` are the result's, if they are known. A row of tokens does not say its shape, so it is taken to have the
    nearest to one of `shapes`, each of which is a height over a width.
    """
    count = None if frames is None else geometry.latent_frames(frames)
    if latents.ndim == 3:
        tokens = latents.shape[1] // (count or 1)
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
    return functional.pixel_shuffle(maps[:, -(count or maps.shape[1]) :], patch)  # References and padding come first.


def scaling_of(vae: Any, channels: int) -> tuple[Tensor, Tensor]:
    """The factor and the offset (channels, 1, 1) that turn a denoiser's latents into the VAE's."""
    if hasattr(vae, "bn"):  # It has figures for each place in a patch.
        mean, spread = vae.bn.running_mean, (vae.bn.running_var + vae.bn.eps).sqrt()
    else:
        known = {**vae.config, **dict(vae.named_buffers(recurse=False))}
        mean, spread = known.get("latents_mean"), known.get("latents_std")

    def for_each_channel(values: Any, otherwise: float) -> Tensor:
        values = torch.as_tensor([otherwise] * channels if values is None else values)
        return values.float().cpu().reshape(channels, -1, 1).mean(1, keepdim=True)

    factor = for_each_channel(spread, 1) / (first_setting(vae, "scaling_factor") or 1)
    return factor, for_each_channel(mean, first_setting(vae, "shift_factor") or 0)


@torch.no_grad()
def fit_colours(geometry: Geometry, device: torch.device) -> Tensor:
    """The linear map (channels + 1, 3) from a latent and a 1 to the mean colour of its pixels, from -1 to 1.

    It is fitted to the VAE that is loaded, so no model needs a table. Made-up pictures, encoded, show where colours
    lie. Made-up latents, decoded, show what the other directions do.
    """
    vae, channels, generator = geometry.vae, geometry.latent_channels, torch.Generator().manual_seed(0)
    (factor, offset), side = scaling_of(vae, channels), _SIDE * geometry.latent_side
    has_frames = "temperal_downsample" in vae.config or any(isinstance(layer, nn.Conv3d) for layer in vae.modules())
    timestep = [torch.zeros(1, device=device)] if vae.config.get("timestep_conditioning") else []

    def made_up(count: int, length: int, strengths: Mapping[int, float]) -> Tensor:
        layers = (own * torch.randn(1, count, size, size, generator=generator) for size, own in strengths.items())
        return torch.stack([functional.interpolate(layer, length) for layer in layers]).sum(0)

    def through(half: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
        given = (maps[:, :, None] if has_frames else maps).to(device, vae.dtype)
        with torch.autocast(device.type, torch.bfloat16, enabled=vae.dtype == torch.float16):  # Many overflow in that.
            made = half(given)
        return (made[:, :, -1] if has_frames else made).float().cpu()

    latents, pictures = [], []
    for _ in range(math.ceil(channels / _CHANNELS_FOR_A_TRIAL)):
        picture = (made_up(1, side, _LIGHT) + made_up(3, side, _COLOUR)).clamp(-1, 1)
        opaque = functional.pad(picture, (0, 0, 0, 0, 0, int(geometry.has_alpha)), value=1)
        encoded, drawn = through(lambda given: _mode_of(vae.encode(given)), opaque), made_up(channels, _SIDE, _LATENTS)
        decoded = through(lambda given: vae.decode(given, *timestep, return_dict=False)[0], drawn * factor + offset)
        latents += [(encoded - offset) / factor, drawn]
        pictures += [functional.adaptive_avg_pool2d(own[:, :3].clamp(-1, 1), _SIDE) for own in (picture, decoded)]
    inputs, colours = (torch.cat(items).movedim(1, -1).flatten(0, -2) for items in (latents, pictures))
    return torch.linalg.lstsq(functional.pad(inputs, (0, 1), value=1), colours).solution.to(device)


def _mode_of(encoded: Any) -> Tensor:
    return encoded[0] if isinstance(encoded[0], Tensor) else encoded[0].mode()
