"""Exact attention over divided tokens, by the schedule that suits it."""

from torch import Tensor

from ..costs import Exchange
from ..distributed.collectives import needs_gradient
from ..distributed.lanes import Lanes
from ..distributed.mesh import Grid
from ..reports import note_exchange, note_fallback
from .in_lanes import attend_in_lanes
from .kernels import is_native
from .overlapped import OverlappedAttention
from .packed import attend_packed
from .schedule import choose_schedule


def parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    backend: str,
    queries: tuple[int, ...],
    keys: tuple[int, ...],
    grid: Grid,
    fp8: str = "",
    lanes: Lanes | None = None,
) -> Tensor:
    """Tensors are (batch, held tokens, heads, head_dim). `queries` and `keys` are their `Tokens.numbers`."""
    batch, _, heads, head_dim = value.shape
    shapes = (queries, keys, heads, batch * head_dim * value.itemsize)
    if lanes is not None:
        schedule = choose_schedule(grid, *shapes, "packed")
        note_exchange("lanes", schedule.keys.length)
        return attend_in_lanes(lanes, schedule, query, key, value, mask, scale, backend)
    schedule = choose_schedule(grid, *shapes, required_exchange(fp8), not is_native(backend))
    if schedule.exchange == "overlapped" and needs_gradient(query, key, value):
        note_fallback("Attention that needs gradients uses the packed exchange, so its transfers are not hidden.")
        schedule = choose_schedule(grid, *shapes, "packed")
    note_exchange(schedule.exchange, schedule.keys.length)
    if schedule.exchange == "packed":
        return attend_packed(schedule, query, key, value, mask, scale, backend)
    return OverlappedAttention(schedule, value, fp8).attend(query, key, mask, scale, backend)


def required_exchange(fp8: str) -> Exchange | None:
    """fp8 is for slow links, and its tensors cannot share a transfer with whole keys."""
    return "overlapped" if fp8 else None
