"""Measuring the link between the ranks of a group."""

import time

import torch
import torch.distributed as dist

from ..costs import Link
from .aborts import wait_on_host
from .collectives import Group

_ENOUGH_SECONDS = 0.025  # A shorter burst may have been held up by the host, and a longer one holds up the user.
_LARGEST_BYTES = 16 << 20
_SMALLEST_BYTES = 1 << 20  # Less would fit into the buffers of a slow link, which would then seem fast.
_TINY_TRANSFERS = 8
_TRIES = 3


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
            if device.type == "cuda":
                torch.cuda.synchronize(device)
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
