"""The layers that a UNet's maps may pass through when they are cut into bands.

Each either treats every pixel alone, or mixes rows only through a convolution, a group norm or an attention processor,
for which there are rules.
"""

from collections.abc import Iterator

from diffusers.models import activations, attention, attention_processor, downsampling, resnet, upsampling
from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.unets import unet_2d_blocks as blocks
from peft.tuners.lora import LoraLayer
from torch import nn

from ..errors import UnsupportedError

# A model's other children make embeddings of the time and the text, which every rank has whole.
_ON_THE_MAPS_WAY = ("conv_", "down_blocks", "mid_block", "up_blocks", "controlnet_")
# Their subclasses too, which quantise them.
_TORCH_LAYERS = (nn.Conv2d, nn.Linear, nn.GroupNorm, nn.LayerNorm, nn.Dropout, nn.Identity)
_LAYERS = {
    nn.ModuleList, nn.SiLU, nn.GELU, nn.ReLU, nn.Mish,
    blocks.DownBlock2D, blocks.CrossAttnDownBlock2D, blocks.UNetMidBlock2DCrossAttn, blocks.UNetMidBlock2D,
    blocks.UpBlock2D, blocks.CrossAttnUpBlock2D,
    resnet.ResnetBlock2D, downsampling.Downsample2D, upsampling.Upsample2D, ControlNetConditioningEmbedding,
    Transformer2DModel, attention.BasicTransformerBlock, attention.FeedForward, attention_processor.Attention,
    activations.GEGLU, activations.GELU,
}  # fmt: skip


def refuse_unknown_layers(model: nn.Module) -> None:
    children = [(name, child) for name, child in model.named_children() if name.startswith(_ON_THE_MAPS_WAY)]
    for path, layer in (found for name, child in children for found in _unknown_layers(name, child)):
        raise UnsupportedError(
            f"{type(model).__name__} has a {type(layer).__name__} at {path}, which is not known to work on bands of "
            "rows. Run this pipeline unwrapped or, if all of its steps are guided, with cfg_degree=2 alone."
        )


def _unknown_layers(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, (*_TORCH_LAYERS, LoraLayer)):
        return
    if type(module) not in _LAYERS:
        yield path, module
    for name, child in module.named_children():
        if name != "processor":  # Processors have checks of their own.
            yield from _unknown_layers(f"{path}.{name}", child)
