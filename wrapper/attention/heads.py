"""Cutting a round's heads into one block for each rank of a team, and joining them again.

What travels has its tokens first, so that what arrives from several ranks is joined without a copy.
"""

from torch import Tensor

from .schedule import Round


def to_blocks(tensor: Tensor, round_: Round) -> Tensor:
    """(batch, tokens, all heads, dim) to a view (team, tokens, batch, block, dim)."""
    batch, tokens, heads, dim = tensor.shape
    count = round_.heads.stop - round_.heads.start
    if count < heads:
        tensor = tensor.narrow(2, round_.heads.start, count)
    return tensor.view(batch, tokens, round_.team, count // round_.team, dim).permute(2, 1, 0, 3, 4)


def for_each_team(blocks: Tensor, round_: Round) -> Tensor:
    """Blocks of keys or values, which every team needs, as (ranks x tokens, batch, block, dim)."""
    if round_.key_copies == 1:
        return blocks.flatten(0, 1)
    return blocks.expand(round_.key_copies, -1, -1, -1, -1, -1).flatten(0, 2)


def from_blocks(blocks: Tensor, members: int) -> Tensor:
    """(members x tokens, batch, block, dim) to a view (batch, tokens, members, block, dim)."""
    return blocks.view(members, -1, *blocks.shape[1:]).permute(2, 1, 0, 3, 4)
