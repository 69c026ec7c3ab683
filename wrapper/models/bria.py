"""Bria, which has FLUX's blocks and guides in one batch."""

from diffusers import BriaTransformer2DModel

from ..flux import flux1
from ..plans.language import Attend, Batched, Gather, Plan
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"": flux1.INPUTS},
    outputs={"": Gather("image")},
    attention=dict.fromkeys(flux1.ATTENTION, Attend("text", "image")),
    blocks=flux1.PLAN.blocks,
    guidance=Batched("hidden_states", "encoder_hidden_states", "timestep"),
    pipelines=("diffusers.pipelines.bria",),
)

offer_plan(BriaTransformer2DModel, PLAN)
