"""HiDream. Each block gets new text and drops it again by count, so the text stays whole, and none can be cached.

Each token chooses its own experts, so a rank's share chooses as the whole would.
"""

from diffusers import HiDreamImageTransformer2DModel
from torch import Tensor

from ..distributed.layout import Layout
from ..plans.language import Attend, Gather, Plan, Split
from ..plans.registry import offer_plan


def _split_rope(rope: Tensor, layout: Layout) -> Tensor:
    layout.define("text", rope.shape[1] - layout.segments["image"].length, whole=True)
    return layout.split(rope, "image", "text")


PLAN = Plan(
    inputs={
        "double_stream_blocks.*": {"hidden_states_masks": Split("image")},
        "single_stream_blocks.*": {"hidden_states_masks": Split("image", "text")},
    },
    outputs={"x_embedder": Split("image"), "pe_embedder": _split_rope, "final_layer": Gather("image")},
    attention={f"{kind}_stream_blocks.*.block.attn1": Attend("image", "text") for kind in ("double", "single")},
)

offer_plan(HiDreamImageTransformer2DModel, PLAN)
