"""PRX. Its text gives only keys and values, and stays whole."""

from diffusers import PRXTransformer2DModel
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..plans.language import Arguments, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan


def _keep_text_whole(model: PRXTransformer2DModel, arguments: Arguments, layout: Layout) -> None:
    layout.define("text", arguments["encoder_hidden_states"].shape[1], whole=True)


def _attend(call: AttentionCall) -> Tensor:
    return call.across("text", "image", queries=("image",))


PLAN = Plan(
    prepare=_keep_text_whole,
    inputs={"blocks.*": {"hidden_states": Split("image")}},
    outputs={"pe_embedder": Split("image", dim=2), "final_layer": Gather("image")},
    attention={"blocks.*.attention": _attend},
    blocks={"blocks.*": Blocks(("image",))},
)

offer_plan(PRXTransformer2DModel, PLAN)
