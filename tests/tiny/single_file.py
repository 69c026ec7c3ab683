"""A tiny Stable Diffusion's weights under the names of its original code, as people share them in one file."""

import re

import diffusers
import torch
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

from tests.tiny import CASES, parts

_RESNET = {
    "norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
}  # fmt: skip
# The tiny UNet has one layer in each block on the way down, and two on the way up.
_UNET = {
    r"(?<=resnets\.\d\.)\w+": lambda found: _RESNET[found[0]],
    r"^conv_in": "input_blocks.0.0",
    r"^time_embedding.linear_(\d)": lambda found: f"time_embed.{2 * int(found[1]) - 2}",
    r"^add_embedding.linear_(\d)": lambda found: f"label_emb.0.{2 * int(found[1]) - 2}",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"^down_blocks.(\d).downsamplers.0.conv": lambda found: f"input_blocks.{2 * int(found[1]) + 2}.0.op",
    r"^down_blocks.(\d).(\w+).0": lambda found: f"input_blocks.{2 * int(found[1]) + 1}.{int(found[2] != 'resnets')}",
    r"^mid_block.resnets.(\d)": lambda found: f"middle_block.{2 * int(found[1])}",
    r"^mid_block.attentions.0": "middle_block.1",
    r"^up_blocks.(\d).upsamplers.0": lambda found: f"output_blocks.{2 * int(found[1]) + 1}.2",
    r"^up_blocks.(\d).(\w+).(\d)": lambda found: (
        f"output_blocks.{2 * int(found[1]) + int(found[3])}.{int(found[2] != 'resnets')}"
    ),
}
_VAE = {
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.(\d).downsamplers.0": r"down.\1.downsample",
    r"up_blocks.(\d).resnets": lambda found: f"up.{3 - int(found[1])}.block",
    r"up_blocks.(\d).upsamplers.0": lambda found: f"up.{3 - int(found[1])}.upsample",
    r"mid_block.resnets.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
}
_CLIP = {r"^(text_model\.)?": "text_model."}
_OPEN_CLIP = {
    r"^text_model\.": "",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token": "token",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def tiny_sdxl():
    """diffusers tells the two text encoders apart by their widths."""
    pipe, width = CASES["sdxl"].build(), 2 * parts.WIDTH
    config = CLIPTextConfig(**parts.CLIP | {"hidden_size": width}, projection_dim=width)
    sizes = {"cross_attention_dim": parts.WIDTH + width, "projection_class_embeddings_input_dim": 6 * 4 + width}
    unet = diffusers.UNet2DConditionModel.from_config(pipe.unet.config, **sizes)
    return type(pipe)(**pipe.components | {"unet": unet, "text_encoder_2": CLIPTextModelWithProjection(config)})


def original_weights(pipe):
    weights = _renamed(pipe.unet, "model.diffusion_model.", _UNET) | _renamed(pipe.vae, "first_stage_model.", _VAE)
    if "text_encoder_2" not in pipe.components:
        return weights | _renamed(pipe.text_encoder, "cond_stage_model.transformer.", _CLIP)
    second = _renamed(pipe.text_encoder_2, prefix := "conditioner.embedders.1.model.", _OPEN_CLIP)
    second[f"{prefix}text_projection"] = second.pop(f"{prefix}text_projection.weight").T.contiguous()
    for name in [name for name in second if "q_proj" in name]:
        three = [second.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
        second[name.replace("q_proj.", "in_proj_")] = torch.cat(three)
    return weights | second | _renamed(pipe.text_encoder, "conditioner.embedders.0.transformer.", _CLIP)


def _renamed(model, prefix, renamings):
    weights = {}
    for name, weight in model.state_dict().items():
        for pattern, replacement in renamings.items():
            name = re.sub(pattern, replacement, name, count=1)
        weights[prefix + name] = weight[..., None, None] if "attn_1" in name and weight.ndim == 2 else weight
    return weights
