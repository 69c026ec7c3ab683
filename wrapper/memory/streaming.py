"""Bringing blocks to the card while others run. A thread copies them on a stream of its own."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..devices.current import platform_of
from ..devices.host import Copy
from ..runtime.hooks import Hook, attached
from .blocks import Slot, is_on_card, note_home, slots_of
from .locking import LockedBlocks
from .tensors import Carver, aligned, plain_parts, rebuilt

_BUFFERS = 2


class _Copying:
    def __init__(self, card: torch.device) -> None:
        self._card, self._platform = card, platform_of(card)
        self._copier, self._thread = self._platform.copier(), ThreadPoolExecutor(1, "dit-wrapper weights")

    def _submit(self, copies: list[Copy]) -> Future[None]:
        is_free = self._platform.mark()  # The kernels that have been issued so far may still use that memory.
        return self._thread.submit(torch.no_grad()(self._copier.copy), copies, is_free)


class Uploader(_Copying):
    """For blocks that stay. Each arrives while the earlier ones run, so a model need not wait for all of them."""

    def __init__(self, card: torch.device) -> None:
        super().__init__(card)
        self._arriving: dict[nn.Module, tuple[list[tuple[Slot, Tensor]], Future[None]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Uploader, (self._card,)

    @property
    def arriving(self) -> list[nn.Module]:
        return list(self._arriving)

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, block: nn.Module, slots: Iterable[Slot]) -> None:
        copies: list[Copy] = []

        def place(part: Tensor) -> Tensor:
            copies.append(Copy(torch.empty_like(part, device=self._card), part))
            return copies[-1].target

        missing = [slot for slot in slots if not is_on_card(slot.weight, self._card)]
        targets = {key: rebuilt(weight, place) for key, weight in {id(slot[2]): slot[2] for slot in missing}.items()}
        if missing:
            self._arriving[block] = [(slot, targets[id(slot.weight)]) for slot in missing], self._submit(copies)

    @torch.inference_mode(False)
    @torch.no_grad()
    def finish(self, block: nn.Module) -> None:
        if block in self._arriving:
            targets, done = self._arriving.pop(block)
            done.result()
            for (holder, name, weight), target in targets:
                holder[name] = note_home(target, weight)


class _Prefetch(NamedTuple):
    block: nn.Module
    buffer: Tensor
    weights: list[Hook]
    done: Future[None]


@dataclass
class _RunningBlock:
    buffer: Tensor
    hooks: ExitStack
    lanes: int = 0  # that are within it


class Streamer(_Copying):
    """For blocks that pass through, by way of two buffers.

    One lane may enter a block before the other has left the one before. The next prefetch then waits for that buffer.
    """

    def __init__(self, card: torch.device) -> None:
        super().__init__(card)
        self.locked = LockedBlocks(card)
        self.usual_size = 0  # of a buffer: that of the largest block, so that none is made twice
        self._free: list[Tensor] = []
        self._running: dict[nn.Module, _RunningBlock] = {}
        self._next: _Prefetch | None = None
        self._wanted: nn.Module | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Streamer, (self._card,)

    @property
    def size(self) -> int:
        """Of its buffers, between forwards."""
        return sum(map(len, self._free))

    def prefetch(self, block: nn.Module, without: Collection[nn.Module]) -> _Prefetch:
        if self._next is None or self._next.block is not block:
            self._drop_prefetch()
            self._next = self._start(block, without)
        return self._next

    @contextmanager
    def streaming(
        self, block: nn.Module, following: nn.Module | None, without: Collection[nn.Module]
    ) -> Iterator[None]:
        """While this lasts the block has its weights, and the following one's are prefetched."""
        if (running := self._running.get(block)) is None:
            prefetch = self.prefetch(block, without)
            prefetch.done.result()  # The card is still busy with earlier blocks, unless the slot is the limit.
            running = self._running[block] = _RunningBlock(prefetch.buffer, ExitStack())
            self._next, self._wanted = None, following
            running.hooks.enter_context(attached(prefetch.weights))
            del prefetch
        running.lanes += 1
        try:
            self._look_ahead(without)
            yield
        finally:
            running.lanes -= 1
            if not running.lanes:
                self._evict(block)
        del running  # It would keep a buffer that has to make way for a larger one.
        self._look_ahead(without)

    def cancel(self) -> None:
        """Evict every block, and forget the prefetch, whose weights may change before they are used."""
        self._wanted = None
        self._drop_prefetch()
        for block in list(self._running):
            self._evict(block)

    def free(self) -> None:
        self.cancel()
        self._free = []

    def _look_ahead(self, without: Collection[nn.Module]) -> None:
        if self._wanted is not None and len(self._running) < _BUFFERS:
            self.prefetch(self._wanted, without)

    def _evict(self, block: nn.Module) -> None:
        if (running := self._running.pop(block, None)) is not None:
            running.hooks.close()
            self._free.append(running.buffer)

    def _drop_prefetch(self) -> None:
        prefetch, self._next = self._next, None
        if prefetch is not None:
            if not prefetch.done.cancel():
                prefetch.done.exception()
            self._free.append(prefetch.buffer)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _start(self, block: nn.Module, without: Collection[nn.Module]) -> _Prefetch:
        slots = [slot for slot in slots_of(block, without) if not is_on_card(slot.weight, self._card)]
        size = buffer_size(slots)
        self._free = [buffer for buffer in self._free if len(buffer) >= size]  # They go before a larger one is made.
        size = max(size, self.usual_size)
        buffer = self._free.pop() if self._free else torch.empty(size, dtype=torch.uint8, device=self._card)
        carver, copies = Carver(buffer), []

        def place(part: Tensor) -> Tensor:
            locked = self.locked.source_of(block, part)
            copies.append(Copy(carver.like(part), part if locked is None else locked, locked is not None))
            return copies[-1].target

        weights: list[Hook] = [(holder, name, rebuilt(weight, place)) for holder, name, weight in slots]
        return _Prefetch(block, buffer, weights, self._submit(copies))


def buffer_size(slots: Iterable[Slot]) -> int:
    return sum(aligned(part.nbytes) for slot in slots for part in plain_parts(slot.weight))
