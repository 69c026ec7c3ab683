"""Modular pipelines, made of the tiny classic ones' parts."""

from functools import partial

import diffusers
import torch

from harness.tensors import noise
from tests.tiny import CASES, models, more
from tests.tiny.parts import WIDTH
from tests.tiny.qwen import embeddings

_TEXT = {"prompt": "a cat", "negative_prompt": "dull", "max_sequence_length": 8}
_EMBEDDINGS = {"prompt_embeds": noise(1, 7, WIDTH), "negative_prompt_embeds": noise(1, 5, WIDTH, seed=1)}

_LARGER = {"height": 160, "width": 96}
_H3 = {
    "prompt_embeds": noise(1, 7, WIDTH), "text_token_tags": torch.ones(7, dtype=torch.long), "num_frames": 124,
    "height": 64, "width": 32, "num_inference_steps": 3,
}  # fmt: skip
_ANIMA = {
    f"{prefix}{name}": value
    for seed, prefix in enumerate(("", "negative_"))
    for name, value in {
        "qwen_prompt_embeds": noise(1, 7, WIDTH, seed=seed),
        "qwen_attention_mask": torch.ones(1, 7),
        "t5_input_ids": seed + torch.arange(7)[None],
        "t5_attention_mask": torch.ones(1, 7),
    }.items()
}
_QWEN_EDIT = {"image_latents": noise(1, 4, 1, 4, 6)}
_QWEN21 = {
    "image_pad_mask": torch.zeros(1, 7, dtype=torch.bool),
    "negative_image_pad_mask": torch.zeros(1, 5, dtype=torch.bool),
    "height": 96,
    "width": 64,
    "num_inference_steps": 3,
}
_HUNYUAN = {**more.TWO_TEXTS, "batch_size": 1, "num_frames": 9}
_HUNYUAN_I2V = {**_HUNYUAN, "image_latents": noise(1, 32, 1, 5, 3)}
_LTX = {**more.text(mask="attention_mask"), **_LARGER, "num_frames": 9}
_LTX_I2V = {**_LTX, "image_latents": noise(1, 4, 1, 5, 3)}

# The class of the blocks, the one of them that is taken (or all), and a call's arguments.
PIPELINES = {
    "wan": ("WanBlocks", None, {**_TEXT, "num_frames": 5}),
    "wan-two-experts": ("Wan22Blocks", None, {**_TEXT, "num_frames": 5}),
    "flux": ("FluxAutoBlocks", None, {"prompt": "a cat", "max_sequence_length": 8}),
    "qwen": ("QwenImageAutoBlocks", "denoise", embeddings([7], [5])),
    "qwen-edit": ("QwenImageEditAutoBlocks", "denoise", embeddings([7], [5]) | _QWEN_EDIT),
    "qwen21": ("QwenImage21AutoBlocks", "denoise", embeddings([7], [5]) | _QWEN21),
    "zimage": ("ZImageAutoBlocks", None, _TEXT),
    "sdxl": ("StableDiffusionXLAutoBlocks", None, {"prompt": "a cat", "negative_prompt": "dull", "height": 128}),
    "pan2": ("PAN2Blocks", "denoise", {**_EMBEDDINGS, "num_frames": 5, "height": 160, "width": 96}),
    "flux3": ("Flux3AutoBlocks", "denoise", _EMBEDDINGS),
    "flux2-klein": ("Flux2KleinBaseAutoBlocks", "denoise", _EMBEDDINGS),
    "krea2": ("Krea2AutoBlocks", "denoise", more.text(2, mask="embeds_mask")),
    "sd3": ("StableDiffusion3AutoBlocks", "denoise", more.text() | more.POOLED),
    "ernie_image": ("ErnieImageAutoBlocks", "denoise", {name: list(value) for name, value in _EMBEDDINGS.items()}),
    "hunyuan_video15": ("HunyuanVideo15AutoBlocks", "denoise", _HUNYUAN),
    "hunyuan_video15-i2v": ("HunyuanVideo15AutoBlocks", "denoise", _HUNYUAN_I2V),
    "ltx-i2v": ("LTXAutoBlocks", "denoise", _LTX_I2V),
    "ltx": ("LTXAutoBlocks", "denoise", _LTX),
    "ltx2": ("LTX2AutoBlocks", None, {**_TEXT, **_LARGER, "num_frames": 17, "output": ["latents", "audio_latents"]}),
    "minimax_h3": ("MiniMaxH3Blocks", "denoise", _H3),
    "cosmos": ("AnimaAutoBlocks", "denoise", _ANIMA),
}


def _alone(model, scheduler="FlowMatchEulerDiscreteScheduler", **changes):
    schedulers = {name: getattr(diffusers, scheduler)() for name in ("scheduler", "audio_scheduler")}
    return {"transformer": models.transformer(model, **changes), **schedulers}


def _anima():
    widths = dict.fromkeys(("source_dim", "target_dim", "model_dim"), WIDTH)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        conditioner = diffusers.AnimaTextConditioner(
            **widths, num_layers=1, num_attention_heads=2, target_vocab_size=8, min_sequence_length=8
        )
    return {**_alone("CosmosTransformer3DModel"), "text_conditioner": conditioner.eval()}


def _ltx2():
    """The two guiders have four branches between them, and the audio's first two come late."""
    video = diffusers.LTX2Guidance(3.0, stg_scale=1.0, spatio_temporal_guidance_blocks=[1])
    audio = diffusers.LTX2Guidance(2.0, modality_scale=2.0, start=0.5)
    return {**CASES["ltx2"].build().components, "guider": video, "audio_guider": audio}


_COMPONENTS = {
    "pan2": partial(_alone, "PAN2Transformer3DModel"),
    "flux3": partial(_alone, "Flux3Transformer2DModel"),
    "minimax_h3": partial(
        _alone, "MiniMaxH3Transformer3DModel", "MiniMaxH3Scheduler", in_channels=24, audio_in_channels=32
    ),
    "cosmos": _anima,
    "ltx2": _ltx2,
}


def build(name, **replaced):
    blocks_class, part, _ = PIPELINES[name]
    blocks = getattr(diffusers, blocks_class)()
    pipe = (blocks.sub_blocks[part] if part else blocks).init_pipeline()
    components = _COMPONENTS[name]() if name in _COMPONENTS else CASES[name.removesuffix("-i2v")].build().components
    components = {"guider": diffusers.ClassifierFreeGuidance(3.0), **components}
    known = {key: part for key, part in (components | replaced).items() if key in pipe.components and part is not None}
    pipe.update_components(**known)
    return pipe


def arguments(name, **changes):
    size = {"height": 80, "width": 48, "num_inference_steps": 2, "output": "latents"}
    return {**size, "generator": torch.Generator().manual_seed(1), **PIPELINES[name][2], **changes}
