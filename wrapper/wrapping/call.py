"""One call of a wrapped pipeline, from the ranks' first agreement to their last."""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import nn

from ..compat import tree_leaves
from ..consistency.callbacks import CallbackCheck
from ..consistency.foreign_results import ForeignResultsCheck
from ..consistency.loop import LoopCheck
from ..consistency.proof import PlanProof
from ..consistency.start import ModelsCheck, OnAnyRank, compare_pipeline_call
from ..devices.current import platform
from ..distributed.agreement import random_state, set_random_state, share_random_state
from ..distributed.mesh import ALONE, Mesh, current_mesh
from ..errors import UnsupportedError
from ..plans.foreign_code import replaced_forward
from ..plans.language import Arguments, Plan
from ..runtime import adapter
from ..runtime.events import Listener
from ..runtime.features import set_setup, setup_of
from ..runtime.foreign.sites import ForeignSites
from ..runtime.generation import Generation, current_generation
from ..runtime.lanes import LaneChoice
from .choosing_guidance import guidance_for
from .offload import check_device, freeing_the_card_on_error
from .parallel_model import ParallelModel
from .proxies import CallbackProxy
from .repeating import noting_call, repeating


def call_pipeline(pipe: DiffusionPipeline, loop: type, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Run the `__call__` of `loop`, which is the pipeline's stock class or one of its bases."""
    generators = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Generator)]
    states = random_state(generators)

    def attempt() -> Any:
        set_random_state(states, generators)  # A call that is repeated draws the same noise.
        return _call_once(pipe, loop, args, kwargs)

    with platform().selected():
        return repeating(attempt)


def _call_once(pipe: DiffusionPipeline, loop: type, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    mesh = mesh_of(pipe)
    features = list(setup_of(pipe).features.values())
    with noting_call(features, mesh), mesh.collective_call(), ExitStack() as contexts:
        for feature in features:
            contexts.enter_context(feature.around_call(pipe))
        call = inspect.signature(loop.__call__).bind(pipe, *args, **kwargs)
        usual = setup_of(pipe).defaults.keys() & call.signature.parameters.keys() - call.arguments.keys() - {"sigmas"}
        call.arguments.update({name: setup_of(pipe).defaults[name] for name in usual})
        call.apply_defaults()
        generation = _begin(pipe, loop, adapter.named_arguments(call), mesh)
        adapter.replace_callbacks(call, lambda callback: CallbackProxy(callback, generation))
        with freeing_the_card_on_error(pipe), _refusing_lost_forwards(generation), generation.running():
            result = loop.__call__(*call.args, **call.kwargs)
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


def _begin(pipe: DiffusionPipeline, loop: type, arguments: Arguments, mesh: Mesh) -> Generation:
    """Compare the ranks, bring the features up to date, and choose the call's guidance and listeners."""
    has_peers = mesh.cpu_group is not None
    ranks = compare_pipeline_call(pipe, arguments, mesh) if has_peers else OnAnyRank(False, set())
    features = sorted(setup_of(pipe).features.values(), key=lambda feature: feature.stage)
    for feature in features:
        feature.apply(pipe)
    mesh.connect()
    shares = mesh.best_shares
    for feature in features:
        shares = feature.plan_call(pipe, arguments, mesh, shares)
    mesh.use_shares(shares)
    for feature in features:
        feature.begin_call(pipe, mesh)
    check_device(pipe, mesh)
    plans = plans_of(pipe)
    guidance = guidance_for(pipe, loop, plans, arguments, mesh, ranks.learning)
    checks: list[Listener] = []
    if has_peers:
        results, has_cache = ForeignResultsCheck(), any(feature.remembers_steps for feature in features)
        foreign = ForeignSites(mesh, plans, guidance, results.note, has_cache)
        callbacks = CallbackCheck(mesh, pipe, arguments, ranks.has_callback, foreign)
        checks = [callbacks, foreign, results, PlanProof(), LoopCheck(mesh, plans, arguments, foreign)]
        checks += [ModelsCheck(pipe)] if ranks.has_callback else []
    share_random_state(mesh)

    generation = Generation(mesh, plans, guidance, [*checks, *features, LaneChoice()], pipe)
    if (outer := current_generation.get()) is not None and outer.pipe is pipe:  # A subclass calls its base's loop.
        generation.report, generation.reached = outer.report, outer.reached
    return generation


def _refusing_lost_forwards(generation: Generation) -> ExitStack:
    """Someone may have replaced our forward with one that does not call it."""

    def check(model: nn.Module, *_: object) -> None:
        if model not in generation.reached:
            raise UnsupportedError(
                f"The forward of {type(model).__name__} was replaced after wrapping, so nothing is divided. Call the "
                "forward that it replaces from yours. To skip blocks, use wrapper.enable_cache."
            )

    hooks = ExitStack()
    for model, plan in generation.plans.items():
        if plan is not None and replaced_forward(model):
            hooks.enter_context(model.register_forward_hook(check))
    return hooks
