"""Cosmos 3. Its text is causal and short, and stays whole. Video, sound and actions attend to it and to each other."""

from typing import Any

from diffusers import Cosmos3OmniTransformer
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..plans.language import Arguments, Blocks, Gather, Plan, Split, TwoCalls
from ..plans.registry import offer_plan

_MEDIA = Split("media", dim=0)  # Nothing has a batch axis.


def _keep_text_whole(model: Cosmos3OmniTransformer, arguments: Arguments, layout: Layout) -> None:
    layout.define("text", int(arguments["und_len"]), whole=True)


def _split_rope(rope: tuple[Tensor, ...], layout: Layout) -> tuple[Tensor, ...]:
    return *rope[:2], *_MEDIA(rope[2:], layout)


def _attend(call: AttentionCall) -> Tensor:
    return call.locally() if call.index == 0 else call.across("text", "media", queries=("media",))


def _output_shapes(model: Cosmos3OmniTransformer, arguments: Arguments) -> tuple[Any, ...]:
    given = (arguments.get(f"{kind}_tokens") for kind in ("vision", "sound", "action"))
    return tuple(items and [item.shape for item in items] for items in given)


PLAN = Plan(
    prepare=_keep_text_whole,
    inputs={"layers.*": {"gen_seq": _MEDIA, "rotary_emb": _split_rope}},
    outputs={"norm_moe_gen": Gather("media", dim=0)},
    attention={"layers.*.self_attn": _attend},
    blocks={"layers.*": Blocks(("media",), returns=("und_seq", "gen_seq"), main="gen_seq", dim=0)},
    guidance=TwoCalls(_output_shapes),
    pipelines=("diffusers.pipelines.cosmos.pipeline_cosmos3_omni",),
)
offer_plan(Cosmos3OmniTransformer, PLAN)
