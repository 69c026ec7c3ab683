"""NVIDIA's cards, and AMD's, which torch's ROCm builds also call `cuda`."""

import functools
import gc
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor

from . import transport
from .host import Copier, Copy, Mark, Platform

_RING_BUFFERS, _RING_BYTES = 4, 8 << 20
_WITHOUT_HALF_CONV3D = range(90800, 91500)  # cuDNN's releases, whose kernels for it torch avoids


class Cuda(Platform):
    """Making one opens no card."""

    is_card = True
    backend = "nccl"
    fastest_dtype = torch.float16

    def name(self) -> str:
        properties = torch.cuda.get_device_properties(self.device)
        return f"{properties.name} ({properties.total_memory / 2**30:.3g} GiB)"

    def libraries(self) -> list[str]:
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        collectives = ".".join(map(str, torch.cuda.nccl.version()))
        return [toolkit, f"cuDNN {torch.backends.cudnn.version()}", f"NCCL {collectives}"]

    def identity(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def rounding(self) -> str:
        # A process that picks kernels by timing them may pick others than its partner.
        is_tuned = torch.backends.cudnn.benchmark or bool(torch._dynamo.utils.counters["inductor"])
        return "" if is_tuned else f"{super().rounding()} and {torch.cuda.get_device_name(self.device)}"

    def select(self) -> None:
        torch.accelerator.set_device_index(self.device)

    def selected(self) -> AbstractContextManager[object]:
        return torch.accelerator.device_index(self.device.index)

    def on_this_stream(self) -> AbstractContextManager[object]:
        return self.on_stream(torch.cuda.current_stream(self.device))

    def room(self) -> float:
        self.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return min(free, allowed - torch.accelerator.memory_reserved(self.device))

    @contextmanager
    def capped(self, more: float) -> Iterator[None]:
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        total = torch.cuda.get_device_properties(self.device).total_memory
        allowed = max(0, torch.accelerator.memory_allocated(self.device) + more)
        torch.cuda.set_per_process_memory_fraction(min(before, allowed / total), self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    def empty_cache(self) -> None:
        with self.selected():
            torch.accelerator.empty_cache()

    def reset_peak(self) -> None:
        torch.accelerator.reset_peak_memory_stats(self.device)

    def peak(self) -> int:
        return torch.accelerator.max_memory_allocated(self.device)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def mark(self) -> Mark:
        event = torch.Event(self.device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    def seconds_between(self, start: Mark, end: Mark) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def copier(self) -> Copier:
        return _StreamCopier(self)

    def lock_pages(self, memory: Tensor) -> bool:
        with self.selected():
            if not int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
                return True
            with suppress(RuntimeError):  # A refusal leaves an error, which the next kernel's launch takes away.
                torch.ones(1, device=self.device)
        return False

    def unlock_pages(self, memory: Tensor) -> None:
        with self.selected():
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())

    def finish(self) -> None:
        # Destroying a group that a CUDA graph has captured hangs. With no graph, a reset would import the compiler,
        # which takes seconds, and raises once Python has begun to end.
        if "torch._inductor.cudagraph_trees" in sys.modules:
            torch.compiler.reset()
            gc.collect()
        self.synchronize()

    def default_generators(self) -> list[torch.Generator]:
        torch.cuda.init()  # It makes the cards' generators.
        return [torch.default_generator, torch.cuda.default_generators[self.device.index]]

    def forked_random_state(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng([self.device], device_type="cuda")

    @contextmanager
    def exact_fp32(self) -> Iterator[None]:
        before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
        try:
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = before

    def attend_with_log_sum(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        request = torch.backends.cuda.SDPAParams(query, key, value, bias, 0.0, False, False)
        if bias is None and self._prefers_cudnn() and torch.backends.cuda.can_use_cudnn_attention(request):
            output, log_sum, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                query, key, value, None, compute_log_sumexp=True, scale=scale
            )
            return output, log_sum.reshape(query.shape[:3])  # It has a fourth axis of length 1.
        if query.shape[-1] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(request):
            return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[:2]
        bias = None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
        output, log_sum, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, compute_log_sumexp=True, scale=scale
        )
        return output, log_sum[..., : query.shape[2]]  # This kernel pads its log-sum-exp.

    def convolution_workspace(self, maps: Tensor, weight: Tensor, output: Tensor) -> int:
        taps = weight.shape[2:].numel()
        if weight.ndim == 5 and weight.itemsize == 2 and taps > 1 and _avoids_cudnn_for_half_conv3d():
            # torch's own kernel lays out, for one sample at a time, the inputs of every output pixel.
            return weight.shape[1] * taps * output.shape[2:].numel() * weight.itemsize
        return super().convolution_workspace(maps, weight, output)

    def prepare_backend(self) -> None:
        transport.prepare()

    def advice_for_transfers(self, error: str) -> str:
        return transport.advice_for(error)

    @contextmanager
    def on_stream(self, stream: torch.cuda.Stream) -> Iterator[None]:
        with self.selected(), torch.cuda.stream(stream):
            yield

    def _prefers_cudnn(self) -> bool:
        """As torch does: on Hopper and on Blackwell's data-centre cards. AMD numbers some of its cards alike."""
        return not torch.version.hip and torch.cuda.get_device_capability(self.device)[0] in (9, 10)


class _StreamCopier(Copier):
    """Pageable memory passes through a small ring of locked buffers. The driver's own way can stall other threads."""

    def __init__(self, card: Cuda) -> None:
        self._card = card
        self._ring: deque[tuple[Tensor, Mark]] = deque()  # each buffer, and when it has been read

    def copy(self, copies: Sequence[Copy], after: Mark) -> None:
        with self._card.on_stream(self._stream):
            after.wait(self._stream)
            for target, source, is_locked in copies:
                if is_locked or not (source.is_contiguous() and target.is_contiguous()):
                    target.copy_(source, non_blocking=True)
                else:
                    self._through_the_ring(*(each.reshape(-1).view(torch.uint8) for each in (target, source)))
            self._stream.synchronize()

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._card.device)

    def _through_the_ring(self, target: Tensor, source: Tensor) -> None:
        for into, piece in zip(target.split(_RING_BYTES), source.split(_RING_BYTES), strict=True):
            if len(self._ring) < _RING_BUFFERS:
                buffer = torch.empty(_RING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:
                buffer, is_read = self._ring.popleft()
                is_read.synchronize()
            into.copy_(buffer[: len(piece)].copy_(piece), non_blocking=True)
            self._ring.append((buffer, self._card.mark()))


def _avoids_cudnn_for_half_conv3d() -> bool:
    if torch.version.hip:
        return False
    return torch.__version__ < "2.9.1" or torch.backends.cudnn.version() in _WITHOUT_HALF_CONV3D
