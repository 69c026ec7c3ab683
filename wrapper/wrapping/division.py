"""Dividing a pipeline's denoisers and ControlNets by their plans."""

from dataclasses import replace

from diffusers import DiffusionPipeline
from torch import nn

from ..distributed.mesh import Mesh, current_mesh
from ..errors import UnsupportedError, UsageError
from ..plans.from_diffusers import plan_from_diffusers
from ..plans.geometry import Demand, Geometry
from ..plans.language import Arguments, Plan
from ..plans.registry import registered_plan
from ..plans.sizes import workload_of
from ..plans.validation import validate_plan
from ..refused import REASONS
from ..reports import note_fallback
from ..runtime.adapter import controlnets_of, denoisers_of, required_denoisers
from ..runtime.features import Feature, Shares, Stage, set_setup, setup_of
from .parallel_model import ParallelModel
from .pipeline import Pipeline, add_feature


class _Division(Feature):
    stage = Stage.DIVISION

    def __str__(self) -> str:
        return "divided tokens"

    def apply(self, pipe: DiffusionPipeline) -> None:
        plans = _find_plans(pipe)
        for model, plan in plans.items():
            parallel = ParallelModel.on(model)
            parallel.plan = parallel.plan or plan
            parallel.binding(plan)  # It raises before the call has begun.
        for net in controlnets_of(pipe):
            if net not in plans:
                note_fallback(f"There is no plan for {type(net).__name__}, so each rank computes all of it.")

    def plan_call(self, pipe: DiffusionPipeline, arguments: Arguments, mesh: Mesh, shares: Shares) -> Shares:
        """Unequal shares cost transfers, which a small call does not make up for."""
        grid = mesh.replica_grid
        if len(set(shares)) == 1 or mesh.stated_shares or grid.link is None:
            return shares
        model = denoisers_of(pipe)[0]
        geometry = Geometry(model, getattr(pipe, "vae", None))
        workload = workload_of(model, plan_of(model, pipe), Demand.of(arguments, geometry).result_tokens(geometry))
        return workload.best_shares(grid.ulysses.size, grid.ring.size, grid.speeds, grid.link)


def divide(pipe: Pipeline, family: tuple[type, ...] = (nn.Module,), plan: Plan | None = None) -> Pipeline:
    """Wrap the pipeline's denoisers, which must be of `family`, and its ControlNets. Everything is checked first."""
    for model in required_denoisers(pipe):
        if not isinstance(model, family):
            raise UsageError(
                f"This function takes {', '.join(member.__name__ for member in family)}, but the pipeline has a "
                f"{type(model).__name__}. Use wrapper.parallelize(pipe), which picks the right one."
            )
    plans = _find_plans(pipe, plan)
    for model, own_plan in plans.items():
        validate_plan(model, own_plan)
    is_alone = current_mesh().size == 1
    # Even on one rank the plans are kept, for a step cache.
    setup = setup_of(pipe)
    set_setup(pipe, replace(setup, plans={**setup.plans, **{type(model): item for model, item in plans.items()}}))
    if is_alone:
        return pipe
    for model, own_plan in plans.items():
        ParallelModel.on(model).plan = own_plan
    return add_feature(pipe, _Division())


def divide_model(model: nn.Module, plan: Plan | None) -> None:
    plan = plan or plan_of(model)
    validate_plan(model, plan)
    if current_mesh().size > 1:
        ParallelModel.on(model).plan = plan


def plan_of(model: nn.Module, pipe: DiffusionPipeline | None = None) -> Plan:
    """The pipeline's plan for the model, or the model's own, or that of its class, or one from its `_cp_plan`."""
    if plan := _known_plan(model, pipe):
        return plan
    name = type(model).__name__
    if reason := next((REASONS[base.__name__] for base in type(model).__mro__ if base.__name__ in REASONS), None):
        raise UnsupportedError(f"{name} is not divided: {reason}. Use data_parallel_degree for it.")
    if getattr(model, "_cp_plan", None):
        return plan_from_diffusers(model)
    raise UnsupportedError(
        f"There is no plan for {name}. The README lists the supported models, whose subclasses work too. "
        "For another, write a plan, try it with wrapper.check_plan, and pass it to wrapper.parallelize."
    )


def _find_plans(pipe: DiffusionPipeline, given: Plan | None = None) -> dict[nn.Module, Plan]:
    """A ControlNet with no plan is left out, and runs whole on every rank."""
    plans = {model: given or plan_of(model, pipe) for model in denoisers_of(pipe)}
    return plans | {net: plan for net in controlnets_of(pipe) if (plan := _known_plan(net, pipe))}


def _known_plan(model: nn.Module, pipe: DiffusionPipeline | None) -> Plan | None:
    if pipe is not None and type(model) in setup_of(pipe).plans:
        return setup_of(pipe).plans[type(model)]
    parallel = ParallelModel.of(model)
    if parallel is not None and parallel.plan is not None:
        return parallel.plan
    return registered_plan(model)
