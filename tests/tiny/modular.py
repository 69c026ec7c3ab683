"""Modular pipelines, made of the tiny classic ones' parts."""

import diffusers
import torch

from harness.tensors import noise
from tests.tiny import CASES, models
from tests.tiny.parts import WIDTH
from tests.tiny.qwen import embeddings

_TEXT = {"prompt": "a cat", "negative_prompt": "dull", "max_sequence_length": 8}
_EMBEDDINGS = {"prompt_embeds": noise(1, 7, WIDTH), "negative_prompt_embeds": noise(1, 5, WIDTH, seed=1)}

# The class of the blocks, the one of them that is taken (or all), and a call's arguments.
PIPELINES = {
    "wan": ("WanBlocks", None, {**_TEXT, "num_frames": 5}),
    "wan-two-experts": ("Wan22Blocks", None, {**_TEXT, "num_frames": 5}),
    "flux": ("FluxAutoBlocks", None, {"prompt": "a cat", "max_sequence_length": 8}),
    "qwen": ("QwenImageAutoBlocks", "denoise", embeddings([7], [5])),
    "zimage": ("ZImageAutoBlocks", None, _TEXT),
    "sdxl": ("StableDiffusionXLAutoBlocks", None, {"prompt": "a cat", "negative_prompt": "dull"}),
    "pan2": ("PAN2Blocks", "denoise", {**_EMBEDDINGS, "num_frames": 5, "height": 160, "width": 96}),
    "flux3": ("Flux3AutoBlocks", "denoise", _EMBEDDINGS),
}
_ALONE = {"pan2": "PAN2Transformer3DModel", "flux3": "Flux3Transformer2DModel"}


def build(name, **replaced):
    blocks_class, part, _ = PIPELINES[name]
    blocks = getattr(diffusers, blocks_class)()
    pipe = (blocks.sub_blocks[part] if part else blocks).init_pipeline()
    if name in _ALONE:
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        components = {"transformer": models.transformer(_ALONE[name]), "scheduler": scheduler}
    else:
        components = CASES[name].build().components
    if "guider" in pipe.components:
        components["guider"] = diffusers.ClassifierFreeGuidance(3.0)
    known = {key: part for key, part in (components | replaced).items() if key in pipe.components and part is not None}
    pipe.update_components(**known)
    return pipe


def arguments(name, **changes):
    size = {"height": 80, "width": 48, "num_inference_steps": 2, "output": "latents"}
    return {**size, "generator": torch.Generator().manual_seed(1), **PIPELINES[name][2], **changes}
