"""Wrapping a pipeline, and undoing it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from diffusers import DiffusionPipeline
from torch import nn

from wrapper.distributed.agreement import check_agreement, share_random_state
from wrapper.distributed.groups import current_replica
from wrapper.patching.forward import ParallelForward, PipelineCall, pipeline_call
from wrapper.patching.from_diffusers import plan_from_diffusers
from wrapper.patching.guidance import Guidance
from wrapper.patching.modules import check_plan
from wrapper.patching.patches import uncompiled
from wrapper.patching.plan import Plan
from wrapper.patching.registry import registered_names, registered_plan

Pipeline = TypeVar("Pipeline")


def wrap(pipe: Pipeline, plan: Plan | None = None, family: tuple[type, ...] = (nn.Module,)) -> Pipeline:
    """Wrap the pipeline's transformers, which must be of `family`, and its ControlNets. Everything is checked first."""
    if not isinstance(pipe, DiffusionPipeline):
        raise ValueError(
            f"{type(pipe).__name__} is not a DiffusionPipeline. Pass the model's standard pipeline: "
            "modular pipelines run guidance and denoising in their own way, and are not supported."
        )
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"`plan` must be a wrapper.Plan, not a {type(plan).__name__}.")
    transformers = transformers_of(pipe)
    if not transformers:
        raise ValueError(f"{type(pipe).__name__} has no transformer to divide. Wrap the pipeline that denoises.")
    for model in transformers:
        if not isinstance(model, family):
            raise ValueError(
                f"This parallelize_transformer takes {', '.join(member.__name__ for member in family)}, but the "
                f"pipeline has a {type(model).__name__}. Use wrapper.parallelize(pipe), which picks the right one."
            )
    plans = {model: plan or _plan_of(model) or _fallback_plan(model) for model in transformers}
    # A ControlNet with no plan runs whole on every rank.
    plans |= {model: found for model in _controlnets_of(pipe) if (found := _plan_of(model))}
    replica = current_replica()
    for model, model_plan in plans.items():
        check_plan(model, model_plan)

    if replica.everyone.ranks.size > 1:
        for model, model_plan in plans.items():
            forward = ParallelForward.of(model) or ParallelForward(model, model_plan)
            forward.plan = model_plan
            forward.install()
        if not hasattr(pipe, "_stock_class"):
            pipe.__class__ = _parallel_class(cast(Any, type(pipe)))
    return pipe


def restore(pipe: Pipeline) -> Pipeline:
    """Undo everything that wrapping did. Does nothing to a pipeline that is not wrapped."""
    for forward in _forwards_of(pipe):
        forward.remove()
    pipe.__class__ = getattr(pipe, "_stock_class", type(pipe))
    return pipe


def enable_fp8_transfers(pipe: Pipeline, *, keys: bool = False) -> Pipeline:
    """An approximation: send attention's queries, values and outputs as fp8, and with `keys` those too."""
    if not _forwards_of(pipe) and current_replica().everyone.ranks.size > 1:
        raise ValueError("This pipeline is not wrapped, so it sends nothing. Call wrapper.parallelize(pipe) first.")
    for forward in _forwards_of(pipe):
        forward.fp8 = "qkvo" if keys else "qvo"
    return pipe


def disable_fp8_transfers(pipe: Pipeline) -> Pipeline:
    """Return to exact transfers."""
    for forward in _forwards_of(pipe):
        forward.fp8 = ""
    return pipe


def transformers_of(pipe: Any) -> list[nn.Module]:
    models = [getattr(pipe, name, None) for name in ("transformer", "transformer_2")]
    return [uncompiled(model) for model in models if model is not None]


def _controlnets_of(pipe: Any) -> list[nn.Module]:
    controlnet = getattr(pipe, "controlnet", None)
    return [] if controlnet is None else [uncompiled(model) for model in getattr(controlnet, "nets", [controlnet])]


def _forwards_of(pipe: Any) -> list[ParallelForward]:
    models = dict.fromkeys(transformers_of(pipe) + _controlnets_of(pipe))
    return [forward for model in models if (forward := ParallelForward.of(model))]


def _plan_of(model: nn.Module) -> Plan | None:
    forward = ParallelForward.of(model)
    return forward.plan if forward else registered_plan(model)


def _fallback_plan(model: nn.Module) -> Plan:
    if getattr(model, "_cp_plan", None):
        return plan_from_diffusers(model)
    raise ValueError(
        f"There is no plan for {type(model).__name__}. The supported models are {', '.join(registered_names())}, "
        "their subclasses, and models with diffusers' `_cp_plan`. For another, pass plan= to wrapper.parallelize."
    )


@functools.cache
def _parallel_class(stock: Any) -> type:
    """A subclass of the same name, because Python looks `__call__` up on the class."""

    @functools.wraps(stock.__call__)
    def __call__(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(pipe, stock.__call__, args, kwargs)

    members = {"__call__": __call__, "_stock_class": stock, "__module__": stock.__module__, "__doc__": stock.__doc__}
    return type(stock.__name__, (stock,), members)


def _call(pipe: Any, stock_call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    replica = current_replica()
    bound = inspect.signature(stock_call).bind(pipe, *args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    check_agreement(
        {**arguments, "pipeline": type(pipe).__name__, "scheduler": type(getattr(pipe, "scheduler", None)).__name__},
        replica.cpu_group,
        "Call the pipeline with the same arguments on every rank of a replica. "
        "To work on different prompts at once, use data_parallel_degree.",
    )
    wrap(pipe)  # Models and processors may have been replaced since the last call.
    share_random_state(replica.cpu_group)

    models = (*transformers_of(pipe), *_controlnets_of(pipe))
    guidance = Guidance(pipe, arguments, replica) if _is_known(stock_call, models) else None
    if guidance is not None and arguments.get("callback_on_step_end") is not None:
        bound.arguments["callback_on_step_end"] = _Callback(arguments["callback_on_step_end"])
    token = pipeline_call.set(PipelineCall(models, replica, guidance))
    try:
        return stock_call(*bound.args, **bound.kwargs)
    finally:
        pipeline_call.reset(token)
        if guidance is not None:
            guidance.watch.close()


def _is_known(stock_call: Callable[..., Any], models: tuple[nn.Module, ...]) -> bool:
    """Whether we know what this `__call__` does with its models' results, and may hand it placeholders and shards."""
    homes = {stock_call.__module__, stock_call.__module__.rpartition(".")[0]}
    for model in models:
        forward = ParallelForward.of(model)
        # Some of diffusers' caches count calls, so each rank has to make all of them.
        if forward is None or homes.isdisjoint(forward.plan.pipelines) or getattr(model, "is_cache_enabled", False):
            return False
    return True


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
        token = pipeline_call.set(None)
        try:
            return self._callback(*args, **kwargs)
        finally:
            pipeline_call.reset(token)
