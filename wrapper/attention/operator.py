"""Parallel attention as one opaque operator for torch.compile.

The compiler then neither unrolls the exchanges nor reorders them: transfers overlap with kernels exactly as they do
in eager mode, and the graph does not grow with the number of ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wrapper.attention.parallel import ParallelAttention
from wrapper.distributed.groups import current_replica
from wrapper.distributed.segments import Segment, Tokens


@torch.library.custom_op("dit_wrapper::attention", mutates_args=())
def compiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    backend: str,
    queries: Sequence[int],
    keys: Sequence[int],
    spans_cfg: bool,
    fp8: str,
) -> Tensor:
    grid = current_replica().grid(spans_cfg)
    attention = ParallelAttention(value, _unpack(queries, grid.ranks.size), _unpack(keys, grid.ranks.size), grid, fp8)
    return attention(query, key, mask, scale, backend).contiguous()


@compiled_attention.register_fake
def _output_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(*query.shape[:3], value.shape[3])


def pack(tokens: Tokens) -> list[int]:
    """Segments as the plain integers that an operator can take."""
    return [number for segment in tokens.segments for number in (segment.length, segment.rows, int(segment.whole))]


def _unpack(numbers: Sequence[int], ranks: int) -> Tokens:
    triples = zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True)
    return Tokens([Segment(length, ranks, rows, bool(whole)) for length, rows, whole in triples])
