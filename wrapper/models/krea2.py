"""Krea 2. Text and image are one sequence, which is made whole again before the text is sliced off."""

from diffusers import Krea2Transformer2DModel
from diffusers.models.transformers.transformer_krea2 import Krea2AttnProcessor
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..plans.language import (
    LOCAL,
    Arguments,
    Attend,
    Blocks,
    Gather,
    Plan,
    Split,
    TwoCalls,
    like_the_input,
    modular_loops,
)
from ..plans.registry import offer_plan


def _note_groups(model: Krea2Transformer2DModel, arguments: Arguments, layout: Layout) -> None:
    layout.notes["group"] = model.config.num_attention_heads // model.config.num_key_value_heads


def _attend(call: AttentionCall) -> Tensor:
    if type(call.processor) is Krea2AttnProcessor:  # It repeats each key for its group of queries. One copy travels.
        group = call.layout.notes["group"]
        call.key, call.value = call.key[:, :, ::group], call.value[:, :, ::group]
    return call.across("joint")


def _split_text(layers: Tensor, layout: Layout) -> Tensor:
    """(batch, tokens, layers, width). The first blocks attend over each token's own layers."""
    return layout.split(layers, "text")


PLAN = Plan(
    prepare=_note_groups,
    inputs={"text_fusion": {0: _split_text}, "transformer_blocks.*": {"hidden_states": Split("joint")}},
    outputs={"txt_in": Gather("text"), "rotary_emb": Split("joint", dim=0), "transformer_blocks.-1": Gather("joint")},
    attention={
        "transformer_blocks.*.attn": _attend,
        "text_fusion.layerwise_blocks.*.attn": LOCAL,
        "text_fusion.refiner_blocks.*.attn": Attend("text"),
    },
    blocks={"transformer_blocks.*": Blocks(("joint",))},
    guidance=TwoCalls(like_the_input),
    pipelines=("diffusers.pipelines.krea2", *modular_loops("krea2", "Krea2")),
)

offer_plan(Krea2Transformer2DModel, PLAN)
