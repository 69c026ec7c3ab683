"""Pipelines of the models in `wrapper/models`. Most run from embeddings to latents."""

from functools import partial

import diffusers
import torch
from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

from harness.tensors import noise
from tests.tiny.models import CONFIGS, transformer
from tests.tiny.parts import VIDEO_VAE, WIDTH, Case, image_vae, picture, qwen3_encoder, tokenizer


def _components(name, scheduler="FlowMatchEulerDiscreteScheduler", vae=None, more=dict, **changes):
    return {
        "transformer": transformer(name, **changes),
        "scheduler": getattr(diffusers, scheduler)(),
        "guider": diffusers.ClassifierFreeGuidance(3.0),
        "vae": vae and vae(),
        "text_encoder_select_layers": (0, 1),
        **more(),
    }


class LongCatWithoutEncoder(diffusers.LongCatImagePipeline):
    """The stock pipeline fails when it is given embeddings."""

    def _encode_prompt(self, prompt):
        return noise(1, 7, WIDTH, seed=len(prompt[0]))


def _hunyuan_vae():
    return diffusers.AutoencoderKLHunyuanVideo15(block_out_channels=(32,) * 5, layers_per_block=1)


def _video_vae(**changes):
    return diffusers.AutoencoderKLWan(**VIDEO_VAE | changes)


class _NoGuardrail:
    """Cosmos's pipelines insist on one, from a package with gigabytes of weights."""

    def to(self, *_):
        return self


def _cosmos_parts():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    return {"safety_checker": _NoGuardrail(), "scheduler": scheduler}


def _cosmos1_parts():
    widths = dict.fromkeys(("encoder_block_out_channels", "decode_block_out_channels"), (4,) * 4)
    vae = diffusers.AutoencoderKLCosmos(latent_channels=4, **widths, num_layers=1, latents_mean=None, latents_std=None)
    return {**_cosmos_parts(), "scheduler": diffusers.EDMEulerScheduler(), "vae": vae}


def _cosmos25_parts():
    return {**_cosmos_parts(), "scheduler": diffusers.UniPCMultistepScheduler()}


def _cosmos3_parts():
    return {"text_tokenizer": tokenizer(), "enable_safety_checker": False, "default_use_system_prompt": False}


def _sd3_controlnet(**changes):
    shape = {**CONFIGS["SD3Transformer2DModel"], "num_layers": 2, **changes}
    return {"controlnet": diffusers.SD3ControlNetModel(**shape)}


def ltx2_vae():
    return diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
        block_out_channels=(8, 8, 8, 8),
        decoder_block_out_channels=(16, 32, 64),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
    )


def _ltx2_parts():
    connector = {
        "num_attention_heads": 2,
        "attention_head_dim": WIDTH // 2,
        "num_layers": 1,
        "num_learnable_registers": 1,
    }
    connectors = {f"{kind}_connector_{name}": value for kind in ("video", "audio") for name, value in connector.items()}
    return {
        "connectors": LTX2TextConnectors(caption_channels=WIDTH, text_proj_in_factor=3, **connectors),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(4, latent_channels=2, num_res_blocks=1, mel_bins=8),
        "vocoder": LTX2Vocoder(16, 32, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
        "text_encoder": qwen3_encoder(),
        "tokenizer": tokenizer(),
    }


# Each with the frames of a latent.
H3_VAES = {
    "minimax_h3": ("AutoencoderKLMiniMaxH3", (7,)),
    "minimax_h3_image": ("AutoencoderKLMiniMaxH3Image", ()),
    "p_image_oss": ("AutoencoderKLPImageOSS", (1,)),
    "p_h3_image": ("AutoencoderKLPH3Image", (1,)),
}


def h3_vae(name):
    shape = {"block_out_channels": (4,) * 6, "layers_per_block": 1, "norm_num_groups": 2, "decoder_num_layers": 2}
    heads = {"decoder_num_attention_heads": 2, "decoder_attention_head_dim": 16}
    return getattr(diffusers, H3_VAES[name][0])(latent_channels=4, **shape, **heads)


def text(*shape, suffix="", mask=None):
    """A prompt with 5 of its tokens, and a negative one with 2."""
    arguments = {}
    for seed, (prefix, length) in enumerate((("", 5), ("negative_", 2))):
        arguments[f"{prefix}prompt_embeds{suffix}"] = noise(1, 7, *shape, WIDTH, seed=seed)
        if mask:
            arguments[f"{prefix}prompt_{mask}{suffix}"] = (torch.arange(7) < length)[None]
    return arguments


def _case(pipeline, model, arguments, **settings):
    return Case(pipeline, partial(_components, model, **settings), {"guidance_scale": 3.0, **arguments})


POOLED = {"pooled_prompt_embeds": noise(1, 8), "negative_pooled_prompt_embeds": noise(1, 8, seed=1)}
TWO_TEXTS = text(mask="embeds_mask") | text(suffix="_2", mask="embeds_mask")
_VIDEO = {"num_frames": 9}
_HUNYUAN_VAE = {"latent_channels": 4, "block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
_COSMOS3 = {
    "prompt": "a cat",
    "negative_prompt": "dull",
    "add_resolution_template": False,
    "add_duration_template": False,
}
_LTX2 = {
    "prompt": "a cat", "negative_prompt": "dull", "max_sequence_length": 8, "height": 160, "width": 96,
    "num_frames": 17, "stg_scale": 1.0, "modality_scale": 2.0, "spatio_temporal_guidance_blocks": [1],
}  # fmt: skip


def _ltx2(pipeline, **arguments):
    return _case(pipeline, "LTX2VideoTransformer3DModel", _LTX2 | arguments, vae=ltx2_vae, more=_ltx2_parts)


def _cosmos(pipeline, more=_cosmos_parts, image=picture, **changes):
    arguments = {**text(), **_VIDEO, "image": image}
    return _case(pipeline, "CosmosTransformer3DModel", arguments, vae=_video_vae, more=more, **changes)


def _sd3_control(pipeline, **changes):
    arguments = {**text(), **POOLED, "control_image": picture}
    return _case(pipeline, "SD3Transformer2DModel", arguments, vae=image_vae, more=partial(_sd3_controlnet, **changes))


CASES = {
    "krea2": _case("Krea2Pipeline", "Krea2Transformer2DModel", text(2, mask="embeds_mask")),
    "sd3": _case("StableDiffusion3Pipeline", "SD3Transformer2DModel", text() | POOLED),
    "longcat_image": _case(
        LongCatWithoutEncoder,
        "LongCatImageTransformer2DModel",
        {"prompt": "a cat", "enable_prompt_rewrite": False},
    ),
    "ovis_image": _case("OvisImagePipeline", "OvisImageTransformer2DModel", {**text(), "negative_prompt": None}),
    "bria": _case("BriaPipeline", "BriaTransformer2DModel", text(), vae=image_vae),
    "cogview3plus": _case(
        "CogView3PlusPipeline", "CogView3PlusTransformer2DModel", text(), scheduler="CogVideoXDDIMScheduler"
    ),
    "cogview4": _case("CogView4Pipeline", "CogView4Transformer2DModel", text()),
    "auraflow": _case("AuraFlowPipeline", "AuraFlowTransformer2DModel", text(mask="attention_mask")),
    "pixart": _case(
        "PixArtSigmaPipeline",
        "PixArtTransformer2DModel",
        {**text(mask="attention_mask"), "negative_prompt": None, "use_resolution_binning": False},
        scheduler="DDIMScheduler",
    ),
    "hunyuan_video": _case(
        "HunyuanVideoPipeline",
        "HunyuanVideoTransformer3DModel",
        {**text(mask="attention_mask"), **POOLED, **_VIDEO, "true_cfg_scale": 3.0},
    ),
    "hunyuan_video15": _case(
        "HunyuanVideo15Pipeline", "HunyuanVideo15Transformer3DModel", TWO_TEXTS | _VIDEO, vae=_hunyuan_vae
    ),
    "hunyuanimage": _case(
        "HunyuanImagePipeline", "HunyuanImageTransformer2DModel", {**TWO_TEXTS, "height": 160, "width": 96}
    ),
    "ernie_image": _case(
        "ErnieImagePipeline",
        "ErnieImageTransformer2DModel",
        {"prompt_embeds": [noise(7, WIDTH)], "negative_prompt_embeds": [noise(3, WIDTH, seed=1)], "use_pe": False},
    ),
    "skyreels_v2": _case("SkyReelsV2Pipeline", "SkyReelsV2Transformer3DModel", text() | _VIDEO),
    "ltx2": _ltx2("LTX2Pipeline"),
    "cosmos": _cosmos("Cosmos2TextToImagePipeline"),
    "cosmos3": _case(
        "Cosmos3OmniPipeline",
        "Cosmos3OmniTransformer",
        {**_COSMOS3, **_VIDEO, "height": 112, "width": 80},
        vae=partial(_video_vae, scale_factor_spatial=8),
        more=_cosmos3_parts,
    ),
    "controlnet_sd3": _sd3_control("StableDiffusion3ControlNetPipeline"),
}

# Further pipelines of those models, whose guidance is split too.
VARIANTS = {
    "ltx2-i2v": _ltx2("LTX2ImageToVideoPipeline", image=picture, image_crf=0),
    "cosmos1": _cosmos("CosmosTextToWorldPipeline", _cosmos1_parts),
    "cosmos1-i2v": _cosmos("CosmosVideoToWorldPipeline", _cosmos1_parts, in_channels=5),
    "cosmos2-i2v": _cosmos("Cosmos2VideoToWorldPipeline", in_channels=5),
    "cosmos2.5": _cosmos("Cosmos2_5_PredictBasePipeline", _cosmos25_parts, image=None, in_channels=5),
    "controlnet_sd3-large": _sd3_control(
        "StableDiffusion3ControlNetPipeline", joint_attention_dim=None, use_pos_embed=False, dual_attention_layers=()
    ),
    "sd3-img2img": _case(
        "StableDiffusion3Img2ImgPipeline",
        "SD3Transformer2DModel",
        {**text(), **POOLED, "image": picture, "strength": 1.0},
        vae=image_vae,
    ),
    "hunyuan_video-i2v": _case(
        "HunyuanVideoImageToVideoPipeline",
        "HunyuanVideoTransformer3DModel",
        {**text(mask="attention_mask"), **POOLED, **_VIDEO, "true_cfg_scale": 3.0, "image": picture},
        vae=partial(diffusers.AutoencoderKLHunyuanVideo, **_HUNYUAN_VAE),
        image_condition_type="token_replace",
    ),
}
