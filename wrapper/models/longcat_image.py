"""LongCat-Image, which has FLUX's blocks."""

from diffusers import LongCatImageTransformer2DModel

from ..flux import flux1
from ..plans.language import Attend, Gather, Plan, TwoCalls
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"": flux1.TOKENS},
    outputs={"": Gather("image")},
    attention=dict.fromkeys(flux1.ATTENTION, Attend("text", "image")),
    blocks=flux1.PLAN.blocks,
    guidance=TwoCalls(flux1.output_shape),
    pipelines=("diffusers.pipelines.longcat_image.pipeline_longcat_image",),
)

offer_plan(LongCatImageTransformer2DModel, PLAN)
