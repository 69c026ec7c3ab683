"""From what a pipeline returns to results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.modular_pipelines import PipelineState
from torch import Tensor

from ..errors import UsageError
from ..results.result import Result
from ..traits import gives_tensors

_PIXELS = ("images", "frames", "videos", "video")  # as pipelines name their results


def output_type_for(pipeline_class: type) -> str:
    """Tensors stay on the card, whereas arrays are made in fp32 on the host, by every rank."""
    return "pt" if gives_tensors(pipeline_class.__name__) and not issubclass(pipeline_class, ModularPipeline) else "np"


def pixels_of(output: Any) -> Tensor:
    """(results, [frames,] rows, columns, channels), from 0 to 1."""
    values = _by_name(output)
    name = next((name for name in _PIXELS if values.get(name) is not None), None)
    pixels = output[0] if name is None else values[name]
    pixels = pixels.movedim(-3, -1) if isinstance(pixels, Tensor) else torch.from_numpy(np.asarray(pixels))
    return pixels[None] if name == "video" and pixels.ndim == 4 else pixels


def check_is_finite(output: Any, prompt: object) -> None:
    if not pixels_of(output).isfinite().all():
        raise UsageError(f"The result for {prompt!r:.80} is not finite. Try a wider --dtype.", setting="dtype")


def results_of(output: Any, pipe: DiffusionPipeline, fps: int) -> list[Result]:
    pixels, values = [_as_bytes(item) for item in pixels_of(output)], _by_name(output)
    if (sound := next((values[name] for name in ("audio", "sound") if values.get(name) is not None), None)) is None:
        return [Result(item, fps) for item in pixels]
    sounds = torch.as_tensor(sound).float().cpu().reshape(len(pixels), -1, sound.shape[-1]).numpy()
    sampling_rate = values.get("sampling_rate") or _sampling_rate(pipe)
    return [Result(item, fps, own, sampling_rate) for item, own in zip(pixels, sounds, strict=True)]


def _as_bytes(pixels: Tensor) -> np.ndarray:
    if pixels.dtype != torch.uint8:
        pixels = pixels.to(torch.float32, copy=True).mul_(255).round_()
    return pixels.to(torch.uint8, memory_format=torch.contiguous_format).cpu().numpy()


def _by_name(output: Any) -> Mapping[str, Any]:
    return output.values if isinstance(output, PipelineState) else output if isinstance(output, Mapping) else {}


def _sampling_rate(pipe: DiffusionPipeline) -> int:
    parts = (getattr(pipe, name, None) for name in ("vocoder", "sound_tokenizer", "audio_vae"))
    configs = [part.config for part in parts if part is not None]
    names = ("output_sampling_rate", "sampling_rate", "sample_rate")
    return next(config[name] for config in configs for name in names if name in config)
