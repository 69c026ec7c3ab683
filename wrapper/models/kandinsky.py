"""Kandinsky 5, with dense attention."""

from diffusers import Kandinsky5Transformer3DModel

from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split, refuse
from ..plans.registry import offer_plan

_DENSE_ONLY = refuse(
    "Kandinsky 5's sparse attention makes its mask from all queries and keys, of which a rank has only some. "
    'Use a checkpoint whose attention_type is "regular".'
)

PLAN = Plan(
    inputs={
        "": {"sparse_params": _DENSE_ONLY},
        "visual_transformer_blocks.*": {"visual_embed": Split("video"), "rope": Split("video")},
    },
    outputs={"visual_transformer_blocks.-1": Gather("video")},
    attention={
        "visual_transformer_blocks.*.self_attention": Attend("video"),
        "visual_transformer_blocks.*.cross_attention": LOCAL,
        "text_transformer_blocks.*.self_attention": LOCAL,
    },
    blocks={"visual_transformer_blocks.*": Blocks(("video",), returns=("visual_embed",))},
)
offer_plan(Kandinsky5Transformer3DModel, PLAN)
