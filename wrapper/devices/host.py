"""What the package asks of a device, and the answers of the CPU. A kind of card overrides them."""

import ctypes
import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

Mark = Any  # a point in a device's work, from `Platform.mark`


class Copy(NamedTuple):
    target: Tensor
    source: Tensor  # on the host
    is_locked: bool = False  # whether the source's pages are


class Copier:
    """For one thread, which copies from the host beside the device's other work."""

    def copy(self, copies: Sequence[Copy], after: Mark) -> None:
        """It begins once that work has reached `after`, and returns when it is done."""
        for target, source, _ in copies:
            target.copy_(source)


class Platform:
    """One rank's device."""

    is_card = False
    backend = "gloo"  # for the collectives of a model's tensors
    fastest_dtype = torch.float32

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        return "CPU"

    def libraries(self) -> list[str]:
        """Those that run it, with their versions."""
        return []

    def identity(self) -> str:
        """Ranks that give the same text share their device."""
        return str(os.sched_getaffinity(0))

    def rounding(self) -> str:
        """Ranks that give the same text round alike. It is empty if that cannot be said."""
        return f"{torch.__version__} on {torch.get_num_threads()} x {torch.backends.cpu.get_cpu_capability()}"

    def select(self) -> None:
        """Make this the calling thread's current device."""

    def selected(self) -> AbstractContextManager[object]:
        """The same for a while. A new thread starts on the machine's first card."""
        return nullcontext()

    def on_this_stream(self) -> AbstractContextManager[object]:
        """For another thread to enter, whose work then goes where the calling thread's does."""
        return nullcontext()

    # Memory, in bytes.

    def room(self) -> float:
        """What this process can still allocate."""
        return math.inf

    def capped(self, more: float) -> AbstractContextManager[object]:
        """While this lasts, torch runs out of memory rather than allocate `more` beyond what it has."""
        return nullcontext()

    def empty_cache(self) -> None:
        """Hand freed memory back."""
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep it, and seldom reuse it.

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    # Streams and events.

    def synchronize(self) -> None:
        """Wait for all of the device's work."""

    def mark(self) -> Mark:
        """The end of the work that this thread has issued so far. The host does not wait for it."""
        return time.perf_counter()

    def seconds_between(self, start: Mark, end: Mark) -> float:
        """The host waits for `end`."""
        return end - start

    def copier(self) -> Copier:
        return Copier()

    def lock_pages(self, memory: Tensor) -> bool:
        """Of these bytes on the host, so that the device reads them itself. Returns whether that was granted."""
        return False

    def unlock_pages(self, memory: Tensor) -> None:
        """Of bytes for which `lock_pages` was granted."""

    def finish(self) -> None:
        """End all work that process groups must outlive."""

    # Random numbers.

    def default_generators(self) -> list[torch.Generator]:
        """Those from which this rank draws when it is given none."""
        return [torch.default_generator]

    def forked_random_state(self) -> AbstractContextManager[object]:
        """Afterwards the `default_generators` are as they were."""
        return torch.random.fork_rng([])

    # Kernels.

    def exact_fp32(self) -> AbstractContextManager[object]:
        """While this lasts, no kernel rounds fp32 to fewer bits."""
        return nullcontext()

    def attend_with_log_sum(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """Of (batch, heads, tokens, head_dim): the output, and the log-sum-exp (batch, heads, queries)."""
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(query, key, value, attn_mask=bias, scale=scale)

    def convolution_workspace(self, maps: Tensor, weight: Tensor, output: Tensor) -> int:
        """The libraries copy a convolution's input and output to a layout of their own."""
        return maps.nbytes + output.nbytes

    # Collectives.

    def prepare_backend(self) -> None:
        """Before the first process group is made."""

    def advice_for_transfers(self, error: str) -> str:
        """For a first transfer that has raised `error` or, if that is empty, has stalled or arrived damaged."""
        return "Between nodes, name the same network in GLOO_SOCKET_IFNAME on each."
