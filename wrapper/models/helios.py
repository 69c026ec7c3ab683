"""Helios. It tells the history's tokens from the new ones by their count, so each is divided by itself."""

from diffusers import HeliosTransformer3DModel
from torch import Tensor

from ..distributed.layout import Layout
from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

_ALL = Split("history", "video")


def _own_count(count: int, layout: Layout) -> int:
    if "video" not in layout.segments:
        layout.define("video", count)
    return layout.held("video")


def _split_time(embedding: Tensor, layout: Layout) -> Tensor:
    return _ALL(embedding, layout) if embedding.ndim == 4 else embedding


_COUNT = {"original_context_length": _own_count}

PLAN = Plan(
    inputs={
        "blocks.*": {**_COUNT, "hidden_states": _ALL, "temb": _split_time, "rotary_emb": _ALL},
        "norm_out": {**_COUNT, "temb": _ALL},
    },
    outputs={"proj_out": Gather("video")},
    attention={"blocks.*.attn1": Attend("history", "video"), "blocks.*.attn2": LOCAL},
    blocks={"blocks.*": Blocks(("history", "video"))},
)
offer_plan(HeliosTransformer3DModel, PLAN)
