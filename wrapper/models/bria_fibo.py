"""Bria FIBO. Each block gets new text, from another layer of the text encoder, so none can be cached."""

from diffusers import BriaFiboTransformer2DModel

from ..flux import flux1
from ..plans.language import Attend, Gather, Plan, Split
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"": {**flux1.TOKENS, "text_encoder_layers": Split("text")}},
    outputs={"": Gather("image")},
    attention=dict.fromkeys(flux1.ATTENTION, Attend("text", "image")),
)

offer_plan(BriaFiboTransformer2DModel, PLAN)
