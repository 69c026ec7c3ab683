"""EasyAnimate."""

from diffusers import EasyAnimateTransformer3DModel

from ..plans.language import Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("video"), "encoder_hidden_states": Split("text")}},
    outputs={"rope_embedding": Split("video", dim=0), "proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn1": Attend("text", "video")},
    blocks={"transformer_blocks.*": Blocks(("video",), returns=("hidden_states", "encoder_hidden_states"))},
)

offer_plan(EasyAnimateTransformer3DModel, PLAN)
