"""Allegro."""

from diffusers import AllegroTransformer3DModel
from torch import Tensor

from ..distributed.layout import Layout
from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split, refuse
from ..plans.registry import offer_plan


def _split_positions(rope: tuple[object, object], layout: Layout) -> tuple[object, object]:
    """Rope is a table for each axis, and each token's place in them."""
    tables, positions = rope
    return tables, Split("video")(positions, layout)


def _with_its_tokens_axis(hidden_states: Tensor, layout: Layout) -> Tensor:
    """The block squeezes that away on a rank that has one token."""
    return hidden_states if hidden_states.ndim == 3 else hidden_states[:, None]


_NO_MASK = refuse(
    "Allegro's processor pads a mask to one rank's length. Leave out attention_mask, as its pipeline does."
)

PLAN = Plan(
    inputs={
        "": {"attention_mask": _NO_MASK, "image_rotary_emb": _split_positions},
        "transformer_blocks.*": {"hidden_states": Split("video")},
        "transformer_blocks.*.attn1": {"hidden_states": _with_its_tokens_axis},
    },
    outputs={"proj_out": Gather("video")},
    attention={"transformer_blocks.*.attn1": Attend("video"), "transformer_blocks.*.attn2": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("video",))},
)

offer_plan(AllegroTransformer3DModel, PLAN)
