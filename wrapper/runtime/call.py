"""One call of a wrapped pipeline, from the ranks' first agreement to their last."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from diffusers import DiffusionPipeline
from diffusers.guiders.guider_utils import BaseGuidance
from torch import nn

from ..compat import guider_switches, is_learning_to_prefetch, uncompiled
from ..distributed.agreement import check_agreement, share_random_state
from ..distributed.mesh import ALONE, Mesh, current_mesh
from ..plans.foreign_code import replaced_forward
from ..plans.language import Arguments, Plan
from . import adapter
from .features import set_setup, setup_of
from .foreign_sites import ForeignSites
from .generation import FOREIGN_CODE_SEES_BOTH, Generation, current_generation
from .guidance import Guidance
from .guiders import Branches
from .lockstep import Lockstep
from .offload import freeing_the_card_on_error
from .parallel_model import ParallelModel
from .proxies import CallbackProxy
from .state import ModelState, ambient_settings, settings_in
from .steps import Steps

_REMEDY = (
    "Make the same changes and calls, in the same order, on every rank of a replica. "
    "For different prompts at once, use data_parallel_degree."
)


class _Peculiarities(NamedTuple):
    """What a rank may have that others do not."""

    has_callback: bool
    learning: list[bool]  # for each model, whether its offloading must still see a whole forward


def call_pipeline(pipe: DiffusionPipeline, loop: type, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Run the `__call__` of `loop`, which is the pipeline's stock class or one of its bases."""
    mesh = mesh_of(pipe)
    with mesh.collective_call(), ExitStack() as checks:
        call = inspect.signature(loop.__call__).bind(pipe, *args, **kwargs)
        call.apply_defaults()
        generation = _agree_and_prepare(pipe, loop, adapter.named_arguments(call), mesh, checks)
        adapter.replace_callbacks(call, lambda callback: CallbackProxy(callback, generation))
        with freeing_the_card_on_error(pipe), generation.running():
            result = loop.__call__(*call.args, **call.kwargs)
            if generation.lockstep is not None:
                generation.lockstep.finish()
        checks.close()
        for feature in sorted(generation.features, key=str):
            feature.end_call(mesh)
        set_setup(pipe, replace(setup_of(pipe), report=generation.report))
    return result


def stock_class_of(pipe: DiffusionPipeline) -> type:
    return getattr(type(pipe), "_stock_class", type(pipe))


def mesh_of(pipe: DiffusionPipeline) -> Mesh:
    # Its models may have been wrapped through another pipeline.
    wrapped = [parallel for model in adapter.stepping_models_of(pipe) if (parallel := ParallelModel.of(model))]
    needs_ranks = any(parallel.needs_ranks for parallel in wrapped)
    needs_ranks |= any(feature.needs_ranks for feature in setup_of(pipe).features.values())
    return current_mesh() if needs_ranks else ALONE


def plans_of(pipe: DiffusionPipeline) -> dict[nn.Module, Plan | None]:
    """The plan by which each model's tokens are divided in this pipeline's calls, if they are."""
    plans: dict[nn.Module, Plan | None] = {}
    for model in adapter.stepping_models_of(pipe):
        parallel = ParallelModel.of(model)
        if parallel is None or parallel.plan is None:
            plans[model] = None
        else:
            plans[model] = setup_of(pipe).plans.get(type(model), parallel.plan)
    return plans


def why_guidance_stays_whole(pipe: DiffusionPipeline, loop: type) -> str:
    """Empty if we know what `loop` does with its models' results, and may hand it placeholders and shards."""
    has_guider_loop = adapter.has_guider_loop(pipe)
    if has_guider_loop and not adapter.guiders_of(pipe):
        return "the pipeline has no guider"
    for model, plan in plans_of(pipe).items():
        name = type(model).__name__
        if plan is None:
            return f"{name} is not divided"
        if plan.guidance is None and not has_guider_loop and model in adapter.denoisers_of(pipe):
            return f"the plan for {name} does not say how it is guided"
        for home in adapter.homes_of_loop(pipe, loop):
            if home not in plan.pipelines and home.rpartition(".")[0] not in plan.pipelines:
                return f"the plan for {name} does not know the denoising loop in {home}"
        if getattr(model, "is_cache_enabled", False):
            return "diffusers' caches count the forwards, so each rank has to make all of them"
        if replaced_forward(model):
            return f"the forward of {name} has been replaced, and may count its calls"
        if (parallel := ParallelModel.of(model)) and parallel.awaits_proof(plan):
            return f"{name} has no plan of its own, and this first call checks the one that it has got"
    return ""


def _agree_and_prepare(
    pipe: DiffusionPipeline, loop: type, arguments: Arguments, mesh: Mesh, checks: ExitStack
) -> Generation:
    """`checks` gets those that the call's end must pass."""
    setup = setup_of(pipe)
    features = tuple(setup.features.values())
    ranks = _agree(pipe, arguments, mesh, checks) if mesh.cpu_group is not None else []
    for feature in features:
        feature.apply(pipe)
    foreign, lockstep = ForeignSites(mesh, plans_of(pipe)), None
    if ranks:
        foreign.agree()
        lockstep = Lockstep(mesh, pipe, arguments, any(rank.has_callback for rank in ranks), foreign)
    models = adapter.stepping_models_of(pipe)
    learning = {model for index, model in enumerate(models) if any(rank.learning[index] for rank in ranks)}
    mesh.connect()
    share_random_state(mesh)

    generation = Generation(mesh, plans_of(pipe), foreign, setup.options, features, pipe, arguments, Steps(), lockstep)
    if (outer := current_generation.get()) is not None and outer.pipe is pipe:  # A subclass calls its base's loop.
        generation.report, generation.reached = outer.report, outer.reached
    generation.cfg_fallback_reason = FOREIGN_CODE_SEES_BOTH if foreign else why_guidance_stays_whole(pipe, loop)
    if adapter.has_guider_loop(pipe):
        generation.branches = Branches(mesh, is_split=not generation.cfg_fallback_reason)
    elif not generation.cfg_fallback_reason:
        generation.guidance = Guidance(mesh, learning)
    for model, plan in generation.plans.items():
        if plan is not None and replaced_forward(model):
            checks.enter_context(model.register_forward_hook(generation.check_was_reached))
    return generation


def _agree(pipe: DiffusionPipeline, arguments: Arguments, mesh: Mesh, checks: ExitStack) -> list[_Peculiarities]:
    """Compare all that the call starts from."""
    setup, models, states = setup_of(pipe), adapter.stepping_models_of(pipe), _model_states(pipe)
    scheduler = vars(pipe).get("scheduler")
    values = {
        **adapter.decisive_arguments(arguments),
        "pipeline": type(pipe).__name__,
        "features": sorted(map(str, setup.features.values())),
        "options": str(setup.options),
        "exchange": mesh.replica_grid.exchange,
        "torch's settings": ambient_settings(),
        "scheduler": {"class": type(scheduler).__name__, **settings_in(getattr(scheduler, "config", {}))},
        **{name: _guider_settings(guider) for name, guider in adapter.guiders_of(pipe).items()},
        "models": [type(model).__name__ for model in models],
    }
    own = _Peculiarities(adapter.has_callback(arguments), [is_learning_to_prefetch(model) for model in models])
    ranks = check_agreement(values | states, mesh, _REMEDY, own)
    for model in models:
        if parallel := ParallelModel.of(model):
            parallel.note_agreement()

    if any(rank.has_callback for rank in ranks):
        checks.enter_context(_comparing_models_again(pipe, mesh))
    return ranks


def _guider_settings(guider: BaseGuidance) -> dict[str, object]:
    return {"class": type(guider).__name__, "enabled, start and stop": guider_switches(guider), **settings_in(guider)}


def _model_states(pipe: DiffusionPipeline) -> dict[str, ModelState]:
    """Of the models whose forwards join the ranks' tokens. What the others make is compared in the first step."""
    states = {}
    for name, model in adapter.models_of(pipe).items():
        if name in adapter.STEPPING_MODELS:
            parallel = ParallelModel.of(uncompiled(model))
            states[name] = ModelState(uncompiled(model)) if parallel is None else parallel.state()
    return states


@contextmanager
def _comparing_models_again(pipe: DiffusionPipeline, mesh: Mesh) -> Iterator[None]:
    yield
    remedy = "The step callback has changed it, and must do the same on every rank of a replica."
    check_agreement(_model_states(pipe), mesh, remedy)
