"""The shard arithmetic: which tokens each rank has. Shards are uneven and never padded."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


def share(length: int, parts: int, index: int) -> tuple[int, int]:
    """The start and size of part `index` when `length` items are cut into `parts` runs that differ by at most one."""
    start = (length * index + parts - 1) // parts
    return start, (length * (index + 1) + parts - 1) // parts - start


class Shares:
    """Which part of any run of tokens each rank owns: in proportion to `weights`, and of that only one lane's."""

    def __init__(self, weights: Sequence[int], lanes: Sequence[int] = (1,), lane: int = 0) -> None:
        self.weights, self.ranks = tuple(weights), len(weights)
        self._total = sum(weights) * sum(lanes)
        self._bounds = [
            (before * sum(lanes) + weight * sum(lanes[:lane]), before * sum(lanes) + weight * sum(lanes[: lane + 1]))
            for before, weight in zip(accumulate(weights, initial=0), weights, strict=False)
        ]
        self.fewest = -(-self._total // (min(weights) * min(lanes)))  # tokens that leave no rank or lane without one

    @staticmethod
    def equal(ranks: int) -> "Shares":
        return Shares([1] * ranks)

    def run(self, length: int, rank: int) -> tuple[int, int]:
        """Its start and its size."""
        first, last = self._bounds[rank]
        start = (length * first + self._total - 1) // self._total
        return start, (length * last + self._total - 1) // self._total - start


class Segment:
    """A run of tokens, such as the text or the image, divided among the ranks by `shares`.

    Each token is *owned* by one rank, which alone offers it as a key and returns it as output. A rank *holds* the
    tokens it owns or, if the segment is `whole`, all of them. A segment with too few tokens for all is always whole,
    so no model code ever meets an empty shard.

    With several `rows` (a video's frames, say), a rank gets the same columns of each row.
    """

    def __init__(self, length: int, shares: Shares, rows: int = 1, whole: bool = False) -> None:
        # torch.compile treats an integer attribute as a constant and would recompile for every new length.
        # A tensor's shape it learns to treat as variable.
        self._ruler = torch.empty(length, 0, device="meta")
        self.shares = shares
        self.rows = rows
        # The branch makes it a plain bool under torch.compile, where the comparison is symbolic.
        self.whole = False
        if whole or shares.ranks == 1 or length // rows < shares.fewest:
            self.whole = True

    @property
    def length(self) -> int:
        return self._ruler.shape[0]

    def owned(self, rank: int) -> int:
        return self.rows * self.shares.run(self.length // self.rows, rank)[1]

    def held(self, rank: int) -> int:
        return self.length if self.whole else self.owned(rank)

    def owned_runs(self, rank: int) -> list[tuple[int, int]]:
        """The start and size of each run of consecutive tokens that `rank` owns."""
        columns = self.length // self.rows
        start, size = self.shares.run(columns, rank)
        return [(row * columns + start, size) for row in range(self.rows)]

    def held_runs(self, rank: int) -> list[tuple[int, int]]:
        return [(0, self.length)] if self.whole else self.owned_runs(rank)

    def take_owned(self, tensor: Tensor, dim: int, rank: int) -> Tensor:
        """The tokens that `rank` owns, from a tensor that has all of them."""
        columns = self.length // self.rows
        start, size = self.shares.run(columns, rank)
        if self.rows == 1:
            return tensor.narrow(dim, start, size)
        dim %= tensor.ndim
        return torch.unflatten(tensor, dim, (self.rows, columns)).narrow(dim + 1, start, size).flatten(dim, dim + 1)

    def take_held(self, tensor: Tensor, dim: int, rank: int) -> Tensor:
        """The tokens that `rank` holds, from a tensor that has all of them."""
        return tensor if self.whole else self.take_owned(tensor, dim, rank)

    def keep_owned(self, tensor: Tensor, dim: int, rank: int) -> Tensor:
        """The tokens that `rank` owns, from a tensor of those it holds."""
        return self.take_owned(tensor, dim, rank) if self.whole else tensor

    def reorder(self, tensor: Tensor) -> Tensor:
        """Put all ranks' owned tokens, joined rank after rank along axis 0, back in their own order."""
        if self.rows == 1:
            return tensor
        return self.side_by_side(tensor.split([self.owned(rank) for rank in range(self.shares.ranks)]))

    def side_by_side(self, shards: Sequence[Tensor]) -> Tensor:
        """Join neighbouring shards, with their tokens along axis 0."""
        grids = [torch.unflatten(shard, 0, (self.rows, len(shard) // self.rows)) for shard in shards]
        return torch.cat(grids, 1).flatten(0, 1)


class Tokens:
    """Segments that lie one after another along an axis. Its methods are Segment's, applied to each in turn."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = tuple(segments)
        self.length = sum([segment.length for segment in segments])
        self.whole = all(segment.whole for segment in segments)
        # Whether some tokens are held by ranks that do not own them.
        self.has_copies = any(segment.whole and segment.length for segment in segments)
        # The segments as plain integers, which an operator can take and a cache can look up.
        self.numbers = tuple([n for segment in segments for n in (segment.length, segment.rows, int(segment.whole))])

    @staticmethod
    def from_numbers(numbers: Sequence[int], shares: Shares) -> "Tokens":
        triples = zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True)
        return Tokens([Segment(length, shares, rows, bool(whole)) for length, rows, whole in triples])

    def owned(self, rank: int) -> int:
        return sum([segment.owned(rank) for segment in self.segments])

    def held(self, rank: int) -> int:
        return sum([segment.held(rank) for segment in self.segments])

    def take_owned(self, tensor: Tensor, dim: int, rank: int) -> Tensor:
        return join([segment.take_owned(part, dim, rank) for segment, part in self._whole_parts(tensor, dim)], dim)

    def take_held(self, tensor: Tensor, dim: int, rank: int) -> Tensor:
        return join([segment.take_held(part, dim, rank) for segment, part in self._whole_parts(tensor, dim)], dim)

    def keep_owned(self, tensor: Tensor, dim: int, rank: int) -> Tensor:
        if not self.has_copies:
            return tensor
        return join([segment.keep_owned(part, dim, rank) for segment, part in self.held_parts(tensor, dim, rank)], dim)

    def held_parts(self, tensor: Tensor, dim: int, rank: int) -> list[tuple[Segment, Tensor]]:
        """Each segment with its part of a tensor that `rank` holds."""
        parts = tensor.split([segment.held(rank) for segment in self.segments], dim)
        return list(zip(self.segments, parts, strict=True))

    def _whole_parts(self, tensor: Tensor, dim: int) -> list[tuple[Segment, Tensor]]:
        if len(self.segments) == 1:
            return [(self.segments[0], tensor)]
        parts = tensor.split([segment.length for segment in self.segments], dim)
        return list(zip(self.segments, parts, strict=True))


def join(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat` that does not copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
