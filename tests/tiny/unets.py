"""SDXL and Stable Diffusion."""

import diffusers
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from tests.tiny import parts
from tests.tiny.parts import WIDTH, Case, half_mask, other_picture, picture


def stable_diffusion(xl=False, controlnets=0, in_channels=4, heads=2, union=False):
    clip = CLIPTextConfig(**parts.CLIP, projection_dim=WIDTH)
    shape = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "block_out_channels": (8, 8 * heads, 8 * heads),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": heads,
        "cross_attention_dim": WIDTH * (1 + xl),
        "use_linear_projection": xl,
    }
    if xl:
        shape |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        shape["projection_class_embeddings_input_dim"] = 6 * 4 + WIDTH
    own = {"conditioning_embedding_out_channels": (4,) * 4}
    if union:
        own |= {"num_trans_channel": 8, "num_trans_head": 2, "num_proj_channel": 8}
    kind = diffusers.ControlNetUnionModel if union else diffusers.ControlNetModel
    nets = [kind(**shape, **own) for _ in range(controlnets)]
    up_blocks = ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")
    return {
        "unet": diffusers.UNet2DConditionModel(
            **shape, up_block_types=up_blocks, in_channels=in_channels, sample_size=64
        ),
        "controlnet": nets[0] if controlnets == 1 else nets,
        "scheduler": diffusers.EulerDiscreteScheduler(steps_offset=1),
        "vae": diffusers.AutoencoderKL(**parts.IMAGE_VAE),
        "text_encoder": CLIPTextModel(clip),
        "text_encoder_2": CLIPTextModelWithProjection(clip),
        "tokenizer": parts.tokenizer(),
        "tokenizer_2": parts.tokenizer(),
        "requires_safety_checker": False,
    }


_TEXT = {"prompt": "a cat", "negative_prompt": "dull", "guidance_scale": 4.0}
_IMAGES = {**_TEXT, "image": picture, "mask_image": half_mask, "control_image": other_picture, "strength": 1.0}
_TWO_CONTROLS = {**_TEXT, "image": lambda **size: [picture(**size), other_picture(**size)], "guess_mode": True}

CASES = {}
for _name, _prefix in (("sdxl", "StableDiffusionXL"), ("sd", "StableDiffusion")):
    for _suffix, _kind, _arguments, _settings in (
        ("", "", _TEXT, {}),
        ("-img2img", "Img2Img", _IMAGES, {}),
        ("-inpaint", "Inpaint", _IMAGES, {"in_channels": 9}),
        ("-controlnet", "ControlNet", _IMAGES, {"controlnets": 1}),
        ("-controlnet-several", "ControlNet", _TWO_CONTROLS, {"controlnets": 2}),
        ("-controlnet-img2img", "ControlNetImg2Img", _IMAGES, {"controlnets": 1}),
        ("-controlnet-inpaint", "ControlNetInpaint", _IMAGES, {"controlnets": 1}),
    ):
        _class = f"{_prefix}{_kind}Pipeline"
        CASES[_name + _suffix] = Case(_class, stable_diffusion, _arguments, {"xl": _name == "sdxl", **_settings})


_UNION = {**_IMAGES, "control_image": lambda **size: [picture(**size), other_picture(**size)], "control_mode": [0, 3]}
for _suffix, _kind in (("", ""), ("-img2img", "Img2Img"), ("-inpaint", "Inpaint")):
    _class, _settings = (
        f"StableDiffusionXLControlNetUnion{_kind}Pipeline",
        {"xl": True, "controlnets": 1, "union": True},
    )
    CASES[f"sdxl-union{_suffix}"] = Case(_class, stable_diffusion, _UNION, _settings)
