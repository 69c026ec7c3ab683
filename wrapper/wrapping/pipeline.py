"""Giving a pipeline features, and undoing it all."""

import functools
from dataclasses import replace
from typing import Any, SupportsIndex, TypeVar

from diffusers import DiffusionPipeline, ModularPipeline
from torch import nn

from ..runtime.adapter import GUIDERS, loops_of, models_of
from ..runtime.features import Feature, set_setup, setup_of
from ..runtime.hooks import Call
from ..runtime.replacement import Replacement
from .call import call_pipeline, stock_class_of
from .offload import OFFLOAD_METHODS, move_offloading, on_own_device
from .proxies import Followed, GuiderProxy, SchedulerProxy, shared_interrupt

Pipeline = TypeVar("Pipeline", bound=DiffusionPipeline | ModularPipeline)
_Wrapped = TypeVar("_Wrapped", bound=DiffusionPipeline | ModularPipeline | nn.Module)


def add_feature(pipe: Pipeline, feature: Feature) -> Pipeline:
    feature.apply(pipe)
    setup = setup_of(pipe)
    set_setup(pipe, replace(setup, features={**setup.features, type(feature): feature}))
    take_over_calls(pipe)
    if feature.needs_ranks:
        move_offloading(pipe)
    return pipe


def remove_feature(pipe: Pipeline, kind: type[Feature]) -> Pipeline:
    set_setup(pipe, setup_of(pipe).without(lambda feature: type(feature) is kind))
    return pipe


def take_over_calls(pipe: DiffusionPipeline) -> None:
    pipe.__class__ = _parallel_class(stock_class_of(pipe))


def restore(pipe: _Wrapped) -> _Wrapped:
    """Undo everything that this package did to a pipeline or a model, in place.

    Args:
        pipe: The pipeline, or a model from `parallelize_model`. If its weights are sharded they are gathered, so
            every rank must make this call.

    Returns:
        `pipe`, which runs on one rank again.

    Example:
        >>> wrapper.restore(pipe).save_pretrained("merged")
    """
    if isinstance(pipe, nn.Module):
        for module in pipe.modules():
            if replacement := Replacement.of(module):
                replacement.remove()
        return pipe
    for feature in setup_of(pipe).features.values():
        feature.remove(pipe)
    set_setup(pipe, None)
    for model in models_of(pipe).values():
        restore(model)
    pipe.__class__ = stock_class_of(pipe)
    return pipe


@functools.cache
def _parallel_class(stock: type) -> type[DiffusionPipeline]:
    """A subclass of the same name, because Python looks `__call__` up on the class."""

    def __reduce_ex__(pipe: DiffusionPipeline, protocol: SupportsIndex) -> tuple[Any, ...]:
        """pickle finds a class by its name, which leads to the stock one."""
        return _new_parallel_pipeline, (stock,), *object.__reduce_ex__(pipe, 2)[2:]

    members: dict[str, object] = {
        "__call__": _taking_over(stock),
        "__reduce_ex__": __reduce_ex__,
        "__module__": stock.__module__,
        "__doc__": stock.__doc__,
        "_stock_class": stock,
        "device": property(lambda pipe: setup_of(pipe).device or stock.device.__get__(pipe)),  # type: ignore[attr-defined]
        "scheduler": Followed(SchedulerProxy),
        **{name: Followed(GuiderProxy) for name in GUIDERS},
        **{name: on_own_device(getattr(stock, name)) for name in OFFLOAD_METHODS if hasattr(stock, name)},
    }
    if isinstance(interrupt := getattr(stock, "interrupt", None), property):
        members["interrupt"] = shared_interrupt(interrupt)
    # These come just before the bases that they extend, where a subclass's `super().__call__` finds them.
    inner = [type(loop.__name__, (loop,), {"__call__": _taking_over(loop)}) for loop in loops_of(stock)[1:]]
    return type(stock.__name__, (stock, *inner), members)


def _taking_over(loop: type) -> Call:
    @functools.wraps(loop.__call__)
    def __call__(pipe: DiffusionPipeline, /, *args: Any, **kwargs: Any) -> Any:
        return call_pipeline(pipe, loop, args, kwargs)

    return __call__


def _new_parallel_pipeline(stock: type) -> DiffusionPipeline:
    return object.__new__(_parallel_class(stock))
