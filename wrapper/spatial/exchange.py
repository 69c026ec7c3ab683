"""Transfers between the ranks' bands of rows: fresh ones, or those of the step before."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..distributed.collectives import Group, Transfer
from ..distributed.layout import History


class BandExchange:
    """The transfers of one forward. With a `history` they are kept, and if `is_stale` those kept before are used."""

    def __init__(self, ranks: Group, history: History | None = None, is_stale: bool = False) -> None:
        self.ranks, self.history, self.is_stale = ranks, history, is_stale
        self._count = 0
        neighbours = [int(abs(peer - ranks.rank) == 1) for peer in range(ranks.size)]
        self._halo_route = ranks.route(neighbours, neighbours)

    def from_others(self, mine: Tensor, lengths: Sequence[int]) -> tuple[Transfer, Tensor]:
        """Start joining the other ranks' tensors, of `lengths[rank]` rows. With them, this rank's of the same step."""
        receive = [0 if rank == self.ranks.rank else length for rank, length in enumerate(lengths)]
        send = [0 if rank == self.ranks.rank else len(mine) for rank in range(self.ranks.size)]
        copies = mine.expand(self.ranks.size - 1, *mine.shape).flatten(0, 1)
        return self._choose(self.ranks.route(send, receive).start(copies), mine)

    def halos(self, band: Tensor) -> Callable[[], list[Tensor]]:
        """Start trading edges of (..., rows, columns). Call the result for the row above and the row below this band.

        At the map's own edges these are zeros.
        """
        rows = band.movedim(-2, 0)
        above, below = int(self.ranks.rank > 0), int(self.ranks.rank < self.ranks.size - 1)
        edges = torch.cat([rows[:above], rows[len(rows) - below :]])
        transfer, _ = self._choose(self._halo_route.start(edges), edges)

        def arrived() -> list[Tensor]:
            halos = transfer.wait().split([above, below])
            return [(halo if len(halo) else torch.zeros_like(rows[:1])).movedim(0, -2) for halo in halos]

        return arrived

    def _choose(self, transfer: Transfer, mine: Tensor) -> tuple[Transfer, Tensor]:
        if self.history is None:
            return transfer, mine
        # Every step makes the same transfers in the same order.
        place = (BandExchange, self._count)
        self._count += 1
        earlier = self.history.values.get(place)
        self.history.values[place] = (transfer, mine)
        return earlier if self.is_stale and earlier is not None else (transfer, mine)
