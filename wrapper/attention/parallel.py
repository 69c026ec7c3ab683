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
        self.next_values: list[Transfer] = []  # from the row before this one

    def send_values(self) -> None:
        """Start sending all values now, for a caller that still has queries and keys to compute."""
        self.values = [self._spread(self.value, heads) for heads in self.rounds]
        if self.grid.ulysses.size == 1:  # The row's values are all here, so they can start around the ring.
            self.next_values = [self._pass_on(values.wait(), step=0) for values in self.values]

    def __call__(self, query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, backend: str) -> Tensor:
        grid, ring = self.grid, self.grid.ring
        # The kernels' log-sum-exp has no gradient, so for training Ring collects all blocks and attends once.
        collects = ring.size == 1 or needs_gradient(query, key, self.value)
        new_total = (lambda: _Collector(scale, backend)) if collects else (lambda: _Merger(scale))
        joining_mask = None if mask is None else join_mask(mask, self.queries, self.keys, grid.ranks)
        query, key = self._outgoing("q", query), self._outgoing("k", self.keys.keep_owned(key, 1, grid.ranks.rank))

        blocks, work = [], []
        for index, heads in enumerate(self.rounds):
            values = self.values[index] if self.values else self._spread(self.value, heads)
            blocks.append((self._spread(key, heads), values))
            batches = heads.members(grid.ulysses.rank)
            work.append([(members, self._send_queries(query, heads, members), new_total()) for members in batches])
        mask = None if joining_mask is None else joining_mask()

        outputs = {}
        for step in range(ring.size):
            key_span = self._row_span(ring.rank - step)
            for index, heads in enumerate(self.rounds):
                key, value = blocks[index][0].wait(), blocks[index][1].wait()
                if step + 1 < ring.size:
                    values = self.next_values.pop(0) if self.next_values else self._pass_on(value, step)
                    blocks[index] = (self._pass_on(key, step), values)
                key, value = self._incoming("k", key), self._incoming("v", value)
                for members, queries, total in work[index]:
                    if step == 0:
                        total.query = self._incoming("q", queries.wait())
                    first = grid.ranks.rank - grid.ulysses.rank % heads.team + members.start
                    query_span = _span(self.query_lengths, first, len(members))
                    total.add(key, value, cut_mask(mask, heads.block(grid.ulysses.rank), query_span, key_span))
                    if step + 1 == ring.size:
                        outputs[index, members.start] = self._return(total.result().to(self.dtype), heads, members)

        held = self.query_lengths[grid.ranks.rank]
        parts = [part for place in sorted(outputs) for part in outputs[place].wait().split(held)]
        return join([self._incoming("o", part) for part in parts], 2)

    def _spread(self, tensor: Tensor, heads: Round) -> Transfer:
        """Keys or values, from (own tokens, batch, all heads, dim) to (the row's tokens, batch, own block, dim)."""
        row, blocks = self.grid.ulysses, _blocks(tensor, heads)
        for_each_rank = blocks.expand(row.size // heads.team, *blocks.shape).flatten(0, 2)
        return exchange(for_each_rank, [len(tensor)] * row.size, self._of(row, self.key_lengths), row)

    def _pass_on(self, block: Tensor, step: int) -> Transfer:
        arriving = self._row_span(self.grid.ring.rank - step - 1)
        return shift(block, arriving.stop - arriving.start, self.grid.ring)

    def _send_queries(self, query: Tensor, heads: Round, members: range) -> Transfer:
        """Trade with these members of the team: (their tokens, batch, own block, dim) arrives."""
        blocks = _blocks(query, heads)[members.start : members.stop].flatten(0, 1)
        team, mine, theirs = self._trade(heads, members)
        return exchange(blocks, mine, theirs, team)

    def _return(self, output: Tensor, heads: Round, members: range) -> Transfer:
        """Send them the output for their queries: (members x own tokens, batch, block, dim) arrives."""
        team, mine, theirs = self._trade(heads, members)
        return exchange(self._outgoing("o", output), theirs, mine, team)

    def _trade(self, heads: Round, members: range) -> tuple[Group, list[int], list[int]]:
        """The group, and how many queries this rank and each other rank bring."""
        team = self.grid.ulysses.neighbours(heads.team)
        if list(members) == [team.rank]:
            return team.neighbours(1), [], []
        theirs = [length * (member in members) for member, length in enumerate(self._of(team, self.query_lengths))]
        mine = [self.query_lengths[self.grid.ranks.rank] * (member in members) for member in range(team.size)]
        return team, mine, theirs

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
        self.blocks: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def add(self, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
        self.blocks.append((key, value, mask))

    def result(self) -> Tensor:
        keys, values, masks = zip(*self.blocks, strict=True)
        mask = None if masks[0] is None else join(masks, 3)
        return kernels.attend(self.query, join(keys, 1), join(values, 1), mask, self.scale, self.backend)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _blocks(tensor: Tensor, heads: Round) -> Tensor:
    """(tokens, batch, all heads, dim) to (team, tokens, batch, block, dim)."""
    return torch.unflatten(tensor[:, :, heads.heads], 2, (heads.team, heads.block_size)).movedim(2, 0)


def _span(lengths: Sequence[int], first: int, count: int) -> slice:
    return slice(sum(lengths[:first]), sum(lengths[: first + count]))
