"""Attention on one device. Tensors are (batch, tokens, heads, head_dim); masks are (batch, heads, queries, keys)."""

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from ..compat import active_attention_backend
from ..devices.current import platform_of
from ..reports import note_fallback

# Attention over some of the keys: the output, and the log-sum-exp (batch, queries, heads, 1) that `merge` needs.
PartialAttention = tuple[Tensor, Tensor]

# The others refuse a mask, ignore it, or take it to mean that only the last keys are padding, which is not so
# once the ranks' shards are joined.
_BACKENDS_FOR_ANY_MASK = ("native", "_native_cudnn", "_native_efficient", "_native_math")


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, backend: str) -> Tensor:
    """Attention with one of diffusers' backends. An empty `backend` means the one that is active."""
    if query.shape[3] != key.shape[3]:
        query, key, value = ungrouped(query, key, value)
    if mask is not None and resolve(backend) not in _BACKENDS_FOR_ANY_MASK:
        if not torch.compiler.is_dynamo_compiling():
            note_fallback(f"The {resolve(backend)} backend cannot take a mask. Masked attention uses `native`.")
        backend = "native"
    return dispatch_attention_fn(query, key, value, attn_mask=mask, scale=scale, backend=backend or None)


def ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries (batch, tokens, key heads, group x head_dim) as single heads, each with a copy of its key and value."""
    group = query.shape[3] // key.shape[3]
    query = query.reshape(*query.shape[:2], -1, key.shape[3])
    return query, key.repeat_interleave(group, 2), value.repeat_interleave(group, 2)


def resolve(backend: str) -> str:
    return backend or active_attention_backend()


def is_native(backend: str) -> bool:
    return resolve(backend) == "native"


def note_if_unused(backend: str) -> None:
    """For overlapped Ring, whose `attend_partly` always runs torch's own kernels."""
    if not is_native(backend) and not torch.compiler.is_dynamo_compiling():
        note_fallback(f"Overlapped Ring needs the log-sum-exp, so it uses torch's kernels and not {resolve(backend)}.")


def attend_partly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> PartialAttention:
    if query.shape[3] != key.shape[3]:
        query, key, value = ungrouped(query, key, value)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    bias = None if mask is None else _as_bias(mask, query.dtype)
    output, log_sum = platform_of(query.device).attend_with_log_sum(query, key, value, bias, scale)
    log_sum = log_sum.unsqueeze(-1)
    if bias is not None:
        # Kernels disagree on what a query with no visible key gives. Make it weigh nothing, and keep it finite.
        blind = bias.amax(-1, keepdim=True).isneginf()
        output, log_sum = output.masked_fill(blind, 0), log_sum.masked_fill(blind, torch.finfo(log_sum.dtype).min)
    return output.transpose(1, 2), log_sum.transpose(1, 2)


def merge(first: PartialAttention, second: PartialAttention) -> PartialAttention:
    """Attention over the keys of two partial results, in the log-sum-exp's precision (at least fp32)."""
    (output, log_sum), (other_output, other_log_sum) = first, second
    other_weight = torch.sigmoid(other_log_sum - log_sum)
    merged = torch.lerp(output.to(log_sum.dtype), other_output.to(log_sum.dtype), other_weight)
    return merged, torch.logaddexp(log_sum, other_log_sum)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    # The GPU kernel needs each row of the bias to start at a multiple of 16 elements.
    keys = bias.shape[-1]
    return torch.nn.functional.pad(bias.to(dtype), (0, -keys % 16)).contiguous()[..., :keys]
