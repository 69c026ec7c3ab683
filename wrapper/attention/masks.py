"""Bringing an attention mask into the order in which the ranks' tokens are joined."""

from collections.abc import Callable

from torch import Tensor

from ..distributed.collectives import Group, all_gather
from ..distributed.segments import Segment, Tokens, join
from ..errors import UnsupportedError

_Runs = list[tuple[int, int]]  # of consecutive tokens, each with its start and size


class MaskOrder:
    """Where the ranks' queries and keys lie in the whole model's mask, rank after rank."""

    def __init__(self, queries: Tokens, keys: Tokens, ranks: Group) -> None:
        self.queries, self.keys, self.ranks = queries, keys, ranks
        self.query_runs = _runs(queries, Segment.held_runs, ranks.size)
        self.key_runs = _runs(keys, Segment.owned_runs, ranks.size)
        self.key_lengths = [keys.owned(rank) for rank in range(ranks.size)]

    def join(self, mask: Tensor) -> Tensor:
        """The mask over every rank's queries and keys.

        `mask` is (batch, heads, queries, keys), and may be 1 along the first three. It is either the whole model's
        mask, or this rank's part of a mask over keys alone. No axis is expanded, so a mask over keys stays small.
        """
        return self.order_queries(self.join_keys(mask))

    def order_queries(self, mask: Tensor) -> Tensor:
        return mask if mask.shape[2] == 1 else _take(mask, 2, self.query_runs)

    def join_keys(self, mask: Tensor) -> Tensor:
        queries, keys = mask.shape[2:]
        if keys == self.keys.length and queries in (1, self.queries.length):
            return _take(mask, 3, self.key_runs)
        if keys == self.keys.held(self.ranks.rank) and queries == 1:
            mine = self.keys.keep_owned(mask, 3, self.ranks.rank).movedim(3, 0)
            return all_gather(mine, self.key_lengths, self.ranks).movedim(0, 3)
        raise UnsupportedError(
            f"An attention mask of shape {tuple(mask.shape)} covers neither all {self.queries.length} queries and "
            f"{self.keys.length} keys, nor this rank's keys alone. Pass the whole mask, or one over keys only."
        )


def cut_mask(mask: Tensor | None, heads: slice, queries: slice, keys: slice) -> Tensor | None:
    """The part of a joined mask that one kernel call needs."""
    if mask is None:
        return None
    if mask.shape[1] > 1:
        mask = mask[:, heads]
    if mask.shape[2] > 1:
        mask = mask[:, :, queries]
    return mask[..., keys].contiguous()


def _runs(tokens: Tokens, runs_of: Callable[[Segment, int], _Runs], ranks: int) -> _Runs:
    """Runs that touch are merged, so that the mask of a single segment is not copied at all."""
    runs: _Runs = [(0, 0)]
    for rank in range(ranks):
        offset = 0
        for segment in tokens.segments:
            for start, size in runs_of(segment, rank):
                last_start, last_size = runs[-1]
                if last_start + last_size == offset + start:
                    runs[-1] = (last_start, last_size + size)
                elif size:
                    runs.append((offset + start, size))
            offset += segment.length
    return runs


def _take(mask: Tensor, dim: int, runs: _Runs) -> Tensor:
    return join([mask.narrow(dim, start, size) for start, size in runs], dim)
