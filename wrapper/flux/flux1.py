"""FLUX.1 and its ControlNets."""

from diffusers import AutoencoderKL, FluxControlNetModel, FluxTransformer2DModel
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from torch import Tensor

from ..attention.call import AttentionCall
from ..distributed.layout import Layout
from ..memory.vae import register_vae
from ..plans.language import (
    Arguments,
    Attend,
    Blocks,
    Gather,
    Plan,
    Residuals,
    Rule,
    Split,
    TwoCalls,
    image_and_text_tokens,
)
from ..plans.registry import offer_plan


class JointAttention(Attend):
    def __call__(self, call: AttentionCall) -> Tensor:
        # After the joint attention, an IP-Adapter attends to its reference images, which every rank has whole.
        if call.index > 0 and isinstance(call.processor, FluxIPAdapterAttnProcessor):
            return call.locally()
        return super().__call__(call)


def output_shape(model: FluxTransformer2DModel, arguments: Arguments) -> tuple[int, ...]:
    return (*arguments["hidden_states"].shape[:2], model.config.patch_size**2 * model.out_channels)


BLOCKS = ("transformer_blocks.*", "single_transformer_blocks.*")
ATTENTION = {f"{blocks}.attn": JointAttention("text", "image", early_values=(FluxAttnProcessor,)) for blocks in BLOCKS}
STREAMS = {"hidden_states": Split("image"), "encoder_hidden_states": Split("text")}
TWO_STREAMS = Blocks(("image",), returns=("encoder_hidden_states", "hidden_states"))
# Rope is computed from the ids, so it follows them. They come with or without a batch axis.
TOKENS = {**STREAMS, "img_ids": Split("image", dim=-2), "txt_ids": Split("text", dim=-2)}
INPUTS: dict[str, Rule] = {
    **TOKENS,
    "controlnet_block_samples": Residuals(Split("image")),
    "controlnet_single_block_samples": Residuals(Split("image")),
}

PLAN = Plan(
    inputs={"": INPUTS},
    outputs={"": Gather("image")},
    attention=ATTENTION,
    blocks=dict.fromkeys(BLOCKS, TWO_STREAMS),
    tokenless=(f"{BLOCKS[0]}.norm1.linear", f"{BLOCKS[0]}.norm1_context.linear", f"{BLOCKS[1]}.norm.linear"),
    modulates_ahead=True,
    lanes=image_and_text_tokens,
    guidance=TwoCalls(output_shape),
    pipelines=("diffusers.pipelines.flux",),
    refused_processors={
        "NunchakuFluxFP16AttnProcessor": "Its kernel is fused. Use NunchakuFluxFA2Processor, Nunchaku's `flashattn2`."
    },
)


def _measure_image(model: FluxControlNetModel, arguments: Arguments, layout: Layout) -> None:
    layout.define("image", arguments["hidden_states"].shape[1])


# Split at the blocks: before them, Union adds a token to the text, and the hint variant convolves a picture.
CONTROLNET_PLAN = Plan(
    prepare=_measure_image,
    inputs=dict.fromkeys(BLOCKS, STREAMS),
    outputs={"pos_embed": Split("text", "image", dim=0), "": Residuals(Gather("image"))},
    attention=ATTENTION,
    lanes=PLAN.lanes,
    pipelines=PLAN.pipelines,
)

MODELS = (FluxTransformer2DModel,)
offer_plan(FluxTransformer2DModel, PLAN)
offer_plan(FluxControlNetModel, CONTROLNET_PLAN)
register_vae(AutoencoderKL)
