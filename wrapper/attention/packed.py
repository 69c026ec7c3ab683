"""The packed schedule: as few transfers and kernel calls as can be, for fast links and for small work.

Each rank gets its heads of all keys and values at once, from every row of the grid, and attends to them in one call of
the user's backend. Nothing is merged by log-sum-exp, which has no gradient, so this schedule also serves for training.
"""

import torch
from torch import Tensor

from ..distributed.segments import join
from . import kernels
from .heads import for_each_team, from_blocks, to_blocks
from .masks import cut_mask
from .schedule import Round, Schedule


def attend_packed(
    schedule: Schedule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    backend: str,
) -> Tensor:
    """Arguments and the output are (batch, held tokens, heads, head_dim)."""
    if mask is not None:
        mask = schedule.mask_order.join(mask)
    key = schedule.keys.keep_owned(key, 1, schedule.grid.ranks.rank)
    value = schedule.keys.keep_owned(value, 1, schedule.grid.ranks.rank)

    outputs = []
    for round_ in schedule.rounds:  # There is a second only for heads that do not divide.
        (queries,) = round_.batches
        arrived = _trade_tokens_for_heads(schedule, round_, query, key, value)
        output = kernels.attend(*arrived, cut_mask(mask, round_.own_block, queries.span, slice(None)), scale, backend)
        del arrived  # It is three times the output's size, and is not needed while that travels.
        if round_.team > 1:
            output = from_blocks(queries.back.run(output.transpose(0, 1)), round_.team).flatten(2, 3)
        outputs.append(output)
    return join(outputs, 2)


def _trade_tokens_for_heads(
    schedule: Schedule, round_: Round, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's block of heads, for the team's queries and for all keys and values."""
    if schedule.queries_match_keys and round_.key_copies == 1:  # All three go the same way.
        query, key, value = _send_together([query, key, value], round_)
        return query, key, value
    key, value = _send_together([key, value], round_)
    return round_.batches[0].there.run(to_blocks(query, round_).flatten(0, 1)).transpose(0, 1), key, value


def _send_together(tensors: list[Tensor], round_: Round) -> tuple[Tensor, ...]:
    """One copy lays them side by side along the last axis. What arrives is only viewed, since kernels take strides."""
    parcel = torch.cat([to_blocks(tensor, round_) for tensor in tensors], -1)
    arrived = round_.key_route.run(for_each_team(parcel, round_))
    return arrived.transpose(0, 1).split_with_sizes([tensor.shape[3] for tensor in tensors], 3)
