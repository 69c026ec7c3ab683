"""Qwen-Image 2.1: one block-causal stream, in which the target image follows a prefix of text and condition images.

The prefix stays whole, so that its offsets hold and its own attention stays local. With the KV cache it is computed
only in the first step, and later steps have only its keys and values.
"""

from math import prod

from diffusers import QwenImage21Transformer2DModel
from diffusers.models.autoencoders.autoencoder_kl_qwenimage21 import AutoencoderKLQwenImage21, QwenImage21AttentionBlock
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..memory.vae import register_vae
from ..plans.language import Arguments, Blocks, Gather, Plan, Split, TwoCalls, modular_loops
from ..plans.registry import offer_plan

_TOKENS_PER_IMAGE_SLOT = 4


def _lengths(arguments: Arguments) -> tuple[int, int, int]:
    """How many tokens of the prefix are cached, how many of it are computed, and how many the target has."""
    images = [prod(shape) for shape in arguments["img_shapes"][0]]
    text = arguments["img_mask"].shape[1] - sum(images) // _TOKENS_PER_IMAGE_SLOT
    prefix = text + sum(images[:-1])
    return (prefix, 0, images[-1]) if arguments.get("kv_cache_mode") == "cached" else (0, prefix, images[-1])


def _measure(model: QwenImage21Transformer2DModel, arguments: Arguments, layout: Layout) -> None:
    cached, prefix, target = _lengths(arguments)
    layout.define("cached", cached, whole=True)
    layout.define("prefix", prefix, whole=True)
    layout.define("target", target)


def _output_shape(model: QwenImage21Transformer2DModel, arguments: Arguments) -> tuple[int, ...]:
    _, prefix, target = _lengths(arguments)
    return len(arguments["hidden_states"]), prefix + target, model.config.patch_size**2 * model.out_channels


def _attend(call: AttentionCall) -> Tensor:
    if call.key.shape[1] <= call.layout.held("prefix"):
        return call.locally()
    return call.across("cached", "prefix", "target", queries=("target",))


_TARGET_MASK = {"target_token_mask": Split("prefix", "target", dim=0)}

PLAN = Plan(
    prepare=_measure,
    reads=("img_shapes", "img_mask", "kv_cache_mode"),
    inputs={
        "transformer_blocks.*": {
            "hidden_states": Split("prefix", "target"),
            "rotary_emb": Split("prefix", "target", dim=0),
            **_TARGET_MASK,
        },
        "norm_out": _TARGET_MASK,
    },
    outputs={"": Gather("prefix", "target")},
    attention={"transformer_blocks.*.attn": _attend},
    blocks={"transformer_blocks.*": Blocks(("prefix", "target"))},
    guidance=TwoCalls(_output_shape),
    pipelines=("diffusers.pipelines.qwenimage21", *modular_loops("qwenimage21", "QwenImage21")),
    keeps_keys=True,
    refused_processors={
        "QwenImage21FlexAttnProcessor": "Its block mask cannot be divided. Use QwenImage21AttnProcessor."
    },
)

MODELS = (QwenImage21Transformer2DModel,)
offer_plan(QwenImage21Transformer2DModel, PLAN)
register_vae(AutoencoderKLQwenImage21, QwenImage21AttentionBlock)
