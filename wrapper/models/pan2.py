"""PAN2."""

from diffusers import PAN2Transformer3DModel

from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split, modular_loops
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("video"), "encoder_hidden_states": Split("text")}},
    outputs={"rope": Split("video", dim=0), "proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn": Attend("video", "text"), "context_refiner.*.attn": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("video",), returns=("hidden_states", "encoder_hidden_states"))},
    pipelines=modular_loops("pan2", "PAN2"),
)

offer_plan(PAN2Transformer3DModel, PLAN)
