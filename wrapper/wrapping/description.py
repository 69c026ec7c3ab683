"""Saying in words how a pipeline or a model is divided."""

from collections.abc import Iterator

from diffusers import DiffusionPipeline
from torch import nn

from ..compat import uncompiled
from ..distributed.mesh import ALONE, Mesh, current_mesh
from ..plans.language import Batched, Plan
from ..reports import Report
from ..runtime.adapter import (
    check_is_pipeline,
    controlnets_of,
    denoisers_of,
    has_guider_loop,
    loops_of,
    models_of,
)
from ..runtime.features import setup_of
from ..runtime.planned_forward import PlannedForward
from .call import mesh_of, plans_of, stock_class_of
from .choosing_guidance import why_guidance_stays_whole
from .parallel_model import ParallelModel


def describe(pipe: DiffusionPipeline | nn.Module) -> str:
    """Say what is divided and how: the layout, the schedule, guidance, features, and what stays whole, and why.

    It talks to no other rank, so one rank may call it alone. After a call, it also says what that call did.

    Args:
        pipe: A pipeline, or a model from `parallelize_model`.

    Returns:
        A few lines for people to read. Their wording may change between releases.

    Raises:
        UnsupportedError: `pipe` is neither a pipeline nor a model.
        StateError: It is wrapped, but the process groups have ended.

    Example:
        >>> print(wrapper.describe(pipe))
    """
    if isinstance(pipe, nn.Module):
        return "\n".join(_model_lines(uncompiled(pipe)))
    check_is_pipeline(pipe)
    return "\n".join(_pipeline_lines(pipe))


def _model_lines(model: nn.Module) -> Iterator[str]:
    parallel = ParallelModel.of(model)
    if parallel is None or parallel.plan is None:
        yield from _mesh_lines(model, ALONE)
        return
    yield from _mesh_lines(model, current_mesh())
    yield f"Divided: {_division(parallel.plan)}"
    yield from _report_lines(parallel.report)


def _pipeline_lines(pipe: DiffusionPipeline) -> Iterator[str]:
    mesh, setup, plans = mesh_of(pipe), setup_of(pipe), plans_of(pipe)
    yield from _mesh_lines(pipe, mesh)
    if mesh.size > 1:
        yield f"Guidance: {_guidance(pipe, mesh)}"
        for model, plan in plans.items():
            if plan is not None:
                yield f"Divided: {type(model).__name__}, {_division(plan)}"
            elif model in controlnets_of(pipe) and any(plans.values()):
                yield f"Whole on each rank: {type(model).__name__}, because there is no plan for it"
            else:
                yield f"Whole on each rank: {type(model).__name__}, because wrapper.parallelize has not been called"
        yield from _other_models_lines(pipe)
        for model, plan in plans.items():
            if plan is not None and (parallel := ParallelModel.of(model)) and (foreign := parallel.foreign_code(plan)):
                yield f"Your code gets whole tensors, and both guidance branches: {type(model).__name__} at {foreign}"
    features = [str(feature) for feature in setup.features.values()]
    yield f"Features: {'; '.join(features) or 'none'}"
    yield from filter(None, (feature.detail() for feature in setup.features.values()))
    yield from _report_lines(setup.report)


def _mesh_lines(subject: object, mesh: Mesh) -> Iterator[str]:
    if mesh.size == 1:
        yield f"{type(subject).__name__} runs whole on this rank: it is not wrapped, or its replica has no other rank"
        return
    yield f"{type(subject).__name__} runs on {mesh.size} ranks: {mesh.degrees}"
    if not mesh.replica_grid.is_even:
        yield f"Shares of the tokens: {' : '.join(map(str, mesh.replica_grid.weights))}"
    if mesh.replica_grid.exchange is not None:
        yield f"Exchange: {mesh.replica_grid.exchange}, as `initialize` was told"
    else:
        yield f"Exchange: chosen for each attention. The link: {mesh.replica_grid.link or 'not measured yet'}"


def _guidance(pipe: DiffusionPipeline, mesh: Mesh) -> str:
    if mesh.cfg.size == 1:
        return "not split, because cfg_degree is 1"
    reasons = [why_guidance_stays_whole(pipe, loop, plans_of(pipe)) for loop in loops_of(stock_class_of(pipe))]
    if all(reasons):
        return f"not split, because {reasons[0]}"
    if has_guider_loop(pipe):
        return "the halves of the ranks take the guider's branches in pairs, and divide the tokens of an odd one"
    plan = plans_of(pipe)[denoisers_of(pipe)[0]]
    share = "half of the batch" if plan and isinstance(plan.guidance, Batched) else "one of the two forwards"
    share += " within super().__call__" if reasons[0] else ""
    return f"each half of the ranks takes {share}; an unguided step divides its tokens over both halves"


def _division(plan: Plan | None) -> str:
    return "into bands of rows" if plan and plan.layers else "by tokens"


def _other_models_lines(pipe: DiffusionPipeline) -> Iterator[str]:
    for name, model in models_of(pipe).items():
        if name == "controlnet" or uncompiled(model) in denoisers_of(pipe):
            continue
        if name != "vae":
            yield f"Whole on each rank: {name}, because it runs only once in a call"
        elif divided := [half for module in model.modules() if (half := PlannedForward.of(module))]:
            yield f"Divided: vae, {_division(divided[0].plan)}"
        else:
            yield "Whole on each rank: vae, because wrapper.parallelize_vae has not been called"


def _report_lines(report: Report | None) -> Iterator[str]:
    if report is None:
        return
    for model, segments in report.segments.items():
        for name, (length, held) in segments.items():
            yield f"Last call: this rank had {held:,} of the {length:,} {name} tokens of {model}"
    for exchange, keys in sorted(report.exchanges):
        yield f"Last call: the {exchange} exchange, for attention over {keys:,} keys"
    for fallback in sorted(report.fallbacks):
        yield f"Last call: {fallback}"
