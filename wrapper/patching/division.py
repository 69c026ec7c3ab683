"""Dividing a pipeline's denoisers and ControlNets by their plans."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from wrapper.distributed.groups import current_replica
from wrapper.patching.components import controlnets_of, denoisers_of, required_denoisers
from wrapper.patching.forward import ParallelForward
from wrapper.patching.from_diffusers import plan_from_diffusers
from wrapper.patching.modules import check_plan
from wrapper.patching.pipeline import Feature, Pipeline, add_feature
from wrapper.patching.plan import Plan
from wrapper.patching.registry import registered_names, registered_plan


@dataclass
class _Division(Feature):
    plans: dict[nn.Module, Plan] = field(repr=False)  # those that the user gave, until they have been applied

    def apply(self, pipe: Any) -> None:
        plans = {model: self.plans.get(model) or plan_of(model) for model in denoisers_of(pipe)}
        # A ControlNet with no plan runs whole on every rank.
        plans |= {net: plan for net in controlnets_of(pipe) if (plan := self.plans.get(net) or _own_plan(net))}
        for model, plan in plans.items():
            check_plan(model, plan)
        for model, plan in plans.items() if current_replica().size > 1 else ():
            ParallelForward.on(model).plan = plan
        self.plans = {}


def divide(
    pipe: Pipeline, family: tuple[type, ...] = (nn.Module,), plans: dict[nn.Module, Plan] | None = None
) -> Pipeline:
    """Wrap the pipeline's denoisers, which must be of `family`, and its ControlNets. Everything is checked first."""
    for model in required_denoisers(pipe):
        if not isinstance(model, family):
            raise ValueError(
                f"This function takes {', '.join(member.__name__ for member in family)}, but the pipeline has a "
                f"{type(model).__name__}. Use wrapper.parallelize(pipe), which picks the right one."
            )
    division = _Division(plans or {})
    division.apply(pipe)
    return add_feature(pipe, division) if current_replica().size > 1 else pipe


def plan_of(model: nn.Module) -> Plan:
    if plan := _own_plan(model):
        return plan
    if getattr(model, "_cp_plan", None):
        return plan_from_diffusers(model)
    raise ValueError(
        f"There is no plan for {type(model).__name__}. The supported models are {', '.join(registered_names())}, "
        "their subclasses, and models with diffusers' `_cp_plan`. For another, pass plan= to wrapper.parallelize."
    )


def enable_fp8_transfers(pipe: Pipeline, *, keys: bool = False) -> Pipeline:
    """An approximation: send attention's queries, values and outputs as fp8, and with `keys` those too."""
    if not any(forward.plan for forward in _forwards_of(pipe)) and current_replica().size > 1:
        raise ValueError("This pipeline is not wrapped, so it sends nothing. Call wrapper.parallelize(pipe) first.")
    if any(forward.plan and forward.plan.layers for forward in _forwards_of(pipe)):
        raise ValueError("fp8 transfers are for transformers. For a UNet, use parallelize_unet's asynchronous mode.")
    for forward in _forwards_of(pipe):
        forward.fp8 = "qkvo" if keys else "qvo"
    return pipe


def disable_fp8_transfers(pipe: Pipeline) -> Pipeline:
    """Return to exact transfers."""
    for forward in _forwards_of(pipe):
        forward.fp8 = ""
    return pipe


def _forwards_of(pipe: Any) -> list[ParallelForward]:
    return [forward for model in denoisers_of(pipe) + controlnets_of(pipe) if (forward := ParallelForward.of(model))]


def _own_plan(model: nn.Module) -> Plan | None:
    forward = ParallelForward.of(model)
    return (forward and forward.plan) or registered_plan(model)
