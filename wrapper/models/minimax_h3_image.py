"""MiniMax-H3 Image, which has an output layer for each step."""

from dataclasses import replace

from diffusers import AutoencoderKLMiniMaxH3Image, MiniMaxH3ImageTransformer2DModel

from ..memory.vae import register_token_decoder
from ..plans.language import Gather, Split
from ..plans.registry import offer_plan
from . import minimax_h3

PLAN = replace(minimax_h3.PLAN, outputs={"rope": Split("packed", dim=0), "pdd_proj_out.*": Gather("packed")})

offer_plan(MiniMaxH3ImageTransformer2DModel, PLAN)
register_token_decoder(AutoencoderKLMiniMaxH3Image, minimax_h3.DECODER_PLAN)
