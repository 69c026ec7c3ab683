"""A tiny Stable Diffusion's weights under the names of its original code, as people share them in one file."""

import re

_RESNET = {
    "norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
}  # fmt: skip
# The tiny UNet has one layer in each block on the way down, and two on the way up.
_UNET = {
    r"(?<=resnets\.\d\.)\w+": lambda found: _RESNET[found[0]],
    r"^conv_in": "input_blocks.0.0",
    r"^time_embedding.linear_(\d)": lambda found: f"time_embed.{2 * int(found[1]) - 2}",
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


def original_weights(pipe):
    parts = (
        ("model.diffusion_model.", pipe.unet, _UNET),
        ("first_stage_model.", pipe.vae, _VAE),
        ("cond_stage_model.transformer.", pipe.text_encoder, _CLIP),
    )
    weights = {}
    for prefix, model, renamings in parts:
        for name, weight in model.state_dict().items():
            for pattern, replacement in renamings.items():
                name = re.sub(pattern, replacement, name, count=1)
            weights[prefix + name] = weight[..., None, None] if "attn_1" in name and weight.ndim == 2 else weight
    return weights
