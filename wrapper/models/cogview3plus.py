"""CogView3 Plus."""

from diffusers import CogView3PlusTransformer2DModel

from ..plans.language import Attend, Batched, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("image"), "encoder_hidden_states": Split("text")}},
    outputs={"proj_out": Gather("image")},
    attention={"transformer_blocks.*.attn1": Attend("text", "image")},
    blocks={"transformer_blocks.*": Blocks(("image",), returns=("hidden_states", "encoder_hidden_states"))},
    guidance=Batched(
        "hidden_states", "encoder_hidden_states", "timestep", "original_size", "target_size", "crop_coords"
    ),
    pipelines=("diffusers.pipelines.cogview3",),
)

offer_plan(CogView3PlusTransformer2DModel, PLAN)
