"""How one forward's tokens are divided."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from wrapper.distributed.collectives import Transfer, all_gather
from wrapper.distributed.groups import Grid
from wrapper.distributed.segments import Segment, Tokens, join


@dataclass
class History:
    """What a model's forwards leave for those of later steps, in one guidance branch of one pipeline call."""

    branch: int
    age: int = 0  # how many forwards came before this one
    values: dict[Any, Any] = field(default_factory=dict)
    transfers: dict[int, tuple[Transfer, Tensor]] = field(default_factory=dict)  # each with what this rank sent

    def close(self) -> None:
        """torch keeps a collective's tensors until someone has waited for it."""
        for transfer, _ in self.transfers.values():
            transfer.wait()


class Layout:
    """The named segments of one forward, on the ranks of `grid`. A plan's rules work through it.

    A segment is defined by the first tensor that is split by its name, and every later tensor must fit it. All ranks
    see the same whole shapes, so they arrive at the same segments without talking to each other.
    """

    def __init__(
        self, grid: Grid, local_residuals: bool = False, fp8: str = "", history: History | None = None
    ) -> None:
        self.grid = grid
        self.history = history  # only within a wrapped pipeline's own steps
        self.local_residuals = local_residuals  # whether one model's divided output goes straight into the next
        self.fp8 = fp8  # which of "qkvo" travel as fp8
        self.segments: dict[str, Segment] = {}
        self.notes: dict[str, Any] = {}  # whatever one of a plan's rules leaves for another
        self.entry = "prepare"  # the entry of the plan that is being applied, for error messages
        self._origins: dict[str, str] = {}

    def define(self, name: str, length: int, *, rows: int = 1, whole: bool = False) -> None:
        """State a segment before any tensor shows it. See `Segment` for `rows` and `whole`."""
        self.segments[name] = Segment(length, self.grid.ranks.size, rows, whole)
        self._origins[name] = self.entry

    def held(self, *names: str) -> int:
        """How many tokens of these segments this rank has."""
        return self.tokens(names).held(self.grid.ranks.rank)

    def split(self, tensor: Tensor, *names: str, dim: int = 1) -> Tensor:
        """This rank's part of a tensor that has these segments along `dim`. One that is already split is kept."""
        length = self._length(tensor, dim)
        unknown = [name for name in names if name not in self.segments]
        if len(unknown) == 1:
            rest = length - self.tokens(tuple(name for name in names if name in self.segments)).length
            if rest >= 0:
                self.define(unknown[0], rest)
        tokens = self.tokens(names)
        # Unambiguous: on every rank, a divided segment's shard is shorter than the segment.
        if length == self.held(*names):
            return tensor
        if length != tokens.length:
            raise self.mismatch(f"The plan's {self.entry} has length {length} along dim={dim}", names)
        # A copy, not a view: torch.compile would build one graph for the block that gets a view and one for the rest.
        return tokens.take_held(tensor, dim, self.grid.ranks.rank).clone(memory_format=torch.contiguous_format)

    def gather(self, tensor: Tensor, *names: str, dim: int = 1) -> Tensor:
        """The whole tensor, from each rank's part of these segments along `dim`."""
        ranks = self.grid.ranks
        if self._length(tensor, dim) != self.held(*names):
            raise self.mismatch(f"The plan's {self.entry} has length {tensor.shape[dim]} along dim={dim}", names)
        parts = []
        for segment, part in self.tokens(names).held_parts(tensor.movedim(dim, 0), 0, ranks.rank):
            lengths = [segment.owned(rank) for rank in range(ranks.size)]
            parts.append(segment.reorder(all_gather(segment.keep_owned(part, 0, ranks.rank), lengths, ranks).wait()))
        return join(parts, 0).movedim(0, dim).contiguous()

    def tokens(self, names: tuple[str, ...]) -> Tokens:
        for name in names:
            if name not in self.segments:
                raise ValueError(
                    f"The plan's {self.entry} needs the length of {name!r}, which no earlier entry gave. "
                    f"Split a tensor by that name first. Known so far: {list(self.segments)}."
                )
        return Tokens([self.segments[name] for name in names])

    def mismatch(self, finding: str, names: tuple[str, ...]) -> ValueError:
        expected = " + ".join(
            f"{name!r} ({self.segments[name].length} tokens, {self.held(name)} on this rank, "
            f"according to {self._origins[name]})"
            for name in names
        )
        return ValueError(f"{finding}, which does not fit {expected}. Check these entries' axes and the input shapes.")

    def snapshot(self) -> "Layout":
        """A copy that later entries do not change."""
        twin = copy.copy(self)
        twin.segments, twin.notes = dict(self.segments), dict(self.notes)
        return twin

    def _length(self, tensor: Tensor, dim: int) -> int:
        is_feature_axis = tensor.ndim >= 3 and dim in (-1, tensor.ndim - 1)
        if is_feature_axis or not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(
                f"The plan's {self.entry} gives dim={dim}, which is not the token axis of a tensor "
                f"of shape {tuple(tensor.shape)}."
            )
        return tensor.shape[dim]
