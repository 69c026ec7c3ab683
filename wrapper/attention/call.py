"""One call of an attention function by a processor, and the two ways to answer it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wrapper.attention import kernels
from wrapper.attention.operator import compiled_attention, pack
from wrapper.attention.parallel import ParallelAttention, needs_gradient
from wrapper.distributed.layout import Layout


@dataclass
class AttentionCall:
    """What a plan's attention rule receives. It may change the tensors before it answers."""

    query: Tensor  # (batch, this rank's tokens, heads, head_dim), like key and value
    key: Tensor
    value: Tensor
    mask: Tensor | None  # (batch, heads, queries, keys); may be 1 along the first three
    index: int  # how many calls the processor has made before this one
    processor: Any
    has_context: bool  # whether the processor was given `encoder_hidden_states`
    layout: Layout
    scale: float | None
    backend: str
    locally: Callable[[], Tensor]  # makes the call as the processor wrote it: right when its keys are not divided
    unsupported: str = ""  # an option of the call that only `locally` can honour
    started: ParallelAttention | None = None  # set when the values are already on their way

    def across(self, *keys: str, queries: tuple[str, ...] = ()) -> Tensor:
        """Attend to all ranks' parts of the segments `keys`, from this rank's of `queries` (by default the same)."""
        layout, name = self.layout, type(self.processor).__name__
        queries = queries or keys
        for kind, tensor, segments in (("keys", self.key, keys), ("queries", self.query, queries)):
            if tensor.shape[1] != layout.held(*segments):
                raise layout.mismatch(
                    f"At the plan's {layout.entry}, {name} attends with {tensor.shape[1]} {kind} on this rank", segments
                )
        if self.unsupported:
            raise ValueError(f"{name} asks for {self.unsupported}, which cannot be divided. Use the stock processor.")
        query_tokens, key_tokens = layout.tokens(queries), layout.tokens(keys)
        query, key, value = (as_autocast_would(tensor) for tensor in (self.query, self.key, self.value))
        if key_tokens.whole:  # Every rank has every key, so there is nothing to send.
            mask = self.mask
            if mask is not None and mask.shape[2] == query_tokens.length:
                mask = query_tokens.take_held(mask, 2, layout.grid.ranks.rank)
            return kernels.attend(query, key, value, mask, self.scale, self.backend)
        if torch.compiler.is_compiling() and not needs_gradient(query, key, value):
            division = (pack(query_tokens), pack(key_tokens), layout.grid.spans_cfg)
            return compiled_attention(query, key, value, self.mask, self.scale, self.backend, *division, layout.fp8)
        attention = self.started or ParallelAttention(value, query_tokens, key_tokens, layout.grid, layout.fp8)
        return attention(query, key, self.mask, self.scale, self.backend)


def as_autocast_would(tensor: Tensor) -> Tensor:
    """Under autocast, norms return fp32 and torch's attention casts it down. Do so before it is sent."""
    device = tensor.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if is_on else tensor
