"""FLUX.2 and Klein.

Reference images are usually just more image tokens. The KV variant instead puts them first in its first step, as the
"reference" segment, and in later steps has only their keys and values, as "cached". Otherwise both are empty.
"""

from typing import Any

from diffusers import AutoencoderKLFlux2, Flux2Transformer2DModel
from diffusers.models.transformers.transformer_flux2 import Flux2AttnProcessor
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..memory.vae import register_vae
from ..plans.language import Arguments, Attend, Blocks, Gather, Plan, Split, TwoCalls, modular_loops
from ..plans.registry import offer_plan
from . import flux1


def _measure_references(model: Flux2Transformer2DModel, arguments: Arguments, layout: Layout) -> None:
    mode, cache = arguments.get("kv_cache_mode"), arguments.get("kv_cache")
    layout.define("reference", arguments.get("num_ref_tokens", 0) if mode == "extract" else 0)
    layout.define("cached", cache.whole_ref_tokens if mode == "cached" and cache is not None else 0)
    if mode == "extract":
        arguments["num_ref_tokens"] = layout.held("reference")


def _gather(output: Any, layout: Layout) -> Any:
    if len(output) > 1 and output[1] is not None:  # The cache holds this rank's shard, and must remember of what.
        output[1].whole_ref_tokens = layout.segments["reference"].length
    return Gather("image")(output, layout)


class _Attention(Attend):
    def __call__(self, call: AttentionCall) -> Tensor:
        if call.index == 1 and call.layout.held("reference"):  # References see only each other.
            return call.across("reference")
        return call.across("text", "cached", "reference", "image", queries=("text", "image"))


PLAN = Plan(
    prepare=_measure_references,
    reads=("kv_cache", "kv_cache_mode", "num_ref_tokens"),
    inputs={
        "": {
            "hidden_states": Split("reference", "image"),
            "encoder_hidden_states": Split("text"),
            "img_ids": Split("reference", "image", dim=-2),
            "txt_ids": Split("text", dim=-2),
        }
    },
    outputs={"": _gather},
    attention=dict.fromkeys(flux1.ATTENTION, _Attention("text", "image", early_values=(Flux2AttnProcessor,))),
    blocks={
        "transformer_blocks.*": Blocks(("reference", "image"), flux1.TWO_STREAMS.returns),
        "single_transformer_blocks.*": Blocks(("text", "reference", "image")),
    },
    guidance=TwoCalls(flux1.output_shape),
    pipelines=("diffusers.pipelines.flux2", *modular_loops("flux2", "Flux2KleinBase")),
)

MODELS = (Flux2Transformer2DModel,)
offer_plan(Flux2Transformer2DModel, PLAN)
register_vae(AutoencoderKLFlux2)
