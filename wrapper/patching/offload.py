"""Keeping diffusers' offloading on this rank's card. Left alone, every rank would use card 0."""

import functools
from typing import Any

import torch

from wrapper.distributed import groups
from wrapper.patching.patches import Call

OFFLOAD_METHODS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload")


def on_own_device(enable: Call) -> Call:
    """One of OFFLOAD_METHODS, with this rank's card for its default."""

    @functools.wraps(enable)
    def patched(pipe: Any, gpu_id: int | None = None, device: torch.device | str | None = None) -> None:
        own = groups.own_device()
        if gpu_id is None and torch.device(device or own.type) == torch.device(own.type):
            device = own
        enable(pipe, gpu_id, device)

    return patched


def move_offloading(pipe: Any) -> None:
    """Point offloading that was enabled before wrapping at this rank's card, and check that the pipeline is there."""
    own, used = groups.own_device(), pipe._execution_device
    if used.type != own.type or used.index in (None, own.index) or own.index is None:
        return
    if getattr(pipe, "_offload_device", None) != used:
        raise ValueError(f"The pipeline runs on {used}, but this rank's card is {own}. Use the World's `device`.")
    pipe._offload_gpu_id = own.index
    getattr(pipe, OFFLOAD_METHODS[0 if getattr(pipe, "_all_hooks", None) else 1])(device=own)
