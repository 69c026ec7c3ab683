"""Exact attention over divided tokens: Ulysses within each row of the grid, and Ring down its columns.

Ulysses trades tokens for heads, so that a rank has some heads for all the tokens of its row. Ring then passes those
keys and values from row to row. Everything is sent as early as possible and waited for as late as possible.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from wrapper.attention import fp8 as fp8_codec
from wrapper.attention import kernels
from wrapper.attention.heads import Round, plan_rounds
from wrapper.attention.masks import cut_mask, join_mask
from wrapper.distributed.collectives import Group, Transfer, exchange, shift
from wrapper.distributed.groups import Grid
from wrapper.distributed.segments import Tokens, join


class ParallelAttention:
    """One attention call. It starts to send `value` when it is made; call it with the rest to get the output.

    Arguments and the output are (batch, held tokens, heads, head_dim). In between, tensors are
    (tokens, batch, heads, head_dim), so that what arrives from several ranks is joined without a copy.
    """

    def __init__(self, value: Tensor, queries: Tokens, keys: Tokens, grid: Grid, fp8: str = "") -> None:
        self.queries, self.keys, self.grid, self.dtype = queries, keys, grid, value.dtype
        self.fp8 = fp8
        self.query_lengths = [queries.held(rank) for rank in range(grid.ranks.size)]
        self.key_lengths = [keys.owned(rank) for rank in range(grid.ranks.size)]
        batch, _, heads, _ = value.shape
        rows_per_head = batch * queries.length // grid.ring.size
        self.rounds = plan_rounds(heads, grid.ulysses.size, rows_per_head, value.device.type == "cpu")
        self.value = self._outgoing("v", keys.keep_owned(value, 1, grid.ranks.rank))
        self.values: list[Transfer] = []

    def send_values(self) -> None:
        """Start sending all values now, for a caller that still has queries and keys to compute."""
        self.values = [self._spread(self.value, heads, self.grid.ulysses, self.key_lengths) for heads in self.rounds]

    def __call__(self, query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, backend: str) -> Tensor:
        grid, ring = self.grid, self.grid.ring
        # The kernels' log-sum-exp has no gradient, so for training Ring collects all blocks and attends once.
        collects = ring.size == 1 or needs_gradient(query, key, self.value)
        joining_mask = None if mask is None else join_mask(mask, self.queries, self.keys, grid.ranks)
        query, key = self._outgoing("q", query), self._outgoing("k", self.keys.keep_owned(key, 1, grid.ranks.rank))

        queries, blocks = [], []
        for index, heads in enumerate(self.rounds):
            values = (
                self.values[index] if self.values else self._spread(self.value, heads, grid.ulysses, self.key_lengths)
            )
            blocks.append((self._spread(key, heads, grid.ulysses, self.key_lengths), values))
            queries.append(self._spread(query, heads, grid.ulysses.neighbours(heads.team), self.query_lengths))
        mask = None if joining_mask is None else joining_mask()

        sums = [_Collector(scale, backend) if collects else _Merger(scale) for _ in self.rounds]
        outputs = []
        for step in range(ring.size):
            key_span, next_span = self._row_span(ring.rank - step), self._row_span(ring.rank - step - 1)
            for index, heads in enumerate(self.rounds):
                team = grid.ulysses.neighbours(heads.team)
                key, value = blocks[index][0].wait(), blocks[index][1].wait()
                if step + 1 < ring.size:
                    arriving = next_span.stop - next_span.start
                    blocks[index] = (shift(key, arriving, ring), shift(value, arriving, ring))
                if step == 0:
                    sums[index].query = self._incoming("q", queries[index].wait())
                query_span = _span(self.query_lengths, grid.ranks.rank - team.rank, team.size)
                block_mask = cut_mask(mask, heads.block(grid.ulysses.rank), query_span, key_span)
                sums[index].add(self._incoming("k", key), self._incoming("v", value), block_mask)
                if step + 1 == ring.size:
                    outputs.append(self._return(sums[index].result().to(self.dtype), team))

        held = self.query_lengths[grid.ranks.rank]
        return join([self._incoming("o", part) for output in outputs for part in output.wait().split(held)], 2)

    def _spread(self, tensor: Tensor, heads: Round, group: Group, lengths: Sequence[int]) -> Transfer:
        """(own tokens, batch, all heads, dim) to (the group's tokens, batch, this rank's block of heads, dim)."""
        blocks = torch.unflatten(tensor[:, :, heads.heads], 2, (heads.team, heads.block_size)).movedim(2, 0)
        for_each_rank = blocks.expand(group.size // heads.team, *blocks.shape).flatten(0, 2)
        return exchange(for_each_rank, [len(tensor)] * group.size, self._of(group, lengths), group)

    def _return(self, output: Tensor, team: Group) -> Transfer:
        """Send each rank of the team the output for its queries: (team x own tokens, batch, block, dim) arrives."""
        lengths = self._of(team, self.query_lengths)
        return exchange(self._outgoing("o", output), lengths, [lengths[team.rank]] * team.size, team)

    def _of(self, group: Group, lengths: Sequence[int]) -> Sequence[int]:
        """The lengths of a group of consecutive ranks."""
        first = self.grid.ranks.rank - group.rank
        return lengths[first : first + group.size]

    def _row_span(self, row: int) -> slice:
        width = self.grid.ulysses.size
        return _span(self.key_lengths, row % self.grid.ring.size * width, width)

    def _is_fp8(self, kind: str) -> bool:
        return kind in self.fp8 and (kind in "kv" or self.grid.ulysses.size > 1)

    def _outgoing(self, kind: str, tensor: Tensor) -> Tensor:
        tensor = tensor.transpose(0, 1)
        return fp8_codec.encode(tensor) if self._is_fp8(kind) else tensor

    def _incoming(self, kind: str, tensor: Tensor) -> Tensor:
        return (fp8_codec.decode(tensor, self.dtype) if self._is_fp8(kind) else tensor).transpose(0, 1)


class _Merger:
    """Attends to each block of keys as it arrives, and keeps only the running result."""

    query: Tensor

    def __init__(self, scale: float | None) -> None:
        self.scale = scale
        self.parts: list[tuple[Tensor, Tensor]] = []

    def add(self, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
        part = kernels.attend_partly(self.query, key, value, mask, self.scale)
        self.parts = [kernels.merge(self.parts[0], part) if self.parts else part]

    def result(self) -> Tensor:
        return self.parts[0][0]


class _Collector:
    """Keeps the blocks of keys, and attends to all of them at once with the user's backend."""

    query: Tensor

    def __init__(self, scale: float | None, backend: str) -> None:
        self.scale, self.backend = scale, backend
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []
        self.masks: list[Tensor] = []

    def add(self, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
        self.keys.append(key)
        self.values.append(value)
        if mask is not None:
            self.masks.append(mask)

    def result(self) -> Tensor:
        mask = join(self.masks, 3) if self.masks else None
        return kernels.attend(self.query, join(self.keys, 1), join(self.values, 1), mask, self.scale, self.backend)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _span(lengths: Sequence[int], first: int, count: int) -> slice:
    return slice(sum(lengths[:first]), sum(lengths[: first + count]))
