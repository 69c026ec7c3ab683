"""Whether a pipeline's guidance can be split, and in which way."""

from collections.abc import Mapping
from functools import partial

from diffusers import DiffusionPipeline
from torch import nn

from ..consistency.proof import awaits_proof
from ..distributed.mesh import Mesh
from ..plans.foreign_code import replaced_forward
from ..plans.language import Arguments, Batched, Plan
from ..runtime import adapter
from ..runtime.guidance.base import Guidance
from ..runtime.guidance.batch import BatchGuidance
from ..runtime.guidance.guider import GuiderGuidance
from ..runtime.guidance.two_calls import TwoCallGuidance

Plans = Mapping[nn.Module, Plan | None]


def guidance_for(
    pipe: DiffusionPipeline, loop: type, plans: Plans, arguments: Arguments, mesh: Mesh, learning: set[nn.Module]
) -> Guidance:
    is_guided, reason = partial(adapter.is_guided, pipe, arguments), why_guidance_stays_whole(pipe, loop, plans)
    if adapter.has_guider_loop(pipe):
        return GuiderGuidance(mesh, reason)
    if any(plan and isinstance(plan.guidance, Batched) for plan in plans.values()):
        return BatchGuidance(mesh, is_guided, reason)
    return TwoCallGuidance(mesh, is_guided, reason, learning)


def why_guidance_stays_whole(pipe: DiffusionPipeline, loop: type, plans: Plans) -> str:
    """Empty if we know what `loop` does with its models' results, and may hand it placeholders and shards."""
    has_guider_loop, guiders = adapter.has_guider_loop(pipe), adapter.guiders_of(pipe).values()
    if has_guider_loop and not guiders:
        return "the pipeline has no guider"
    for model, plan in plans.items():
        name = type(model).__name__
        if plan is None:
            return f"{name} is not divided"
        if plan.guidance is None and not has_guider_loop and model in adapter.denoisers_of(pipe):
            return f"the plan for {name} does not say how it is guided"
        if unknown := adapter.unknown_part_of_loop(pipe, loop, plan.pipelines):
            return f"the plan for {name} does not know the denoising loop in {unknown}"
        if plan.keeps_keys and not all(map(adapter.has_the_same_branches_in_each_step, guiders)):
            return f"{name} keeps keys for each branch, and this guider's branches may change between steps"
        if getattr(model, "is_cache_enabled", False):
            return "diffusers' caches count the forwards, so each rank has to make all of them"
        if replaced_forward(model):
            return f"the forward of {name} has been replaced, and may count its calls"
        if awaits_proof(model, plan):
            return f"{name} has no plan of its own, and this first call checks the one that it has got"
    return ""
