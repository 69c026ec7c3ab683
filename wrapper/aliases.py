"""Models that are known by name: xDiT's aliases and defaults, and publishers' settings. Nothing here needs torch."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import UsageError
from .hub import EXPERTS


def _defaults(height: int | None, width: int | None, steps: int, guidance: float, **more: Any) -> dict[str, Any]:
    return {"height": height, "width": width, "num_inference_steps": steps, "guidance_scale": guidance, **more}


_KONTEXT = _defaults(1024, 1024, 50, 2.5, max_sequence_length=256)
_KLEIN = _defaults(2048, 2048, 9, 1.0)
_QWEN = _defaults(928, 1664, 50, 0.0)
_QWEN_EDIT = _defaults(None, None, 50, 4.0, negative_prompt=" ")
_WAN_T2V = _defaults(720, 1280, 40, 3.5, num_frames=81, flow_shift=12.0)
_WAN_I2V = _WAN_T2V | {"flow_shift": 5.0}
_WAN_TI2V = _defaults(736, 1280, 50, 5.0, num_frames=121, flow_shift=5.0, fps=24)
_WAN_VACE = _defaults(720, 1280, 30, 5.0, num_frames=81)

# Each alias, with its hub id and its defaults.
MODELS = {
    "FLUX.1-dev": ("black-forest-labs/FLUX.1-dev", _defaults(1024, 1024, 50, 3.5, max_sequence_length=512)),
    "FLUX.1-Kontext-dev": ("black-forest-labs/FLUX.1-Kontext-dev", _KONTEXT),
    "FLUX.2-dev": ("black-forest-labs/FLUX.2-dev", _defaults(1024, 1024, 28, 4.0, max_sequence_length=256)),
    "FLUX.2-klein-9B": ("black-forest-labs/FLUX.2-klein-9B", _KLEIN),
    "FLUX.2-klein-4B": ("black-forest-labs/FLUX.2-klein-4B", _KLEIN),
    "Qwen-Image": ("Qwen/Qwen-Image", _QWEN),
    "Qwen-Image-2512": ("Qwen/Qwen-Image-2512", _QWEN),
    "Qwen-Image-Edit": ("Qwen/Qwen-Image-Edit", _QWEN_EDIT),
    "Qwen-Image-Edit-2509": ("Qwen/Qwen-Image-Edit-2509", _QWEN_EDIT),
    "Qwen-Image-Edit-2511": ("Qwen/Qwen-Image-Edit-2511", _QWEN_EDIT),
    "Wan2.1-T2V": ("Wan-AI/Wan2.1-T2V-14B-Diffusers", _WAN_T2V),
    "Wan2.2-T2V": ("Wan-AI/Wan2.2-T2V-A14B-Diffusers", _WAN_T2V),
    "Wan2.1-I2V": ("Wan-AI/Wan2.1-I2V-14B-720P-Diffusers", _WAN_I2V),
    "Wan2.2-I2V": ("Wan-AI/Wan2.2-I2V-A14B-Diffusers", _WAN_I2V),
    "Wan2.2-TI2V": ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", _WAN_TI2V),
    "Wan2.1-VACE-14B": ("Wan-AI/Wan2.1-VACE-14B-diffusers", _WAN_VACE),
    "Wan2.1-VACE-1.3B": ("Wan-AI/Wan2.1-VACE-1.3B-diffusers", _WAN_VACE),
    "Z-Image": ("Tongyi-MAI/Z-Image", _defaults(1024, 1024, 50, 4.0)),
    "Z-Image-Turbo": ("Tongyi-MAI/Z-Image-Turbo", _defaults(1024, 1024, 9, 0.0)),
}


_QWEN_CARD = {"negative_prompt": " "}  # Without one, these pipelines run unguided.
_KLEIN_CARD = {"num_inference_steps": 4, "guidance_scale": 1.0}

_SCHNELL_CARD = {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256}

# By hub id: the model card's settings, where the pipeline's own defaults would give a poor result.
CARDS: dict[str, dict[str, Any]] = {
    "black-forest-labs/FLUX.1-dev": {"guidance_scale": 3.5},  # Its img2img and inpainting pipelines have 7.
    "black-forest-labs/FLUX.1-Kontext-dev": {"guidance_scale": 2.5},
    "black-forest-labs/FLUX.2-klein-9B": _KLEIN_CARD,
    "black-forest-labs/FLUX.2-klein-4B": _KLEIN_CARD,
    **{f"Qwen/Qwen-Image{kind}": _QWEN_CARD for kind in ("", "-2512", "-Edit", "-Edit-2509", "-Edit-2511")},
    "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": {"height": 720, "width": 1280},
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": {"guidance_scale": 4.0},
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": {"guidance_scale": 3.5},
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": {"height": 704, "width": 1280, "num_frames": 121},
    "Tongyi-MAI/Z-Image-Turbo": {"num_inference_steps": 9, "guidance_scale": 0.0},
}


def _qwen_lightning(file: str, steps: int) -> dict[str, Any]:
    """It was distilled with a shift of 3 at every size, and with no stretch to a last sigma."""
    schedule = {"base_shift": math.log(3), "max_shift": math.log(3), "shift_terminal": None}
    lora = f"hf://lightx2v/Qwen-Image-Lightning/{file}-bf16.safetensors"
    return {"lora": (lora,), "num_inference_steps": steps, "true_cfg_scale": 1.0, "scheduler_config": schedule}


def _wan_lightning(folder: str) -> dict[str, Any]:
    """With the shift, these sigmas are the timesteps 1000, 937.5, 833.3 and 625, at which it was trained."""
    files = (f"hf://lightx2v/Wan2.2-Lightning/{folder}/{noise}_noise_model.safetensors" for noise in ("high", "low"))
    return {
        "lora": tuple(f"{expert}:{file}" for expert, file in zip(EXPERTS, files, strict=True)),
        **{"num_inference_steps": 4, "guidance_scale": 1.0, "scheduler": "FlowMatchEulerDiscreteScheduler"},
        **{"sigmas": (1.0, 0.75, 0.5, 0.25), "flow_shift": 5.0},
    }


# Few-step recipes, each with its hub id and the flags that its publisher gives.
RECIPES = {
    "FLUX.1-schnell": ("black-forest-labs/FLUX.1-schnell", _SCHNELL_CARD),
    "Qwen-Image-Lightning": ("Qwen/Qwen-Image", _qwen_lightning("Qwen-Image-Lightning-4steps-V2.0", 4)),
    "Qwen-Image-Lightning-8steps": ("Qwen/Qwen-Image", _qwen_lightning("Qwen-Image-Lightning-8steps-V2.0", 8)),
    "Qwen-Image-Edit-Lightning": (
        "Qwen/Qwen-Image-Edit-2509",
        _qwen_lightning("Qwen-Image-Edit-2509/Qwen-Image-Edit-2509-Lightning-4steps-V1.0", 4),
    ),
    "Wan2.2-T2V-Lightning": (MODELS["Wan2.2-T2V"][0], _wan_lightning("Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1")),
    "Wan2.2-I2V-Lightning": (MODELS["Wan2.2-I2V"][0], _wan_lightning("Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1")),
}


def recipe_named(name: str) -> str | None:
    return next((recipe for recipe in RECIPES if recipe.lower() == name.lower() and not Path(name).is_dir()), None)


def resolve_model(name: str) -> tuple[str, dict[str, Any]]:
    """The folder or hub id, and its defaults."""
    if Path(name).is_dir():
        return name, {}
    if recipe := recipe_named(name):
        return RECIPES[recipe]
    for alias, (hub_id, defaults) in MODELS.items():
        if name.lower() in (alias.lower(), hub_id.lower()):
            return hub_id, CARDS.get(hub_id, {}) | (defaults if name.lower() == alias.lower() else {})
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        known = ", ".join([*MODELS, *RECIPES])
        raise UsageError(f"The model {name} is not a folder, a hub id such as owner/name, or one of {known}.")
    return name, CARDS.get(name, {})


def with_recipes_loras(
    defaults: Mapping[str, Any], loras: Sequence[str], scales: Sequence[float]
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """The user's LoRAs add to a recipe's. One that the user names too gets the user's scale."""
    own = tuple(lora for lora in defaults.get("lora", ()) if lora not in loras)
    return (*own, *loras), (*(1.0,) * len(own), *scales) if scales else ()


def xdits_defaults(hub_id: str) -> dict[str, Any]:
    return next((defaults for known, defaults in MODELS.values() if known == hub_id), {})
