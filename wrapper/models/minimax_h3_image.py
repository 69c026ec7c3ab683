"""MiniMax-H3 Image, which has an output layer for each step."""

from dataclasses import replace

from diffusers import MiniMaxH3ImageTransformer2DModel

from wrapper.models import minimax_h3
from wrapper.plans.language import Gather, Split
from wrapper.plans.registry import offer_plan

PLAN = replace(minimax_h3.PLAN, outputs={"rope": Split("packed", dim=0), "pdd_proj_out.*": Gather("packed")})

offer_plan(MiniMaxH3ImageTransformer2DModel, PLAN)
