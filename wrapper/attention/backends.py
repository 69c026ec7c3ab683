"""Trying diffusers' attention backends on this rank's device."""

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend, dispatch_attention_fn

from ..devices.current import own_device
from ..errors import UsageError

_SHAPE = 1, 128, 2, 128  # (batch, tokens, heads, head_dim), which every kernel takes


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


@torch.no_grad()
def _why_unusable(name: str, dtype: torch.dtype) -> str:
    tokens = torch.ones(_SHAPE, dtype=dtype, device=own_device())
    try:
        with attention_backend(name):
            dispatch_attention_fn(tokens, tokens, tokens)
    except Exception as error:  # Each library has errors of its own.
        return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    return ""
