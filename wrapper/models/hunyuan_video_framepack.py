"""FramePack. The history and the new frames are one sequence, made whole again before the history is sliced off."""

from diffusers import HunyuanVideoFramepackTransformer3DModel

from ..plans.language import Gather, Plan, Split
from ..plans.registry import offer_plan
from . import hunyuan_video

_ROPE = 4  # Its position among a block's arguments. The two kinds of block name it differently.
_INPUTS = {0: Split("video"), 1: Split("text"), _ROPE: Split("video", dim=0)}

PLAN = Plan(
    inputs=dict.fromkeys(hunyuan_video.PLAN.blocks, _INPUTS),
    outputs={"single_transformer_blocks.-1": (Gather("video"), Gather("text"))},
    attention=hunyuan_video.PLAN.attention,
    blocks=hunyuan_video.PLAN.blocks,
)
offer_plan(HunyuanVideoFramepackTransformer3DModel, PLAN)
