"""Keeping diffusers' offloading on this rank's card. Left alone, every rank would use card 0."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from diffusers import DiffusionPipeline

from ..compat import execution_device, offload_again, offload_device
from ..devices.current import own_device
from ..distributed.mesh import Mesh
from ..errors import UsageError
from ..runtime.adapter import stepping_models_of
from ..runtime.hooks import Call

OFFLOAD_METHODS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload")


def on_own_device(enable: Call) -> Call:
    """One of OFFLOAD_METHODS, with this rank's card for its default."""

    @functools.wraps(enable)
    def patched(pipe: DiffusionPipeline, gpu_id: int | None = None, device: torch.device | str | None = None) -> None:
        own = own_device()
        if gpu_id is None and torch.device(device or own.type) == torch.device(own.type):
            device = own
        enable(pipe, gpu_id, device)

    return patched


def move_offloading(pipe: DiffusionPipeline) -> None:
    """Point offloading that was enabled before wrapping at this rank's card, and check that the pipeline is there."""
    own, used = own_device(), execution_device(pipe)
    if used.type != own.type or used.index in (None, own.index) or own.index is None:
        return
    if offload_device(pipe) != used:
        raise UsageError(f"The pipeline runs on {used}, but this rank's card is {own}. Use the World's `device`.")
    offload_again(pipe, own)


def check_device(pipe: DiffusionPipeline, mesh: Mesh) -> None:
    """Before a call spends minutes on the CPU, only to find that it cannot send."""
    weights = [next(model.parameters()) for model in stepping_models_of(pipe)]
    if any(weight.device != own_device() for weight in weights):  # The pipeline's own answer searches all layers.
        used = torch.device(execution_device(pipe))
        mesh.check_device(own_device() if used == torch.device(own_device().type) else used, "The pipeline")


@contextmanager
def freeing_the_card_on_error(pipe: DiffusionPipeline) -> Iterator[None]:
    """A pipeline offloads its last model as its call ends. Left there, it would leave the next call no room."""
    try:
        yield
    except BaseException:
        if isinstance(pipe, DiffusionPipeline):
            with suppress(Exception):  # The card itself may have failed, and the first error says more.
                pipe.maybe_free_model_hooks()
        raise
