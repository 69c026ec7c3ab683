import functools
import sys

import diffusers
import torch
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from harness.tensors import noise
from tests.tiny import parts
from tests.tiny.parts import HEAD_DIM, WIDTH, Case, half_mask, other_picture, picture


def _text_encoder():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 10000.0}
    text = {**parts.LANGUAGE_MODEL, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    return Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))


def qwen_image(heads=4, controlnet=None, layered=False, **transformer):
    shape = {
        "in_channels": 16,
        "out_channels": 4,
        "num_layers": 2,
        "attention_head_dim": HEAD_DIM,
        "num_attention_heads": heads,
        "joint_attention_dim": WIDTH,
        "axes_dims_rope": (2, 2, 4),
    }
    vae = parts.VIDEO_VAE
    if layered:  # Its pictures have four channels, and would be taken for latents if those had too.
        shape |= {"in_channels": 8, "out_channels": 2}
        transformer |= {"use_additional_t_cond": True, "use_layer3d_rope": True}
        vae = {**vae, "input_channels": 4, "z_dim": 2, "latents_mean": [0.0] * 2, "latents_std": [1.0] * 2}
    return {
        "transformer": diffusers.QwenImageTransformer2DModel(**shape, **transformer),
        "controlnet": None if controlnet is None else diffusers.QwenImageControlNetModel(**shape, **controlnet),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": diffusers.AutoencoderKLQwenImage(**vae),
        "text_encoder": _text_encoder(),
        "tokenizer": parts.tokenizer(),
    }


def several_controls(**settings):
    components = qwen_image(**settings, controlnet={})
    return {**components, "controlnet": diffusers.QwenImageMultiControlNetModel([components["controlnet"]])}


def _shrink_conditions(name):
    """The Edit pipelines scale every picture to a megapixel. Make that 96 x 96 pixels, for stock and wrapped alike."""
    module = sys.modules[getattr(diffusers, name).__module__]
    stock = module.calculate_dimensions
    module.calculate_dimensions = functools.wraps(stock)(lambda area, ratio: stock(min(area, 96 * 96), ratio))
    return name


class QwenImage21FromEmbeddings(getattr(diffusers, "QwenImage21Pipeline", object)):
    """The stock `__call__`, with seeded embeddings in place of the vision-language model, which needs torchvision."""

    def __init__(self, scheduler, vae, transformer, sample_sigmas=None):
        diffusers.DiffusionPipeline.__init__(self)
        self.register_modules(vae=vae, transformer=transformer, scheduler=scheduler)
        self.register_to_config(sample_sigmas=sample_sigmas)
        self.vae_scale_factor, self.latent_channels = 16, 4
        self.image_processor = diffusers.image_processor.VaeImageProcessor(vae_scale_factor=16, vae_latent_channels=4)

    def _get_qwen_prompt_embeds(self, prompt=None, image=None, device=None):
        slots = sum(item.width * item.height // 32**2 for item in image or ())
        lengths = torch.tensor([2 + slots + len(text) for text in prompt])
        positions = torch.arange(int(lengths.max())).expand(len(prompt), -1)
        embeddings = noise(*positions.shape, WIDTH, seed=len(prompt[0])).to(self.transformer.dtype)
        is_image = (positions >= 2) & (positions < 2 + slots)
        return embeddings.to(device), (positions < lengths[:, None]).long().to(device), is_image.to(device)


def qwen_image21(heads=4):
    shape = {"attention_head_dim": HEAD_DIM, "num_attention_heads": heads, "axes_dims_rope": (2, 2, 4)}
    return {
        "transformer": diffusers.QwenImage21Transformer2DModel(
            **shape, in_channels=4, out_channels=4, num_layers=2, context_in_dim=WIDTH
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": diffusers.AutoencoderKLQwenImage21(**parts.VIDEO_VAE | {"dim_mult": [1] * 5}, decoder_base_dim=4),
    }


def embeddings(lengths, negative_lengths):
    """Padded embeddings for a batch of prompts with these token counts."""
    arguments = {"prompt": None, "negative_prompt": None}
    for prefix, counts in (("", lengths), ("negative_", negative_lengths)):
        arguments[f"{prefix}prompt_embeds"] = noise(len(counts), max(counts), WIDTH, seed=len(prefix))
        arguments[f"{prefix}prompt_embeds_mask"] = (torch.arange(max(counts)) < torch.tensor(counts)[:, None]).long()
    return arguments


_IMAGES = {
    **embeddings([7], [5]),
    "image": picture,
    "mask_image": half_mask,
    "control_image": other_picture,
    "control_mask": half_mask,
    "strength": 1.0,
}
_LAYERED = {"prompt": "a cat", "negative_prompt": " ", "image": picture(64, 64).convert("RGBA"), "layers": 2}
_LAYERED["output_type"] = "pt"  # The stock pipeline fails to return latents.
_TWO_CONTROLS = {
    **_IMAGES,
    "control_image": lambda **size: [picture(**size), other_picture(**size)],
    "controlnet_conditioning_scale": [0.7, 0.4],
}
_QWEN21 = {
    "prompt": ["a cat", "ox"],
    "negative_prompt": ["bad", "dim"],
    "true_cfg_scale": 3.0,
    "height": 64,
    "width": 64,
}

CASES = {
    "qwen": Case("QwenImagePipeline", qwen_image, embeddings([7], [5])),
    "qwen-img2img": Case("QwenImageImg2ImgPipeline", qwen_image, _IMAGES),
    "qwen-inpaint": Case("QwenImageInpaintPipeline", qwen_image, _IMAGES),
    "qwen-edit": Case(_shrink_conditions("QwenImageEditPipeline"), qwen_image, _IMAGES),
    "qwen-edit-inpaint": Case(_shrink_conditions("QwenImageEditInpaintPipeline"), qwen_image, _IMAGES),
    "qwen-edit-plus": Case(
        _shrink_conditions("QwenImageEditPlusPipeline"),
        qwen_image,
        {**_IMAGES, "image": [picture(64, 64), other_picture(32, 64)]},
        {"zero_cond_t": True},
    ),
    "qwen-layered": Case(
        _shrink_conditions("QwenImageLayeredPipeline"),
        qwen_image,
        _LAYERED,
        {"layered": True},
    ),
    "qwen-controlnet": Case("QwenImageControlNetPipeline", qwen_image, _IMAGES, {"controlnet": {}}),
    "qwen-controlnet-several": Case("QwenImageControlNetPipeline", several_controls, _TWO_CONTROLS),
    "qwen-controlnet-inpaint": Case(
        "QwenImageControlNetInpaintPipeline",
        qwen_image,
        _IMAGES,
        {"controlnet": {"extra_condition_channels": 4}},
    ),
    "qwen21": Case(QwenImage21FromEmbeddings, qwen_image21, _QWEN21),
    "qwen21-edit": Case(
        QwenImage21FromEmbeddings, qwen_image21, {**_QWEN21, "image": picture(32, 32), "output_resolution": 32}
    ),
}
