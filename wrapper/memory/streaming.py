"""Lending a block its weights while it runs, and copying the next block's meanwhile.

A thread copies them on a stream of its own, into two buffers by turns. The driver passes them through a small pinned
buffer, so the host's weights need not be pinned, which would give each rank a copy of them.
"""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..devices.current import platform_of
from ..runtime.hooks import Hook, attached
from .blocks import Slot, is_on_card, slots_of
from .tensors import Carver, aligned, plain_parts, rebuilt

_BUFFERS = 2


class _Copy(NamedTuple):
    block: nn.Module
    buffer: Tensor
    weights: list[Hook]
    done: Future[None]


@dataclass
class _Loan:
    buffer: Tensor
    hooks: ExitStack
    users: int = 0  # the lanes that are within the block


class Streamer:
    """One lane may enter a block before the other has left the one before. The next copy then waits for that buffer."""

    def __init__(self, card: torch.device) -> None:
        self._card = card
        self.usual_size = 0  # of a buffer: that of the largest block, so that none is made twice
        self._free: list[Tensor] = []
        self._loans: dict[nn.Module, _Loan] = {}
        self._next: _Copy | None = None
        self._wanted: nn.Module | None = None
        self._copier = ThreadPoolExecutor(1, "dit-wrapper weights")

    def __reduce__(self) -> tuple[Any, ...]:
        return Streamer, (self._card,)

    @property
    def size(self) -> int:
        """Of its buffers, between forwards."""
        return sum(map(len, self._free))

    def prefetch(self, block: nn.Module, without: Collection[nn.Module]) -> _Copy:
        if self._next is None or self._next.block is not block:
            self._drop_copy()
            self._next = self._start(block, without)
        return self._next

    @contextmanager
    def lending(self, block: nn.Module, following: nn.Module | None, without: Collection[nn.Module]) -> Iterator[None]:
        if (loan := self._loans.get(block)) is None:
            copy = self.prefetch(block, without)
            copy.done.result()  # The card is still busy with earlier blocks, unless the link is the limit.
            loan = self._loans[block] = _Loan(copy.buffer, ExitStack())
            self._next, self._wanted = None, following
            loan.hooks.enter_context(attached(copy.weights))
            del copy
        loan.users += 1
        try:
            self._look_ahead(without)
            yield
        finally:
            loan.users -= 1
            if not loan.users:
                self._take_back(block)
        del loan  # It would keep a buffer that has to make way for a larger one.
        self._look_ahead(without)

    def cancel(self) -> None:
        """End all loans, and forget the copy that is under way, whose weights may change before they are used."""
        self._wanted = None
        self._drop_copy()
        for block in list(self._loans):
            self._take_back(block)

    def free(self) -> None:
        self.cancel()
        self._free = []

    def _look_ahead(self, without: Collection[nn.Module]) -> None:
        if self._wanted is not None and len(self._loans) < _BUFFERS:
            self.prefetch(self._wanted, without)

    def _take_back(self, block: nn.Module) -> None:
        if (loan := self._loans.pop(block, None)) is not None:
            loan.hooks.close()
            self._free.append(loan.buffer)

    def _drop_copy(self) -> None:
        copy, self._next = self._next, None
        if copy is not None:
            if not copy.done.cancel():
                copy.done.exception()
            self._free.append(copy.buffer)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _start(self, block: nn.Module, without: Collection[nn.Module]) -> _Copy:
        slots = [slot for slot in slots_of(block, without) if not is_on_card(slot.weight, self._card)]
        size = buffer_size(slots)
        self._free = [buffer for buffer in self._free if len(buffer) >= size]  # They go before a larger one is made.
        size = max(size, self.usual_size)
        buffer = self._free.pop() if self._free else torch.empty(size, dtype=torch.uint8, device=self._card)
        carver, pairs = Carver(buffer), []

        def place(part: Tensor) -> Tensor:
            pairs.append((carver.like(part), part))
            return pairs[-1][0]

        weights: list[Hook] = [(holder, name, rebuilt(weight, place)) for holder, name, weight in slots]
        own = platform_of(self._card)
        is_free = own.mark()  # The kernels that have been issued so far may still read this buffer.
        return _Copy(block, buffer, weights, self._copier.submit(torch.no_grad()(own.copy_aside), pairs, is_free))


def buffer_size(slots: Iterable[Slot]) -> int:
    return sum(aligned(part.nbytes) for slot in slots for part in plain_parts(slot.weight))
