"""The schedule of one attention: which heads travel when, and how many tokens go to whom.

It is a pure function of the shapes and the grid, so all ranks arrive at matching ones without a word, and it is worked
out once for all blocks and steps.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

from ..costs import MOST_ROUNDS, SCHEDULES, Exchange
from ..degrees import vectors_sent
from ..distributed.collectives import STAY, Group, Route
from ..distributed.mesh import Grid
from ..distributed.segments import Tokens, share
from .masks import MaskOrder


@dataclass(frozen=True)
class QueryBatch:
    """The queries of one kernel call: those of consecutive members of this rank's team."""

    members: range
    there: Route  # takes each of them its block of this rank's queries
    back: Route  # returns the outputs
    span: slice  # among all ranks' queries


@dataclass(frozen=True)
class Round:
    """Consecutive heads that travel and are computed together, cut into `team` equal blocks.

    Each `team` consecutive ranks trade queries, so that each has one block for all of the team's tokens. Keys and
    values of that block come from every rank. When the team is the whole Ulysses group, this is plain Ulysses.
    """

    heads: slice
    team: int
    own_block: slice  # the heads that this rank computes
    key_route: Route  # for keys, and for values
    key_copies: int  # how many teams it takes them to
    batches: list[QueryBatch]


@dataclass(frozen=True)
class RingStep:
    keys: slice  # those that this rank attends to in this step, among all ranks' keys
    onward: Route | None  # passes them to the next row, unless this step is the last


@dataclass(frozen=True)
class Schedule:
    exchange: Exchange
    grid: Grid
    keys: Tokens
    rounds: list[Round]
    ring_steps: list[RingStep]  # one, with all keys, if the schedule is packed
    queries_match_keys: bool  # whether each rank has as many of one as of the other
    mask_order: MaskOrder


@functools.lru_cache(256)
def choose_schedule(
    grid: Grid,
    queries: tuple[int, ...],
    keys: tuple[int, ...],
    heads: int,
    vector_bytes: int,
    exchange: Exchange | None = None,
    has_own_backend: bool = False,
) -> Schedule:
    """The schedule for these `Tokens.numbers`. `vector_bytes` is what one head of one token takes, over the batch.

    Unless `exchange` or the user has settled it, the link decides between the two kinds. It never chooses
    overlapped Ring, which runs torch's kernels, for a user who has chosen another backend.
    """
    query_tokens, key_tokens = (Tokens.from_numbers(numbers, grid.shares) for numbers in (queries, keys))
    grid = _for_its_shares(grid)
    vectors = vectors_sent(heads, query_tokens.length, key_tokens.length, grid.ulysses.size, grid.ring.size)
    needs_packing = has_own_backend and grid.ring.size > 1
    best = "packed" if grid.link is None or needs_packing else grid.link.best_exchange(vectors * vector_bytes)
    asked = exchange or grid.exchange
    return make_schedule(grid, query_tokens, key_tokens, heads, asked if asked in SCHEDULES else best)


def make_schedule(grid: Grid, queries: Tokens, keys: Tokens, heads: int, exchange: Exchange) -> Schedule:
    grid = _for_its_shares(grid)
    query_lengths = [queries.held(rank) for rank in range(grid.ranks.size)]
    key_lengths = [keys.owned(rank) for rank in range(grid.ranks.size)]
    if exchange == "packed":  # Keys go straight to every rank that needs them, in whichever row.
        rounds = _rounds(grid, heads, 1, grid.ranks, query_lengths, key_lengths)
        ring_steps = [RingStep(slice(None), None)]
    else:
        rounds = _rounds(grid, heads, MOST_ROUNDS, grid.ulysses, query_lengths, key_lengths)
        ring_steps = _ring_steps(grid, key_lengths)
    mask_order = MaskOrder(queries, keys, grid.ranks)
    return Schedule(exchange, grid, keys, rounds, ring_steps, query_lengths == key_lengths, mask_order)


def _for_its_shares(grid: Grid) -> Grid:
    """Ulysses gives every rank an equal part of the attention. With unequal shares, each keeps its own queries."""
    return grid if grid.is_even else replace(grid, ulysses=grid.ranks.neighbours(1), ring=grid.ranks)


def _rounds(
    grid: Grid, heads: int, most: int, key_group: Group, query_lengths: list[int], key_lengths: list[int]
) -> list[Round]:
    """Cut the heads that divide into up to `most` rounds.

    Every rank does the same amount of work for any head count: heads that do not divide go to smaller teams, in one
    more round, and those divide their queries instead.
    """
    rank, row_size = grid.ranks.rank, grid.ulysses.size
    key_route = key_group.route([key_lengths[rank]] * key_group.size, _among(key_lengths, key_group, rank))

    def make_round(first_head: int, team_size: int, block_size: int, calls: Sequence[range]) -> Round:
        team = grid.ulysses.neighbours(team_size)
        own_head = first_head + team.rank * block_size
        return Round(
            heads=slice(first_head, first_head + team_size * block_size),
            team=team_size,
            own_block=slice(own_head, own_head + block_size),
            key_route=key_route,
            key_copies=key_group.size // team_size,
            batches=[_query_batch(members, team, query_lengths, rank) for members in calls],
        )

    each, left_over = divmod(heads, row_size)
    count = min(each, most)
    rounds = []
    for index in range(count):
        start, block_size = share(each, count, index)
        rounds.append(make_round(start * row_size, row_size, block_size, _kernel_calls(grid.ulysses, index, count)))
    if left_over:
        team_size = gcd(left_over, row_size)
        rounds.append(make_round(each * row_size, team_size, left_over // team_size, [range(team_size)]))
    return rounds


def _kernel_calls(row: Group, index: int, rounds: int) -> list[range]:
    """Whose queries each kernel call of round `index` takes."""
    if row.size == 2 and rounds > 1:
        # A rank's own queries need no transfer. They cover the arrival of its partner's, and the last output's return.
        own, partner = range(row.rank, row.rank + 1), range(1 - row.rank, 2 - row.rank)
        if index == 0:
            return [own, partner]
        if index == rounds - 1:
            return [partner, own]
    return [range(row.size)]


def _query_batch(members: range, team: Group, lengths: list[int], rank: int) -> QueryBatch:
    if list(members) == [team.rank]:
        there = STAY
    else:
        send = [lengths[rank] if member in members else 0 for member in range(team.size)]
        receive = [length if member in members else 0 for member, length in enumerate(_among(lengths, team, rank))]
        there = team.route(send, receive)
    return QueryBatch(members, there, there.reversed(), _span(lengths, rank - team.rank + members.start, len(members)))


def _ring_steps(grid: Grid, key_lengths: list[int]) -> list[RingStep]:
    ring, row_size = grid.ring, grid.ulysses.size
    spans = [_span(key_lengths, (ring.rank - step) % ring.size * row_size, row_size) for step in range(ring.size)]
    sizes = [span.stop - span.start for span in spans]
    onward = [ring.shift(sizes[step], sizes[step + 1]) for step in range(ring.size - 1)]
    return [RingStep(span, route) for span, route in zip(spans, [*onward, None], strict=True)]


def _among(lengths: list[int], group: Group, rank: int) -> list[int]:
    """The lengths of a group of consecutive ranks, of which this process is `rank` in the grid."""
    first = rank - group.rank
    return lengths[first : first + group.size]


def _span(lengths: list[int], first: int, count: int) -> slice:
    return slice(sum(lengths[:first]), sum(lengths[: first + count]))
