"""PixArt Alpha and Sigma."""

from diffusers import PixArtTransformer2DModel

from ..plans.language import LOCAL, Attend, Batched, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan
from ..refused import PAG_PROCESSORS

_MASKS = ("attention_mask", "encoder_attention_mask")

PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("image")}},
    outputs={"proj_out": Gather("image")},
    attention={"transformer_blocks.*.attn1": Attend("image"), "transformer_blocks.*.attn2": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("image",))},
    guidance=Batched("hidden_states", "encoder_hidden_states", "timestep", "added_cond_kwargs", *_MASKS),
    pipelines=("diffusers.pipelines.pixart_alpha",),
    refused_processors=PAG_PROCESSORS,
)

offer_plan(PixArtTransformer2DModel, PLAN)
