"""Bria, which has FLUX's blocks and guides in one batch."""

from diffusers import BriaTransformer2DModel

from wrapper.flux import flux1
from wrapper.plans.language import Attend, Batched, Gather, Plan
from wrapper.plans.registry import offer_plan

PLAN = Plan(
    inputs={"": flux1.INPUTS},
    outputs={"": Gather("image")},
    attention=dict.fromkeys(flux1.ATTENTION, Attend("text", "image")),
    blocks=flux1.PLAN.blocks,
    guidance=Batched("hidden_states", "encoder_hidden_states", "timestep"),
    pipelines=("diffusers.pipelines.bria",),
)

offer_plan(BriaTransformer2DModel, PLAN)
