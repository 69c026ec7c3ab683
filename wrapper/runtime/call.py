"""One call of a wrapped pipeline, from the ranks' agreement to their last barrier."""

import inspect
from dataclasses import replace
from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from wrapper.compat import uncompiled
from wrapper.distributed.agreement import check_agreement, share_random_state
from wrapper.distributed.mesh import ALONE, Mesh, current_mesh
from wrapper.plans.language import Arguments, Plan
from wrapper.reports import note_fallback
from wrapper.runtime.adapter import CALLBACKS, DENOISERS, denoisers_of, is_text_encoder, models_of, stepping_models_of
from wrapper.runtime.features import set_setup, setup_of
from wrapper.runtime.generation import Generation
from wrapper.runtime.guidance import Guidance
from wrapper.runtime.model import ParallelModel
from wrapper.runtime.proxies import CallbackProxy
from wrapper.runtime.state import ModelState, settings_in
from wrapper.runtime.steps import Steps

_REMEDY = (
    "Make the same changes and calls, in the same order, on every rank of a replica. "
    "For different prompts at once, use data_parallel_degree."
)


def call_pipeline(pipe: DiffusionPipeline, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    mesh, stock = mesh_of(pipe), stock_class_of(pipe)
    with mesh.collective_call():
        call = inspect.signature(stock.__call__).bind(pipe, *args, **kwargs)
        call.apply_defaults()
        generation = _agree_and_prepare(pipe, dict(call.arguments), mesh)
        for name in CALLBACKS:
            if call.arguments.get(name) is not None:
                call.arguments[name] = CallbackProxy(call.arguments[name])
        with generation.running():
            _plan_guidance(generation)
            result = stock.__call__(*call.args, **call.kwargs)
        for feature in sorted(generation.features, key=str):
            feature.end_call(mesh)
        mesh.barrier()  # A rank may have failed after its last transfer.
        set_setup(pipe, replace(setup_of(pipe), report=generation.report))
    return result


def stock_class_of(pipe: DiffusionPipeline) -> type:
    return getattr(type(pipe), "_stock_class", type(pipe))


def mesh_of(pipe: DiffusionPipeline) -> Mesh:
    # Its models may have been wrapped through another pipeline.
    wrapped = [parallel for model in stepping_models_of(pipe) if (parallel := ParallelModel.of(model))]
    needs_ranks = any(parallel.needs_ranks for parallel in wrapped)
    needs_ranks |= any(feature.needs_ranks for feature in setup_of(pipe).features.values())
    return current_mesh() if needs_ranks else ALONE


def plans_of(pipe: DiffusionPipeline) -> dict[nn.Module, Plan | None]:
    """The plan by which each model's tokens are divided in this pipeline's calls, if they are."""
    plans: dict[nn.Module, Plan | None] = {}
    for model in stepping_models_of(pipe):
        parallel = ParallelModel.of(model)
        if parallel is None or parallel.plan is None:
            plans[model] = None
        else:
            plans[model] = setup_of(pipe).plans.get(type(model), parallel.plan)
    return plans


def why_guidance_stays_whole(pipe: DiffusionPipeline) -> str:
    """Empty if we know what the pipeline does with its models' results, and may hand it placeholders and shards."""
    home = stock_class_of(pipe).__call__.__module__
    for model, plan in plans_of(pipe).items():
        name = type(model).__name__
        if plan is None:
            return f"{name} is not divided"
        if plan.guidance is None and model in denoisers_of(pipe):
            return f"the plan for {name} does not say how it is guided"
        if home not in plan.pipelines and home.rpartition(".")[0] not in plan.pipelines:
            return f"the plan for {name} does not know the denoising loop in {home}"
        if getattr(model, "is_cache_enabled", False):
            return "diffusers' caches count the forwards, so each rank has to make all of them"
    return ""


def _agree_and_prepare(pipe: DiffusionPipeline, arguments: Arguments, mesh: Mesh) -> Generation:
    setup = setup_of(pipe)
    features = tuple(setup.features.values())
    if mesh.cpu_group is not None:
        settings = {
            "pipeline": type(pipe).__name__,
            "features": sorted(map(str, features)),
            "options": str(setup.options),
            "exchange": mesh.whole.exchange,
        }
        check_agreement(arguments | settings | _state_of(pipe), mesh, _REMEDY)
    for feature in features:
        feature.apply(pipe)
    mesh.measure_links()
    share_random_state(mesh)
    return Generation(mesh, plans_of(pipe), setup.options, features, pipe, arguments, Steps())


def _state_of(pipe: DiffusionPipeline) -> dict[str, object]:
    scheduler = getattr(pipe, "scheduler", None)
    state: dict[str, object] = {
        "scheduler": {"class": type(scheduler).__name__, **settings_in(getattr(scheduler, "config", {}))},
        "models": [type(model).__name__ for model in stepping_models_of(pipe)],
    }
    for name, model in models_of(pipe).items():
        if name in (*DENOISERS, "controlnet") or is_text_encoder(name):
            parallel = ParallelModel.of(uncompiled(model))
            state[name] = ModelState(uncompiled(model)) if parallel is None else parallel.state()
    return state


def _plan_guidance(generation: Generation) -> None:
    reason = why_guidance_stays_whole(generation.pipe)
    if not reason:
        generation.guidance = Guidance(generation.mesh)
    elif generation.mesh.cfg.size > 1:
        note_fallback(f"Guidance is not split, because {reason}. The ranks of both halves divide the tokens instead.")
