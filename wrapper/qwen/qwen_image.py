"""Qwen-Image, with Edit, Layered and the ControlNets."""

from diffusers import QwenImageControlNetModel, QwenImageTransformer2DModel
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import AutoencoderKLQwenImage, QwenImageAttentionBlock
from diffusers.models.transformers.transformer_qwenimage import QwenDoubleStreamAttnProcessor2_0

from ..memory.vae import register_vae
from ..plans.language import (
    Arguments,
    Attend,
    Blocks,
    Gather,
    Plan,
    Residuals,
    Split,
    TwoCalls,
    image_and_text_tokens,
    modular_loops,
)
from ..plans.registry import offer_plan


def _output_shape(model: QwenImageTransformer2DModel, arguments: Arguments) -> tuple[int, ...]:
    return (*arguments["hidden_states"].shape[:2], model.config.patch_size**2 * model.out_channels)


# Rope comes from the text's length, so the text must stay whole until rope has been computed.
_BLOCK_INPUTS = {
    "transformer_blocks.*": {
        "hidden_states": Split("image"),
        "encoder_hidden_states": Split("text"),
        "encoder_hidden_states_mask": Split("text"),
        "modulate_index": Split("image"),
    }
}
_ROPE = {"pos_embed": (Split("image", dim=0), Split("text", dim=0))}
_ATTENTION = {"transformer_blocks.*.attn": Attend("text", "image", early_values=(QwenDoubleStreamAttnProcessor2_0,))}

PLAN = Plan(
    inputs={
        "": {"hidden_states": Split("image"), "controlnet_block_samples": Residuals(Split("image"))},
        **_BLOCK_INPUTS,
    },
    outputs={**_ROPE, "": Gather("image")},
    attention=_ATTENTION,
    blocks={"transformer_blocks.*": Blocks(("image",), returns=("encoder_hidden_states", "hidden_states"))},
    tokenless=("transformer_blocks.*.img_mod.1", "transformer_blocks.*.txt_mod.1"),
    modulates_ahead=True,
    lanes=image_and_text_tokens,
    guidance=TwoCalls(_output_shape),
    pipelines=("diffusers.pipelines.qwenimage", *modular_loops("qwenimage", "QwenImage", "QwenImageEdit")),
)

CONTROLNET_PLAN = Plan(
    inputs={"": {"hidden_states": Split("image"), "controlnet_cond": Split("image")}, **_BLOCK_INPUTS},
    outputs={**_ROPE, "": Residuals(Gather("image"))},
    attention=_ATTENTION,
    lanes=PLAN.lanes,
    pipelines=PLAN.pipelines,
)

MODELS = (QwenImageTransformer2DModel,)
offer_plan(QwenImageTransformer2DModel, PLAN)
offer_plan(QwenImageControlNetModel, CONTROLNET_PLAN)
register_vae(AutoencoderKLQwenImage, QwenImageAttentionBlock)
