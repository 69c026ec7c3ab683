import diffusers
from transformers import CLIPTextConfig, CLIPTextModel

from harness.tensors import noise
from tests.tiny import parts
from tests.tiny.parts import HEAD_DIM, WIDTH, Case, half_mask, other_picture, picture


def _shape(heads, **changes):
    return {
        "in_channels": 16,
        "num_layers": 2,
        "num_single_layers": 2,
        "attention_head_dim": HEAD_DIM,
        "num_attention_heads": heads,
        "joint_attention_dim": WIDTH,
        "axes_dims_rope": (2, 2, 4),
        **changes,
    }


def flux1(heads=4, in_channels=16, controlnets=0, **controlnet):
    nets = [
        diffusers.FluxControlNetModel(**_shape(heads, pooled_projection_dim=WIDTH, **controlnet))
        for _ in range(controlnets)
    ]
    shape = _shape(heads, in_channels=in_channels, out_channels=16, pooled_projection_dim=WIDTH, guidance_embeds=True)
    return {
        "transformer": diffusers.FluxTransformer2DModel(**shape),
        "controlnet": nets[0] if controlnets == 1 else diffusers.FluxMultiControlNetModel(nets),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": parts.image_vae(),
        "text_encoder": CLIPTextModel(CLIPTextConfig(**parts.CLIP)),
        "text_encoder_2": parts.t5_encoder(),
        "tokenizer": parts.tokenizer(),
        "tokenizer_2": parts.tokenizer(),
    }


def chroma(heads=4):
    shape = _shape(heads, approximator_num_channels=8, approximator_hidden_dim=32, approximator_layers=1)
    transformer = diffusers.ChromaTransformer2DModel(**shape)
    transformer.register_to_config(guidance_embeds=False)  # The inpainting pipeline reads it.
    return {
        "transformer": transformer,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": parts.image_vae(),
        "text_encoder": parts.t5_encoder(),
        "tokenizer": parts.tokenizer(),
    }


def flux2(heads=4, guidance_embeds=False):
    shape = _shape(heads, axes_dims_rope=(2, 2, 2, 2), timestep_guidance_channels=16, guidance_embeds=guidance_embeds)
    return {
        "transformer": diffusers.Flux2Transformer2DModel(**shape),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": diffusers.AutoencoderKLFlux2(**parts.IMAGE_VAE),
    }


_TEXT = {"prompt": "a cat", "negative_prompt": "dull", "true_cfg_scale": 3.0, "max_sequence_length": 7}
_IMAGES = {**_TEXT, "image": picture, "mask_image": half_mask, "control_image": other_picture, "strength": 1.0}
_KONTEXT = {**_IMAGES, "max_area": lambda height, width: height * width, "_auto_resize": False}
_TWO_CONTROLS = {
    **_TEXT,
    "control_image": lambda height, width: [picture(height, width), other_picture(height, width)],
    "control_mode": [0, 2],
    "controlnet_conditioning_scale": [0.7, 0.4],
}
_CHROMA = {**_IMAGES, "prompt": "cat", "max_sequence_length": 16}
_FLUX2 = {
    "prompt_embeds": noise(1, 7, WIDTH),
    "negative_prompt_embeds": noise(1, 5, WIDTH, seed=1),
    "image": [picture(80, 80)],
}
_FLUX2_INPAINT = {
    **_FLUX2,
    "image": picture,
    "image_reference": picture(80, 80),
    "mask_image": half_mask,
    "strength": 1.0,
}

CASES = {
    "flux": Case("FluxPipeline", flux1, _TEXT),
    "flux-img2img": Case("FluxImg2ImgPipeline", flux1, _IMAGES),
    "flux-inpaint": Case("FluxInpaintPipeline", flux1, _IMAGES),
    "flux-fill": Case("FluxFillPipeline", flux1, _IMAGES, {"in_channels": 16 + 16 + 256}),
    "flux-control": Case("FluxControlPipeline", flux1, _IMAGES, {"in_channels": 32}),
    "flux-control-img2img": Case("FluxControlImg2ImgPipeline", flux1, _IMAGES, {"in_channels": 32}),
    "flux-control-inpaint": Case("FluxControlInpaintPipeline", flux1, _IMAGES, {"in_channels": 32}),
    "flux-kontext": Case("FluxKontextPipeline", flux1, _KONTEXT),
    "flux-kontext-inpaint": Case("FluxKontextInpaintPipeline", flux1, {**_KONTEXT, "image_reference": picture(32, 48)}),
    "flux-controlnet": Case("FluxControlNetPipeline", flux1, _IMAGES, {"controlnets": 1}),
    "flux-controlnet-hint": Case(
        "FluxControlNetPipeline",
        flux1,
        _IMAGES,
        {"controlnets": 1, "conditioning_embedding_channels": 4, "patch_size": 2},
    ),
    "flux-controlnet-union": Case(
        "FluxControlNetPipeline", flux1, {**_IMAGES, "control_mode": 1}, {"controlnets": 1, "num_mode": 3}
    ),
    "flux-controlnet-several": Case("FluxControlNetPipeline", flux1, _TWO_CONTROLS, {"controlnets": 2, "num_mode": 3}),
    "flux-controlnet-img2img": Case("FluxControlNetImg2ImgPipeline", flux1, _IMAGES, {"controlnets": 1}),
    "flux-controlnet-inpaint": Case("FluxControlNetInpaintPipeline", flux1, _IMAGES, {"controlnets": 1}),
    "chroma": Case("ChromaPipeline", chroma, _CHROMA),
    "chroma-img2img": Case("ChromaImg2ImgPipeline", chroma, _CHROMA),
    "chroma-inpaint": Case("ChromaInpaintPipeline", chroma, _CHROMA),
    "flux2": Case("Flux2Pipeline", flux2, _FLUX2, {"guidance_embeds": True}),
    "flux2-klein": Case("Flux2KleinPipeline", flux2, _FLUX2),
    "flux2-klein-inpaint": Case("Flux2KleinInpaintPipeline", flux2, _FLUX2_INPAINT),
    "flux2-klein-kv": Case("Flux2KleinKVPipeline", flux2, _FLUX2),
}
