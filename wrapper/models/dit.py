"""DiT, which is conditioned on class labels."""

from diffusers import DiTTransformer2DModel

from ..plans.language import Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("image")}},
    outputs={"proj_out_2": Gather("image")},
    attention={"transformer_blocks.*.attn1": Attend("image")},
    blocks={"transformer_blocks.*": Blocks(("image",))},
)

offer_plan(DiTTransformer2DModel, PLAN)
