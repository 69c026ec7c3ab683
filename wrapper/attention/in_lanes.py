"""Attention in lanes. Each sends its part and hands over, and the last computes for all, as their parts arrive.

A lane's routes are those of the packed schedule, for its own tokens.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.collectives import Transfer
from ..distributed.lanes import Lanes
from ..distributed.segments import join
from . import kernels
from .heads import for_each_team, from_blocks, to_blocks
from .masks import MaskOrder, cut_mask
from .schedule import Round, Schedule


class _Sent(NamedTuple):
    """One lane's part in one round."""

    round: Round
    keys_and_values: Transfer  # (all ranks' tokens, batch, own block, two dims) arrives
    queries: Transfer  # (the team's tokens, batch, own block, dim) arrives
    key_dim: int
    mask: Tensor | None  # over those keys
    mask_order: MaskOrder


def attend_in_lanes(
    lanes: Lanes,
    schedule: Schedule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    backend: str,
) -> Tensor:
    """Arguments and the output are (batch, this lane's tokens, heads, head_dim)."""

    def for_all_lanes(each: list[list[_Sent]]) -> list[tuple[Transfer, ...]]:
        by_round = [_attend(parts, scale, backend) for parts in zip(*each, strict=True)]
        return list(zip(*by_round, strict=True))

    returning = lanes.combine(schedule.grid.lane or 0, _send(schedule, query, key, value, mask), for_all_lanes)
    pairs = zip(schedule.rounds, returning, strict=True)
    return join([from_blocks(output.wait(), round_.team).flatten(2, 3) for round_, output in pairs], 2)


def _send(schedule: Schedule, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[_Sent]:
    order = schedule.mask_order
    mask = None if mask is None else order.join_keys(mask)
    key, value = (schedule.keys.keep_owned(tensor, 1, schedule.grid.ranks.rank) for tensor in (key, value))
    sent = []
    for round_ in schedule.rounds:  # There is a second only for heads that do not divide.
        parcel = torch.cat([to_blocks(key, round_), to_blocks(value, round_)], -1)
        keys_and_values = round_.key_route.start(for_each_team(parcel, round_))
        queries = round_.batches[0].there.start(to_blocks(query, round_).flatten(0, 1))
        sent.append(_Sent(round_, keys_and_values, queries, key.shape[3], mask, order))
    return sent


def _attend(lanes: Sequence[_Sent], scale: float | None, backend: str) -> list[Transfer]:
    """Each lane's output, on its way back."""
    # The user's backend gives no log-sum-exp, so it has to wait for all keys.
    parts = [[lane] for lane in lanes] if kernels.is_native(backend) else [list(lanes)]
    queries_travel = lanes[0].round.team > 1

    @functools.cache
    def arrived(part: int) -> tuple[Tensor, Tensor, Tensor | None]:
        both = join([lane.keys_and_values.wait() for lane in parts[part]], 0).transpose(0, 1)
        masks = [lane.mask for lane in parts[part] if lane.mask is not None]
        return both[..., : lanes[0].key_dim], both[..., lanes[0].key_dim :], join(masks, 3) if masks else None

    def arrival(pair: tuple[int, int]) -> int:
        """Each lane has sent its keys and then its queries."""
        return max(2 * pair[1], (2 * pair[0] + 1) * queries_travel)

    totals: dict[int, kernels.PartialAttention] = {}
    returning = []
    for index, part in sorted(itertools.product(range(len(lanes)), range(len(parts))), key=arrival):
        lane, (key, value, mask) = lanes[index], arrived(part)
        query, (batch,) = lane.queries.wait().transpose(0, 1), lane.round.batches
        if mask is not None:
            mask = cut_mask(lane.mask_order.order_queries(mask), lane.round.own_block, batch.span, slice(None))
        if len(parts) == 1:
            output = kernels.attend(query, key, value, mask, scale, backend)
        else:
            partial = kernels.attend_partly(query, key, value, mask, scale)
            output, _ = totals[index] = kernels.merge(totals[index], partial) if part else partial
        if part == len(parts) - 1:
            returning.append(batch.back.start(output.to(value.dtype).transpose(0, 1)))
            totals.pop(index, None)
    return returning
