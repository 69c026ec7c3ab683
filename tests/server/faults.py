"""Given as --plan, which runs it on each rank. Certain prompts then fail there as they would on a card."""

import os

import diffusers
import torch
from diffusers import FluxPipeline

from wrapper.flux.flux1 import PLAN  # noqa: F401

_stock = FluxPipeline.encode_prompt


def _failing(pipe, prompt, *args, **kwargs):
    if prompt in ("too large", f"too large for {os.environ['RANK']}"):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    if prompt == "damaged":
        raise OSError(f"{diffusers.__file__} and {os.path.join(pipe.name_or_path, 'vae')} cannot be read.")
    return _stock(pipe, prompt, *args, **kwargs)


FluxPipeline.encode_prompt = _failing
