"""The overlapped schedule: transfers hidden behind kernels, for slow links and for long sequences.

Ulysses trades tokens for heads within each row of the grid, round by round. Ring then passes those keys and values
from row to row. Everything is sent as early as possible and waited for as late as possible. It is for inference only.
"""

from torch import Tensor

from ..distributed.collectives import Transfer
from ..distributed.segments import join
from . import fp8, kernels
from .heads import for_each_team, from_blocks, to_blocks
from .masks import cut_mask
from .schedule import QueryBatch, RingStep, Round, Schedule


class OverlappedAttention:
    """One attention call. Arguments and the output are (batch, held tokens, heads, head_dim).

    Call `send_values` first if the values are known before queries and keys, and then `attend`.
    """

    def __init__(self, schedule: Schedule, value: Tensor, fp8_kinds: str = "") -> None:
        self.schedule, self.dtype = schedule, value.dtype
        # Without Ulysses, queries and outputs never leave this rank.
        self.fp8_kinds = set(fp8_kinds) if schedule.grid.ulysses.size > 1 else set(fp8_kinds) & {"k", "v"}
        self.value = self._encode("v", self._owned(value))
        self.early_values: list[Transfer] = []  # for each round
        self.early_ring_values: list[Transfer] = []  # from the row before this one

    def send_values(self) -> None:
        self.early_values = [self._spread(self.value, round_) for round_ in self.schedule.rounds]
        onward = self.schedule.ring_steps[0].onward
        if self.schedule.grid.ulysses.size == 1 and onward is not None:  # The row's values are all here already.
            self.early_ring_values = [onward.start(values.wait()) for values in self.early_values]

    def attend(self, query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, backend: str) -> Tensor:
        schedule = self.schedule
        if mask is not None:
            mask = schedule.mask_order.join(mask)
        query, key = self._encode("q", query), self._encode("k", self._owned(key))
        if len(schedule.ring_steps) > 1:
            kernels.note_if_unused(backend)

        flights = []
        for round_ in schedule.rounds:
            values = self.early_values.pop(0) if self.early_values else self._spread(self.value, round_)
            keys = self._spread(key, round_)
            flights.append(_RoundInFlight(round_, keys, values, _send_queries(query, round_)))

        outputs = {}
        for step in schedule.ring_steps:
            for flight in flights:
                key, value = self._receive_and_pass_on(flight, step)
                for index, batch in enumerate(flight.round.batches):
                    query = self._decode("q", flight.queries[index].wait()).transpose(0, 1)
                    part_of_mask = cut_mask(mask, flight.round.own_block, batch.span, step.keys)
                    if len(schedule.ring_steps) == 1:
                        output = kernels.attend(query, key, value, part_of_mask, scale, backend)
                    else:
                        output = flight.merge(index, kernels.attend_partly(query, key, value, part_of_mask, scale))
                    if step.onward is None:
                        place = flight.round.heads.start, batch.members.start
                        outputs[place] = batch, self._send_back(output, batch)

        blocks: list[Tensor] = []
        for place in sorted(outputs):
            batch, transfer = outputs[place]
            blocks += from_blocks(self._decode("o", transfer.wait()), len(batch.members)).unbind(2)
        return join(blocks, 2)

    def _spread(self, tensor: Tensor, round_: Round) -> Transfer:
        """Keys or values: (the row's tokens, batch, own block, dim) arrives."""
        return round_.key_route.start(for_each_team(to_blocks(tensor, round_), round_))

    def _receive_and_pass_on(self, flight: "_RoundInFlight", step: RingStep) -> tuple[Tensor, Tensor]:
        key, value = flight.keys.wait(), flight.values.wait()
        if step.onward is not None:
            flight.values = self.early_ring_values.pop(0) if self.early_ring_values else step.onward.start(value)
            flight.keys = step.onward.start(key)
        return self._decode("k", key).transpose(0, 1), self._decode("v", value).transpose(0, 1)

    def _send_back(self, output: Tensor, batch: QueryBatch) -> Transfer:
        """(members x own tokens, batch, block, dim) arrives."""
        return batch.back.start(self._encode("o", output.to(self.dtype)).transpose(0, 1))

    def _owned(self, tensor: Tensor) -> Tensor:
        return self.schedule.keys.keep_owned(tensor, 1, self.schedule.grid.ranks.rank)

    def _encode(self, kind: str, tensor: Tensor) -> Tensor:
        return fp8.encode(tensor) if kind in self.fp8_kinds else tensor

    def _decode(self, kind: str, tensor: Tensor) -> Tensor:
        return fp8.decode(tensor, self.dtype) if kind in self.fp8_kinds else tensor


class _RoundInFlight:
    """One round's transfers, and under Ring each batch's attention over the keys that have passed by so far."""

    def __init__(self, round_: Round, keys: Transfer, values: Transfer, queries: list[Transfer]) -> None:
        self.round, self.keys, self.values, self.queries = round_, keys, values, queries
        self.totals: dict[int, kernels.PartialAttention] = {}

    def merge(self, index: int, part: kernels.PartialAttention) -> Tensor:
        self.totals[index] = kernels.merge(self.totals[index], part) if index in self.totals else part
        return self.totals[index][0]


def _send_queries(query: Tensor, round_: Round) -> list[Transfer]:
    """For each batch, (its members' tokens, batch, own block, dim) arrives."""
    blocks = to_blocks(query, round_)
    return [
        batch.there.start(blocks[batch.members.start : batch.members.stop].flatten(0, 1)) for batch in round_.batches
    ]
