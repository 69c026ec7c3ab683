"""Lending a block its weights while it runs, and copying the next block's meanwhile.

A thread copies them on a stream of its own, into two buffers by turns. The driver passes them through a small pinned
buffer, so the host's weights need not be pinned, which would give each rank a copy of them.
"""

import functools
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime.hooks import Hook, attached
from .blocks import is_on_card, slots_of
from .tensors import Carver, aligned, plain_parts, rebuilt


class _Copy(NamedTuple):
    block: nn.Module
    weights: list[Hook]
    done: Future[None]


class Streamer:
    def __init__(self, card: torch.device) -> None:
        self._card = card
        self._buffers: list[Tensor | None] = [None, None]  # The first is free, or has the copy that is under way.
        self._next: _Copy | None = None
        self._copier = ThreadPoolExecutor(1, "dit-wrapper weights")

    def __reduce__(self) -> tuple[Any, ...]:
        return Streamer, (self._card,)

    def prefetch(self, block: nn.Module, without: Collection[nn.Module]) -> None:
        if self._next is None or self._next.block is not block:
            self.cancel()
            self._next = self._start(block, without)

    @contextmanager
    def lending(self, block: nn.Module, following: nn.Module | None, without: Collection[nn.Module]) -> Iterator[None]:
        self.prefetch(block, without)
        copy, self._next = self._next, None
        assert copy is not None
        copy.done.result()  # The card is still busy with earlier blocks, unless the link is the limit.
        self._buffers.reverse()
        if following is not None:
            self.prefetch(following, without)
        with attached(copy.weights):
            yield

    def cancel(self) -> None:
        """Forget the copy that is under way, whose weights may change before they are used."""
        copy, self._next = self._next, None
        if copy is not None and not copy.done.cancel():
            copy.done.exception()

    def free(self) -> None:
        self.cancel()
        self._buffers = [None, None]

    @torch.inference_mode(False)
    @torch.no_grad()
    def _start(self, block: nn.Module, without: Collection[nn.Module]) -> _Copy:
        slots = [slot for slot in slots_of(block, without) if not is_on_card(slot.weight, self._card)]
        size = sum(aligned(part.nbytes) for slot in slots for part in plain_parts(slot.weight))
        if (buffer := self._buffers[0]) is None or len(buffer) < size:
            buffer = self._buffers[0] = None  # The old one goes first.
            buffer = self._buffers[0] = torch.empty(size, dtype=torch.uint8, device=self._card)
        carver, pairs = Carver(buffer), []

        def place(part: Tensor) -> Tensor:
            pairs.append((carver.like(part), part))
            return pairs[-1][0]

        weights: list[Hook] = [(holder, name, rebuilt(weight, place)) for holder, name, weight in slots]
        # The kernels that have been issued so far may still read this buffer.
        is_free = torch.cuda.current_stream(self._card).record_event() if self._card.type == "cuda" else None
        return _Copy(block, weights, self._copier.submit(_copy, pairs, self._card, is_free))


@torch.no_grad()
def _copy(pairs: list[tuple[Tensor, Tensor]], card: torch.device, is_free: torch.Event | None) -> None:
    if is_free is None:
        for target, source in pairs:
            target.copy_(source)
        return
    with torch.cuda.device(card), torch.cuda.stream(stream := _copy_stream(card)):
        stream.wait_event(is_free)
        for target, source in pairs:
            target.copy_(source, non_blocking=True)
        stream.synchronize()


@functools.cache
def _copy_stream(card: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(card)
