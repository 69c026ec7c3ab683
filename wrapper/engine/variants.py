"""The pipelines that take other inputs, such as a picture or a mask, over the same models."""

import functools
import importlib
import inspect
from collections.abc import Callable, Collection
from typing import Any

import diffusers
from diffusers import DiffusionPipeline

from ..loading.checkpoint import dropped_by
from ..traits import FULLER_PIPELINES, FURTHER_PIPELINES

_VARIANTS = ("", "Img2Img", "ImageToVideo", "VideoToVideo", "Inpaint")


def variants_of(stem: str, components: Collection[str]) -> list[Any]:
    """For a class's name without "Pipeline", from the one with the fewest inputs."""
    found = (getattr(diffusers, f"{stem}{variant}Pipeline", None) for variant in _VARIANTS)
    return with_further_ones([with_every_part(each, components) for each in found if each is not None])


def with_every_part(stock: type, components: Collection[str]) -> type:
    is_lacking = stock.__name__ in FULLER_PIPELINES and dropped_by(stock, components)
    return _our_class(*FULLER_PIPELINES[stock.__name__]) if is_lacking else stock


def with_further_ones(classes: list[Any]) -> list[Any]:
    """Ours come last, so that they are chosen only for inputs that no stock one takes."""
    names = (each.__name__ for each in classes)
    return classes + [_our_class(*FURTHER_PIPELINES[name]) for name in names if name in FURTHER_PIPELINES]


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


def _our_class(module: str, name: str) -> type:
    return getattr(importlib.import_module(f"..{module}", __package__), name)
