"""CogView4."""

from diffusers import CogView4Transformer2DModel

from ..plans.language import Attend, Blocks, Gather, Plan, Split, TwoCalls, refuse, with_output_channels
from ..plans.registry import offer_plan

_NO_MASK = refuse(
    "CogView4's processor makes a square mask of one rank's tokens. Leave out attention_mask, as its pipelines do."
)
_STREAMS = {"hidden_states": Split("image"), "encoder_hidden_states": Split("text")}

PLAN = Plan(
    inputs={
        "": {"attention_mask": _NO_MASK},
        "transformer_blocks.*": {**_STREAMS, "image_rotary_emb": Split("image", dim=0)},
    },
    outputs={"proj_out": Gather("image")},
    attention={"transformer_blocks.*.attn1": Attend("text", "image")},
    blocks={"transformer_blocks.*": Blocks(("image",), returns=("hidden_states", "encoder_hidden_states"))},
    guidance=TwoCalls(with_output_channels),
    pipelines=("diffusers.pipelines.cogview4.pipeline_cogview4",),
    refused_processors={"CogView4TrainingAttnProcessor": "It packs samples together. Use CogView4AttnProcessor."},
)

offer_plan(CogView4Transformer2DModel, PLAN)
