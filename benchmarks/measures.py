"""Time and memory, as every benchmark measures them."""

import random
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

prepared = {}  # in a rank process: what to run for each contender


def seconds(contender):
    dist.barrier()
    start = time.perf_counter()
    prepared[contender]()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(time_on_ranks, contenders, rounds):
    """Each contender's fraction of the limit in every round. In "stock", every rank does all of the work."""
    times = {contender: [] for contender in contenders}
    for index in range(rounds):
        for contender in random.Random(index).sample(list(times), len(times)):
            each_rank = time_on_ranks(contender)
            times[contender].append(max(each_rank))
    return {
        contender: {
            "fractions": [limit / len(each_rank) / own for limit, own in zip(times["stock"], timings, strict=True)],
            "seconds": statistics.median(timings),
        }
        for contender, timings in times.items()
    }


# For ranks whose memory is measured: they then return freed tensors to the system at once.
PROMPT_FREEING = {"MALLOC_MMAP_THRESHOLD_": "65536"}
# For ranks that are timed: they keep what they free, as a card's allocator does, and fault no page in again.
KEEPING_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_ARENA_MAX": "1",
}


def peak_megabytes(function):
    """How far this process's resident memory rises while `function` runs."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    idle = megabytes("VmRSS")
    function()
    return megabytes("VmHWM") - idle
