"""Hunyuan-DiT. Its blocks have long skips between them, so none can be cached."""

from diffusers import HunyuanDiT2DModel

from ..plans.language import LOCAL, Attend, Gather, Plan, Split
from ..plans.registry import offer_plan
from ..refused import PAG_PROCESSORS

PLAN = Plan(
    inputs={
        "": {"image_rotary_emb": Split("image", dim=0), "controlnet_block_samples": Split("image")},
        "blocks.*": {"hidden_states": Split("image")},
    },
    outputs={"proj_out": Gather("image")},
    attention={"blocks.*.attn1": Attend("image"), "blocks.*.attn2": LOCAL},
    refused_processors=PAG_PROCESSORS,
)

offer_plan(HunyuanDiT2DModel, PLAN)
