"""Measuring the ranks: the link between them, how fast each computes, and how fast the host fills a card."""

import mmap
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ..costs import Link, levelled
from ..devices.current import platform
from ..devices.host import Copy, Platform
from .collectives import Group

_ENOUGH_SECONDS = 0.025  # A shorter burst may have been held up by the host, and a longer one holds up the user.
_LARGEST_BYTES = 16 << 20
_SMALLEST_BYTES = 1 << 20  # Less would fit into the buffers of a slow link, which would then seem fast.
_TINY_TRANSFERS = 8
_TRIES = 3
_COPIED_BYTES = 256 << 20  # more than most CPUs' caches hold
_SECONDS_TO_COMPARE, _SECONDS_TO_ESTIMATE = 0.1, 0.001  # of each try. A card's clock takes a while to rise.
_SMALLEST_SIDE, _LARGEST_SIDE = 256, 4096  # of the matrices
_SECONDS_FOR_A_PRODUCT = 0.0005  # A shorter one would time its launch.
_EFFICIENCY = 0.85  # of a model, whose norms and activations are slower than one large product

Gather = Callable[[Any], list[Any]]  # from this rank's value to every rank's


def measure_link(group: Group, gather: Gather) -> Link:
    """Time all-to-alls in `group`. Every rank that `gather` reaches must call this, and all get the same figures."""
    own, largest = platform(), _within_room(_LARGEST_BYTES, gather)

    def seconds_for(size: int, transfers: int) -> float:
        """Of one transfer in which each rank sends `size` bytes to each: the best try of the slowest rank."""
        route = group.route([1] * group.size, [1] * group.size)
        message = torch.zeros(group.size, size, dtype=torch.uint8, device=own.device)
        tries = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            for _ in range(transfers):
                route.run(message)
            own.synchronize()
            tries.append((time.perf_counter() - start) / transfers)
        return max(gather(min(tries)))

    latency = seconds_for(1, _TINY_TRANSFERS)
    buffer_bytes, bandwidth = _SMALLEST_BYTES, 0.0
    while True:
        size = buffer_bytes // group.size
        seconds = seconds_for(size, 1)
        # On a busy host the latency is noise, and may exceed the whole burst's time.
        bandwidth = max(bandwidth, size * (group.size - 1) / max(seconds - latency, seconds / 2))
        if seconds > _ENOUGH_SECONDS or 4 * buffer_bytes > largest:
            return Link(latency, bandwidth)
        buffer_bytes *= 4


def measure_speeds(gather: Gather) -> tuple[float, ...]:
    """Each rank's operations a second. Ranks that share a card or their cores are equal, whatever the noise says."""
    own = platform()
    places = gather(own.identity())
    seconds = _SECONDS_TO_COMPARE if own.is_card or len(set(places)) > 1 else _SECONDS_TO_ESTIMATE
    matrix = _matrix_to_time(own)

    def one_try() -> float:
        deadline, times = time.perf_counter() + seconds, list[float]()
        while not times or time.perf_counter() < deadline:
            times.append(_seconds_to_square(matrix, own))
        return _EFFICIENCY * 2 * len(matrix) ** 3 / statistics.mean(times)

    measured = list(zip(places, gather(statistics.median(one_try() for _ in range(_TRIES))), strict=True))
    return levelled([max(speed for other, speed in measured if other == place) for place in places])


def measure_host_bandwidth(gather: Gather) -> float:
    """Bytes a second to the slowest card, as streamed blocks go: from page-locked memory, while all ranks copy."""
    own, seconds = platform(), []
    piece = _within_room(_LARGEST_BYTES, gather)
    # A CPU rank has no slot, and a small card holds no large model.
    size = piece if piece < _LARGEST_BYTES or not own.is_card else _COPIED_BYTES
    source = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8).fill_(1)
    target, copier = torch.empty(piece, dtype=torch.uint8, device=own.device), own.copier()
    is_locked = own.lock_pages(source)
    try:
        for _ in range(_TRIES):
            gather(None)
            start = time.perf_counter()
            copier.copy([Copy(target, part, is_locked) for part in source.split(piece)], own.mark())
            seconds.append(time.perf_counter() - start)
            if max(gather(seconds[-1])) > 4 * _ENOUGH_SECONDS:
                break
    finally:
        if is_locked:
            own.unlock_pages(source)
    return min(gather(size / min(seconds)))


def _matrix_to_time(own: Platform) -> torch.Tensor:
    """One that keeps the device busy. Its numbers are not all alike, which would let a card run cooler and faster."""
    side = _SMALLEST_SIDE
    while True:
        matrix = torch.linspace(0, side**2, side**2, device=own.device).sin_().view(side, side).to(own.fastest_dtype)
        seconds = min(_seconds_to_square(matrix, own) for _ in range(_TRIES))
        if not own.is_card or seconds > _SECONDS_FOR_A_PRODUCT or side >= _LARGEST_SIDE:
            return matrix
        side *= 2


def _seconds_to_square(matrix: torch.Tensor, own: Platform) -> float:
    start = own.mark()
    torch.mm(matrix, matrix)
    return own.seconds_between(start, own.mark())


def _within_room(size: int, gather: Gather) -> int:
    """Of a buffer, so that measuring also works on a card that is nearly full."""
    return int(min(size, *gather(platform().room() / 4)))
