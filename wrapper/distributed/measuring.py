"""Measuring the ranks: the link between them, how fast each computes, and how fast the host fills a card."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..costs import Link, levelled
from .aborts import wait_on_host
from .collectives import Group

_ENOUGH_SECONDS = 0.025  # A shorter burst may have been held up by the host, and a longer one holds up the user.
_LARGEST_BYTES = 16 << 20
_SMALLEST_BYTES = 1 << 20  # Less would fit into the buffers of a slow link, which would then seem fast.
_TINY_TRANSFERS = 8
_TRIES = 3
_COPIED_BYTES = 8 << 20
_SECONDS_TO_COMPARE, _SECONDS_TO_ESTIMATE = 0.1, 0.001  # of each try. A card's clock takes a while to rise.
_EFFICIENCY = 0.85  # of a model, whose norms and activations are slower than one large product

Gather = Callable[[Any], list[Any]]  # from this rank's value to every rank's


def measure_link(group: Group, device: torch.device, cpu_group: dist.ProcessGroup) -> Link:
    """Time all-to-alls in `group`. Every rank of `cpu_group` must call this, and all get the same figures."""

    def seconds_for(size: int, transfers: int) -> float:
        """Of one transfer in which each rank sends `size` bytes to each: the best try of the slowest rank."""
        route = group.route([1] * group.size, [1] * group.size)
        message = torch.zeros(group.size, size, dtype=torch.uint8, device=device)
        tries = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            for _ in range(transfers):
                route.run(message)
            _wait_for(device)
            tries.append((time.perf_counter() - start) / transfers)
        slowest = torch.tensor(min(tries), dtype=torch.float64, device="cpu")
        wait_on_host(cpu_group.allreduce(slowest, dist.ReduceOp.MAX), cpu_group)
        return slowest.item()

    latency = seconds_for(1, _TINY_TRANSFERS)
    buffer_bytes, bandwidth = _SMALLEST_BYTES, 0.0
    while True:
        size = buffer_bytes // group.size
        seconds = seconds_for(size, 1)
        # On a busy host the latency is noise, and may exceed the whole burst's time.
        bandwidth = max(bandwidth, size * (group.size - 1) / max(seconds - latency, seconds / 2))
        if seconds > _ENOUGH_SECONDS or buffer_bytes >= _LARGEST_BYTES:
            return Link(latency, bandwidth)
        buffer_bytes *= 4


def measure_speeds(device: torch.device, gather: Gather) -> tuple[float, ...]:
    """Each rank's operations a second. Ranks that share a card or their cores are equal, whatever the noise says."""
    is_card = device.type == "cuda"
    places = gather(str(torch.cuda.get_device_properties(device).uuid) if is_card else str(os.sched_getaffinity(0)))
    seconds = _SECONDS_TO_COMPARE if is_card or len(set(places)) > 1 else _SECONDS_TO_ESTIMATE
    side = 4096 if is_card else 256
    matrix = torch.linspace(0, side**2, side**2, device=device).sin_().view(side, side)
    matrix = matrix.half() if is_card else matrix

    def one_try() -> float:
        start, products = time.perf_counter(), 0
        while not products or time.perf_counter() - start < seconds:
            torch.mm(matrix, matrix)
            products += 1
            _wait_for(device)
        return _EFFICIENCY * products * 2 * side**3 / (time.perf_counter() - start)

    measured = list(zip(places, gather(statistics.median(one_try() for _ in range(_TRIES))), strict=True))
    return levelled([max(speed for other, speed in measured if other == place) for place in places])


def measure_host_bandwidth(device: torch.device, gather: Gather) -> float:
    """Bytes a second to the slowest card, while all ranks copy."""
    source, seconds = torch.ones(_COPIED_BYTES, dtype=torch.uint8, device="cpu"), []
    target = torch.empty_like(source, device=device)
    gather(None)
    for _ in range(_TRIES):
        start = time.perf_counter()
        target.copy_(source)
        _wait_for(device)
        seconds.append(time.perf_counter() - start)
    return min(gather(_COPIED_BYTES / min(seconds)))


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
