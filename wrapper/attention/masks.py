"""Bringing an attention mask into the order in which the ranks' tokens are joined."""

from collections.abc import Callable

import torch
from torch import Tensor

from wrapper.distributed.collectives import Group, all_gather
from wrapper.distributed.segments import Tokens


def join_mask(mask: Tensor, queries: Tokens, keys: Tokens, ranks: Group) -> Callable[[], Tensor]:
    """Start making the mask over every rank's queries and keys, rank after rank. Call the result to get it.

    `mask` is (batch, heads, queries, keys), and may be 1 along the first three. It is either the whole model's mask,
    or this rank's part of a mask over keys alone. No axis is expanded, so a mask over keys stays small.
    """
    everyone = range(ranks.size)
    if mask.shape[3] == keys.length and mask.shape[2] in (1, queries.length):
        mask = torch.cat([keys.take_owned(mask, 3, rank) for rank in everyone], 3)
        if mask.shape[2] > 1:
            mask = torch.cat([queries.take_held(mask, 2, rank) for rank in everyone], 2)
        return lambda: mask
    if mask.shape[3] == keys.held(ranks.rank) and mask.shape[2] == 1:
        mine = keys.keep_owned(mask, 3, ranks.rank).movedim(3, 0)
        transfer = all_gather(mine, [keys.owned(rank) for rank in everyone], ranks)
        return lambda: transfer.wait().movedim(0, 3)
    raise ValueError(
        f"An attention mask of shape {tuple(mask.shape)} covers neither all {queries.length} queries and "
        f"{keys.length} keys, nor this rank's keys alone. Pass the whole mask, or one over keys only."
    )


def cut_mask(mask: Tensor | None, heads: slice, queries: slice, keys: slice) -> Tensor | None:
    """The part of a joined mask that one kernel call needs."""
    if mask is None:
        return None
    everything = slice(None)
    heads, queries = heads if mask.shape[1] > 1 else everything, queries if mask.shape[2] > 1 else everything
    return mask[:, heads, queries, keys].contiguous()
