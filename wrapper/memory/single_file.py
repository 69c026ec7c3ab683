"""Checkpoints that are shared as one file, with the names of their original code. diffusers converts them."""

from typing import Any

import torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from ..errors import CheckpointError


def guess_config(file: str) -> str:
    """The hub id of the model that it was trained from."""
    try:
        return fetch_diffusers_config(load_file(file))["pretrained_model_name_or_path"]
    except SafetensorError as error:
        raise CheckpointError(f"{file} cannot be read: {error}. Download it again.") from None


def whole_pipelines_parts(pipeline_class: Any, file: str, dtype: torch.dtype, **options: Any) -> dict[str, Any]:
    """Its models and its scheduler. `options` are those of `from_single_file`."""
    pipe = pipeline_class.from_single_file(file, torch_dtype=dtype, **options)
    with safe_open(file, "pt") as opened:
        names = set(opened.keys())
    # Trainers mark these with a weight of that name, and diffusers would give noise without a word.
    marks: dict[str, dict[str, Any]] = {
        "v_pred": {"prediction_type": "v_prediction"},
        "ztsnr": {"rescale_betas_zero_snr": True},
    }
    changes = {key: value for name in names & marks.keys() for key, value in marks[name].items()}
    parts = {name: part for name, part in pipe.components.items() if isinstance(part, nn.Module)}
    return parts | {
        "scheduler": pipe.scheduler.from_config({**pipe.scheduler.config, "_use_default_values": []}, **changes)
    }
