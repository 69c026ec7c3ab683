"""The pipelines that take other inputs, such as a picture or a mask, over the same models."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import diffusers
from diffusers import DiffusionPipeline

from ..errors import UsageError
from ..memory.components import ClassNames, dropped_by
from ..traits import FULLER_PIPELINES, WITH_CHANNELS_FOR_A_PICTURE

_VARIANTS = ("", "Img2Img", "ImageToVideo", "VideoToVideo", "Inpaint")


def variants_of(stem: str, components: ClassNames) -> list[Any]:
    """For a class's name without "Pipeline", from the one with the fewest inputs."""
    found = (getattr(diffusers, f"{stem}{variant}Pipeline", None) for variant in _VARIANTS)
    return [with_every_part(each, components) for each in found if each is not None]


def with_every_part(stock: type, components: ClassNames) -> type:
    if stock.__name__ not in FULLER_PIPELINES or not dropped_by(stock, components):
        return stock
    module, name = FULLER_PIPELINES[stock.__name__]
    return getattr(importlib.import_module(f"..{module}", __package__), name)


def check_can_run(variant: type, settings: Mapping[str, Any], denoiser: Mapping[str, Any]) -> None:
    """With the configurations of a checkpoint's pipeline and denoiser."""
    needs_channels = variant.__name__.startswith(WITH_CHANNELS_FOR_A_PICTURE) and not settings.get("expand_timesteps")
    if needs_channels and denoiser["in_channels"] == denoiser["out_channels"]:
        raise UsageError(
            "This model makes video from text or from video, and takes no picture. Take its I2V checkpoint."
        )


def variant_of(pipe: DiffusionPipeline, pipeline_class: type[DiffusionPipeline]) -> DiffusionPipeline:
    """Another pipeline over the same models. `from_pipe` would convert them."""
    given: dict[str, Any] = {**pipe.config, **pipe.components}
    return pipeline_class(
        **{name: given.get(name, default) for name, default in defaults_of(pipeline_class.__init__).items()}
    )


@functools.cache
def defaults_of(function: Callable[..., object]) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [item for item in parameters if item.kind is not item.VAR_KEYWORD]
    return {item.name: None if item.default is item.empty else item.default for item in named}
