"""diffusers' attention backends: which work on this rank's device, and which are approximations."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend, dispatch_attention_fn
from torch import nn

from ..compat import backend_of, is_attention_processor, set_backend
from ..devices.current import own_device
from ..errors import UsageError

_SHAPE = 1, 128, 2, 128  # (batch, tokens, heads, head_dim), which every kernel takes
_APPROXIMATE = ("sage", "comfy_kitchen")  # in their names. They round to 8 bits or fewer, or skip keys.


def check_backend(name: str, dtype: torch.dtype) -> None:
    if cause := _why_unusable(name, dtype):
        raise UsageError(
            f"--attention_backend {name} does not work here ({cause}). Install its package, or take one that "
            "`dit-wrapper doctor` lists.",
            setting="attention_backend",
        )


def usable_backends(dtype: torch.dtype) -> list[str]:
    """But for those that would download their kernels."""
    names = (backend.value for backend in AttentionBackendName if not backend.value.endswith("_hub"))
    return [name for name in names if not _why_unusable(name, dtype)]


def is_approximate(name: str | None) -> bool:
    return any(part in (name or "") for part in _APPROXIMATE)


def processors_in(models: Iterable[nn.Module]) -> Iterator[object]:
    """Those that take a backend."""
    found = {getattr(module, "processor", None) for model in models for module in model.modules()}
    return filter(is_attention_processor, found)


@contextmanager
def exact_at_first(models: Iterable[nn.Module], steps: int) -> Iterator[Callable[[int], None]]:
    """The models use torch's own attention, until the function that it gives hears that so many steps are done."""
    chosen = {processor: backend_of(processor) for processor in processors_in(models)} if steps else {}

    def count_step(done: int) -> None:
        while chosen and done >= steps:
            set_backend(*chosen.popitem())

    for processor in chosen:
        set_backend(processor, "native")
    try:
        yield count_step
    finally:
        count_step(steps)


@torch.no_grad()
def _why_unusable(name: str, dtype: torch.dtype) -> str:
    tokens = torch.ones(_SHAPE, dtype=dtype, device=own_device())
    try:
        with attention_backend(name):
            dispatch_attention_fn(tokens, tokens, tokens)
    except Exception as error:  # Each library has errors of its own.
        return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    return ""
