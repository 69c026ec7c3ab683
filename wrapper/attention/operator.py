"""Parallel attention as one opaque operator for torch.compile.

The compiler then neither unrolls the exchanges nor reorders them: transfers overlap with kernels exactly as they do
in eager mode, and the graph does not grow with the number of ranks.
"""

import torch
from torch import Tensor

from .parallel import parallel_attention
from .present import present

# Not `custom_op`, whose Python layers for autograd and aliasing would run in every block.
_library = torch.library.Library("dit_wrapper", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, str backend, "
    "SymInt[] queries, SymInt[] keys) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    backend: str,
    queries: list[int],
    keys: list[int],
) -> Tensor:
    layout = present.layout
    assert layout is not None
    settings = tuple(queries), tuple(keys), layout.grid, layout.fp8, layout.lanes
    output = parallel_attention(query, key, value, mask, scale, backend, *settings)
    return output.contiguous()


def _output_like(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    heads = query.shape[2] * query.shape[3] // key.shape[3]  # A group of queries comes as one wide head.
    return value.new_empty(*query.shape[:2], heads, value.shape[3])


_library.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("dit_wrapper::attention", _output_like, lib=_library)

compiled_attention = torch.ops.dit_wrapper.attention.default
