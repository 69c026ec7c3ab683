"""LTX-Video."""

from diffusers import LTXVideoTransformer3DModel

from ..plans.language import LOCAL, Attend, Batched, Blocks, Gather, Plan, Split, modular_loops, split_if_per_token
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"": {"hidden_states": Split("video"), "timestep": split_if_per_token("video")}},
    outputs={"rope": Split("video"), "proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn1": Attend("video"), "transformer_blocks.*.attn2": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("video",))},
    guidance=Batched("hidden_states", "encoder_hidden_states", "timestep", "encoder_attention_mask", "video_coords"),
    pipelines=("diffusers.pipelines.ltx", *modular_loops("ltx", "LTX", "LTXImage2Video")),
)
offer_plan(LTXVideoTransformer3DModel, PLAN)
