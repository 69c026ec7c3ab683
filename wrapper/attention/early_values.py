"""Projecting an attention's values before its processor runs, so that they travel while it makes queries and keys."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor

from ..compat import backend_of, function_modes
from ..distributed.layout import Layout
from ..distributed.segments import join
from ..reports import note_exchange, note_fallback
from .kernels import is_native
from .overlapped import OverlappedAttention
from .parallel import required_exchange
from .schedule import choose_schedule


def send_values_early(
    attn: Attention, hidden_states: Tensor, context: Tensor | None, segments: tuple[str, ...], layout: Layout
) -> tuple[Attention, OverlappedAttention | None]:
    """What the processor should take for `attn`, and the attention that has begun, if the schedule is overlapped."""
    tokens, held = layout.shard(segments)
    if tokens.whole or layout.lanes or layout.keeps_stock_order or torch.is_grad_enabled() or function_modes():
        return attn, None
    # The values are not there yet, and are taken to be as large as their input. That decides speed and nothing else.
    vector_bytes = hidden_states.shape[0] * hidden_states.shape[-1] * hidden_states.itemsize // attn.heads
    shapes = (tokens.numbers, tokens.numbers, attn.heads, vector_bytes)
    has_own_backend = not is_native(backend_of(attn.processor))
    schedule = choose_schedule(layout.grid, *shapes, required_exchange(layout.fp8), has_own_backend)
    if schedule.exchange == "packed":
        return attn, None
    if attn.fused_projections:
        note_fallback("With fused projections, values cannot travel while queries and keys are computed.")
        return attn, None

    projected = _WithValues(attn, attn.to_v(hidden_states), None if context is None else attn.add_v_proj(context))
    value = join([part for part in (projected.context_values, projected.values) if part is not None], 1)
    if value.shape[1] != held:
        return projected, None  # The attention call will say what is wrong.
    note_exchange(schedule.exchange, tokens.length)
    attention = OverlappedAttention(schedule, value.unflatten(2, (attn.heads, -1)), layout.fp8)
    attention.send_values()
    return projected, attention


class _WithValues:
    """An attention module whose value projections have already run."""

    def __init__(self, attn: Attention, values: Tensor, context_values: Tensor | None) -> None:
        self.attn, self.values, self.context_values = attn, values, context_values

    def __getattr__(self, name: str) -> Any:
        return getattr(self.attn, name)

    def to_v(self, _: Tensor) -> Tensor:
        return self.values

    def add_v_proj(self, _: Tensor) -> Tensor | None:
        return self.context_values
