"""Where a UNet's feature maps are cut into bands of rows."""

from torch import Tensor

from ..distributed.collectives import all_gather
from ..distributed.mesh import ALONE, Grid


class Bands:
    """One forward's bands, for maps (batch, channels, rows, columns) that are halved `halvings` times, rounding up.

    The cuts are made in the smallest map, so that they fall between the same pixels at every size. Only the last band
    can have an odd number of rows.
    """

    def __init__(self, height: int, width: int, halvings: int, grid: Grid) -> None:
        self.sizes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(halvings + 1)]
        self.rows = self.sizes[-1][0]
        # A map too small to give each rank a row, or to tell its levels apart, is computed whole by every rank.
        grid = grid if self.rows >= grid.shares.fewest and width >= 2**halvings else ALONE.replica_grid
        self.ranks, self._shares = grid.ranks, grid.shares

    def heights(self, height: int) -> list[int]:
        """Each rank's rows of a map with `height` rows, which may also be a picture that is larger than the latent."""
        levels = [rows for rows, _ in self.sizes]
        if height in levels:
            unit = 2 ** (len(levels) - 1 - levels.index(height))
        else:
            unit = 2 ** (len(levels) - 1) * (height // levels[0])
        shares = [self._shares.run(self.rows, rank) for rank in range(self.ranks.size)]
        return [min((start + size) * unit, height) - start * unit for start, size in shares]

    def tokens(self, own: int) -> list[int]:
        """Each rank's pixels in the map of which this rank has `own`."""
        levels = [[rows * width for rows in self.heights(height)] for height, width in self.sizes]
        return next(counts for counts in levels if counts[self.ranks.rank] == own)

    def take(self, tensor: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return tensor
        return tensor.split(self.heights(tensor.shape[2]), 2)[self.ranks.rank].contiguous()

    def gather(self, band: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return band
        heights = self.heights(next(height for height, width in self.sizes if width == band.shape[3]))
        return all_gather(band.movedim(2, 0), heights, self.ranks).movedim(0, 2).contiguous()
