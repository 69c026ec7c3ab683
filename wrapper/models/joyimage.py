"""JoyImage Edit."""

from diffusers import JoyImageEditTransformer3DModel

from ..distributed.layout import Layout
from ..plans.language import Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan


def _split_rope(rope: tuple[object, object], layout: Layout) -> tuple[object, object]:
    return Split("image", dim=0)(rope[0], layout), Split("text", dim=0)(rope[1], layout)


_STREAMS = {"hidden_states": Split("image"), "encoder_hidden_states": Split("text")}

PLAN = Plan(
    inputs={"double_blocks.*": {**_STREAMS, "image_rotary_emb": _split_rope}},
    outputs={"proj_out": Gather("image")},
    attention={"double_blocks.*.attn": Attend("image", "text")},
    blocks={"double_blocks.*": Blocks(("image",), returns=("hidden_states", "encoder_hidden_states"))},
)

offer_plan(JoyImageEditTransformer3DModel, PLAN)
