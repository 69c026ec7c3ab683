"""AuraFlow. Its register tokens count as text."""

from diffusers import AuraFlowTransformer2DModel

from ..plans.language import Attend, Batched, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"joint_transformer_blocks.*": {"hidden_states": Split("image"), "encoder_hidden_states": Split("text")}},
    outputs={"proj_out": Gather("image")},
    attention={f"{kind}_transformer_blocks.*.attn": Attend("text", "image") for kind in ("joint", "single")},
    blocks={
        "joint_transformer_blocks.*": Blocks(("image",), returns=("encoder_hidden_states", "hidden_states")),
        "single_transformer_blocks.*": Blocks(("text", "image")),
    },
    guidance=Batched("hidden_states", "encoder_hidden_states", "timestep"),
    pipelines=("diffusers.pipelines.aura_flow",),
)

offer_plan(AuraFlowTransformer2DModel, PLAN)
