"""Giving a pipeline features, running its calls, and undoing it all."""

import functools
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import nn

from wrapper.distributed.agreement import check_agreement, everyones, share_random_state
from wrapper.distributed.faults import together
from wrapper.distributed.groups import ALONE, Replica, current_replica
from wrapper.patching.components import controlnets_of, denoisers_of, models_of
from wrapper.patching.forward import ParallelForward, PipelineCall, Run, pipeline_call
from wrapper.patching.guidance import Guidance
from wrapper.patching.offload import OFFLOAD_METHODS, move_offloading, on_own_device
from wrapper.patching.patches import Call, Replacement
from wrapper.patching.steps import Steps

Pipeline = TypeVar("Pipeline")
_Models = tuple[nn.Module, ...]
_Kind = TypeVar("_Kind", bound="Feature")

# Within a user's callback. It often runs on one rank only, where nothing may wait for the others unasked.
IN_CALLBACK = PipelineCall((), ALONE)


class Feature:
    """Something that was turned on for a pipeline. Its `repr` must be the same on every rank."""

    needs_ranks = True

    def apply(self, pipe: Any) -> None:
        """Check everything, and then patch. It runs again before each call, because models may have been replaced."""

    def around(self, run: Run) -> AbstractContextManager[None]:
        return nullcontext()

    def end_call(self, replica: Replica) -> None:
        pass

    def remove(self) -> None:
        pass


def add_feature(pipe: Pipeline, feature: Feature) -> Pipeline:
    feature.apply(pipe)
    # A new dictionary, which a shallow copy of the pipeline does not share.
    vars(pipe)["_features"] = {**_features(pipe), type(feature): feature}
    stock: Any = getattr(pipe, "_stock_class", type(pipe))
    pipe.__class__ = _parallel_class(stock)
    if feature.needs_ranks:
        move_offloading(pipe)
    return pipe


def feature_of(pipe: Any, kind: type[_Kind]) -> _Kind | None:
    return _features(pipe).get(kind)


def remove_feature(pipe: Pipeline, kind: type[Feature]) -> Pipeline:
    vars(pipe)["_features"] = {other: feature for other, feature in _features(pipe).items() if other is not kind}
    return pipe


def restore(pipe: Pipeline) -> Pipeline:
    """Undo everything that this package did to `pipe`. Sharded weights are gathered, so every rank must call it."""
    for feature in vars(pipe).pop("_features", {}).values():
        feature.remove()
    for model in models_of(pipe).values():
        for module in model.modules():
            if replacement := Replacement.of(module):
                replacement.remove()
    pipe.__class__ = getattr(pipe, "_stock_class", type(pipe))
    return pipe


def _features(pipe: Any) -> dict[type, Any]:
    return vars(pipe).get("_features", {})


@functools.cache
def _parallel_class(stock: Any) -> type:
    """A subclass of the same name, because Python looks `__call__` up on the class."""

    @functools.wraps(stock.__call__)
    def __call__(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        models = (*denoisers_of(pipe), *controlnets_of(pipe))
        # The models may have been wrapped through another pipeline.
        shared = [forward.plan or forward.weights for model in models if (forward := ParallelForward.of(model))]
        needs_ranks = any(shared) or any(feature.needs_ranks for feature in _features(pipe).values())
        replica = current_replica() if needs_ranks else ALONE
        with together(replica):
            bound = inspect.signature(stock.__call__).bind(pipe, *args, **kwargs)
            bound.apply_defaults()
            return _call(pipe, stock.__call__, bound, models, replica)

    members = {"__call__": __call__, "_stock_class": stock, "__module__": stock.__module__, "__doc__": stock.__doc__}
    members |= {name: on_own_device(getattr(stock, name)) for name in OFFLOAD_METHODS}
    return type(stock.__name__, (stock,), members)


def _call(pipe: Any, stock_call: Call, bound: inspect.BoundArguments, models: _Models, replica: Replica) -> Any:
    arguments, features = dict(bound.arguments), list(_features(pipe).values())
    settings = {
        "pipeline": type(pipe).__name__,
        "scheduler": type(getattr(pipe, "scheduler", None)).__name__,
        "features": sorted(map(repr, features)),
        "fp8": [forward.fp8 for model in models if (forward := ParallelForward.of(model))],
    }
    remedy = "Make the same call on every rank of a replica. For different prompts at once, use data_parallel_degree."
    check_agreement(arguments | settings, replica, remedy)
    for feature in features:
        feature.apply(pipe)
    share_random_state(replica)

    steps = Steps(pipe, arguments)
    guidance = Guidance(steps, replica) if _is_known(stock_call, models) else None
    for name in ("callback_on_step_end", "callback"):
        if arguments.get(name) is not None:
            bound.arguments[name] = _Callback(arguments[name])
    token = pipeline_call.set(PipelineCall(models, replica, steps, guidance, tuple(item.around for item in features)))
    try:
        result = stock_call(*bound.args, **bound.kwargs)
    finally:
        pipeline_call.reset(token)
        steps.close()
    steps.forget()
    for feature in sorted(features, key=repr):
        feature.end_call(replica)
    everyones(None, replica)  # A rank may have failed after its last transfer.
    return result


def _is_known(stock_call: Call, models: _Models) -> bool:
    """Whether we know what this `__call__` does with its models' results, and may hand it placeholders and shards."""
    homes = {stock_call.__module__, stock_call.__module__.rpartition(".")[0]}
    for model in models:
        forward = ParallelForward.of(model)
        if forward is None or forward.plan is None or homes.isdisjoint(forward.plan.pipelines):
            return False
    # Some of diffusers' caches count calls, so each rank has to make all of them.
    return not any(getattr(model, "is_cache_enabled", False) for model in models)


class _Callback:
    """The user's callback. A forward that it makes is a direct call, and not one of the step's."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # Pipelines ask whether it is a PipelineCallback.
        return type(self._callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = pipeline_call.set(IN_CALLBACK)
        try:
            return self._callback(*args, **kwargs)
        finally:
            pipeline_call.reset(token)
