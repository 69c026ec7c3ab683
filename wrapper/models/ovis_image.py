"""Ovis-Image, which has FLUX's blocks."""

from diffusers import OvisImageTransformer2DModel

from ..flux import flux1
from ..plans.language import Attend, Gather, Plan, TwoCalls
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"": flux1.TOKENS},
    outputs={"": Gather("image")},
    attention=dict.fromkeys(flux1.ATTENTION, Attend("text", "image")),
    blocks=flux1.PLAN.blocks,
    guidance=TwoCalls(flux1.output_shape),
    pipelines=("diffusers.pipelines.ovis_image.pipeline_ovis_image",),
)

offer_plan(OvisImageTransformer2DModel, PLAN)
