"""How one forward's tokens are divided."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import PlanError
from .collectives import all_gather
from .lanes import Lanes
from .mesh import Grid
from .segments import Segment, Shares, Tokens, join


@dataclass
class History:
    """What a model's forwards leave for those of later steps, in one guidance branch of one pipeline call."""

    branch: int
    age: int = 0  # how many forwards came before this one
    values: dict[Hashable, Any] = field(default_factory=dict)


class Layout:
    """The named segments of one forward, on the ranks of `grid`. A plan's rules work through it.

    A segment is defined by the first tensor that is split by its name, and every later tensor must fit it. All ranks
    see the same whole shapes, so they arrive at the same segments without talking to each other.
    """

    def __init__(self, grid: Grid, local_residuals: bool = False, history: History | None = None) -> None:
        self.grid = grid
        self.local_residuals = local_residuals  # whether one model's divided output goes straight into the next
        self.lanes: Lanes | None = None  # If there are any, this rank's tokens are only those of `grid.lane`.
        self.fp8 = ""  # which of "qkvo" travel as fp8
        self.history = history  # only within a wrapped pipeline's own steps
        self.segments: dict[str, Segment] = {}
        self.notes: dict[str, Any] = {}  # whatever one of a plan's rules leaves for another
        self.entry = "prepare"  # the entry of the plan that is being applied, for error messages
        self.keeps_stock_order = False  # whether someone's code may notice in which order the layers run
        self.joint_runs: frozenset[tuple[str, ...]] = frozenset()  # the orders in which the model joins segments
        self._origins: dict[str, str] = {}
        self._shards: dict[tuple[str, ...], tuple[Tokens, int]] = {}

    def define(self, name: str, length: int, *, rows: int = 1, whole: bool = False) -> None:
        """State a segment before any tensor shows it. See `Segment` for `rows` and `whole`."""
        self.segments[name] = Segment(length, self.grid.shares, rows, whole)
        self._origins[name] = self.entry
        self._shards = {}

    def forget(self, name: str) -> None:
        """Let the next tensor that is split by `name` define it anew."""
        del self.segments[name]
        self._shards = {}

    def held(self, *names: str) -> int:
        """How many tokens of these segments this rank has."""
        return self.shard(names)[1]

    def split(self, tensor: Tensor, *names: str, dim: int = 1) -> Tensor:
        """This rank's part of a tensor that has these segments along `dim`. One that is already split is kept."""
        length = self._length(tensor, dim)
        unknown = [name for name in names if name not in self.segments]
        if len(unknown) == 1:
            rest = length - sum([self.segments[name].length for name in names if name in self.segments])
            if rest >= 0:
                self.define(unknown[0], rest)
        tokens, held = self.shard(names)
        # Unambiguous: on every rank, a divided segment's shard is shorter than the segment.
        if length == held:
            return tensor
        if length != tokens.length:
            raise self.mismatch(f"The plan's {self.entry} has length {length} along dim={dim}", names)
        # A copy, not a view: torch.compile would build one graph for the block that gets a view and one for the rest.
        return tokens.take_held(tensor, dim, self.grid.ranks.rank).clone(memory_format=torch.contiguous_format)

    def gather(self, tensor: Tensor, *names: str, dim: int = 1) -> Tensor:
        """The whole tensor, from each rank's part of these segments along `dim`."""
        if self._length(tensor, dim) != self.held(*names):
            raise self.mismatch(f"The plan's {self.entry} has length {tensor.shape[dim]} along dim={dim}", names)
        return self.gather_along(tensor, names, dim)

    def take_along(self, tensor: Tensor, names: tuple[str, ...], dim: int) -> Tensor:
        """`split`, for an axis that is known to be these segments'."""
        return self.tokens(names).take_held(tensor, dim, self.grid.ranks.rank).contiguous()

    def gather_along(self, tensor: Tensor, names: tuple[str, ...], dim: int) -> Tensor:
        """`gather`, for an axis that is known to be these segments'."""
        rank = self.grid.ranks.rank
        held = self.tokens(names).held_parts(tensor.movedim(dim, 0), 0, rank)
        parts = [self._gather_segment(segment, segment.keep_owned(part, 0, rank)) for segment, part in held]
        return join(parts, 0).movedim(0, dim).contiguous()

    def segments_of_length(self, length: int) -> tuple[str, ...]:
        """The one run of divided tokens that is this long, of all that the plan names. Empty if there is none."""
        runs = {(name,) for name in self.segments} | self._shards.keys() | self.joint_runs
        known = [names for names in sorted(runs) if self.segments.keys() >= set(names)]
        fitting = [names for names in known if self.tokens(names).length == length and not self.tokens(names).whole]
        # Runs that are cut alike are gathered alike.
        cuts = {Tokens([item for item in self.tokens(names).segments if item.length]).numbers for names in fitting}
        return fitting[0] if len(cuts) == 1 else ()

    def tokens(self, names: tuple[str, ...]) -> Tokens:
        return self.shard(names)[0]

    def shard(self, names: tuple[str, ...]) -> tuple[Tokens, int]:
        """These segments, and how many of their tokens this rank holds."""
        if torch.compiler.is_dynamo_compiling():  # It would guard on what is remembered, and compile again for it.
            return self._measure(names)
        if names not in self._shards:
            self._shards[names] = self._measure(names)
        return self._shards[names]

    def mismatch(self, finding: str, names: tuple[str, ...]) -> PlanError:
        expected = " + ".join(
            f"{name!r} ({self.segments[name].length} tokens, {self.held(name)} on this rank, "
            f"according to {self._origins[name]})"
            for name in names
        )
        return PlanError(f"{finding}, which does not fit {expected}. Check these entries' axes and the input shapes.")

    def snapshot(self) -> "Layout":
        """A copy that later entries do not change."""
        twin = copy.copy(self)
        twin.segments, twin.notes, twin._shards = dict(self.segments), dict(self.notes), {}
        return twin

    def _gather_segment(self, segment: Segment, owned: Tensor) -> Tensor:
        ranks = self.grid.ranks

        def from_all_ranks(segment: Segment, owned: Tensor) -> Tensor:
            return segment.reorder(all_gather(owned, [segment.owned(rank) for rank in range(ranks.size)], ranks))

        def from_all_lanes(each: list[Tensor]) -> list[Tensor]:
            of_ranks = Segment(segment.length, Shares(segment.shares.weights), segment.rows)
            whole = from_all_ranks(of_ranks, segment.side_by_side(each))
            return [whole, *(whole.clone() for _ in each[1:])]  # A forward may change it in place.

        if self.lanes is None:
            return from_all_ranks(segment, owned)
        return self.lanes.combine(self.grid.lane or 0, owned, from_all_lanes)

    def _measure(self, names: tuple[str, ...]) -> tuple[Tokens, int]:
        for name in names:
            if name not in self.segments:
                raise PlanError(
                    f"The plan's {self.entry} needs the length of {name!r}, which no earlier entry gave. "
                    f"Split a tensor by that name first. Known so far: {list(self.segments)}."
                )
        tokens = Tokens([self.segments[name] for name in names])
        return tokens, tokens.held(self.grid.ranks.rank)

    def _length(self, tensor: Tensor, dim: int) -> int:
        is_feature_axis = tensor.ndim >= 3 and dim in (-1, tensor.ndim - 1)
        if is_feature_axis or not -tensor.ndim <= dim < tensor.ndim:
            raise PlanError(
                f"The plan's {self.entry} gives dim={dim}, which is not the token axis of a tensor "
                f"of shape {tuple(tensor.shape)}."
            )
        return tensor.shape[dim]
