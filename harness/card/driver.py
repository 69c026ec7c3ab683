"""The functions that `torch.cuda` expects of a CUDA build, and what tests may ask of the simulated cards."""

import json
import os
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from harness import card

_extension = torch.ops.simulated_card


def install():
    from harness.card import attention, nccl

    torch.ops.load_library(card.library())
    _extension.register_kernels()
    read_settings()
    torch.version.cuda, torch._C._has_cuda = "13.0", True
    vars(torch._C).update(_BINDINGS)
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(
            cudaMemGetInfo=lambda index: (_extension.free_memory(index), card.settings().size),
            cudaHostRegister=lambda start, size, _: (
                not (card.settings().can_lock and _extension.lock_pages(start, size))
            ),
            cudaHostUnregister=lambda start: not _extension.unlock_pages(start),
        ),
        _device_count_nvml=lambda: card.settings().count,
        _get_device_properties=_properties,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # The compiler needs two functions.
        default_generators=_DefaultGenerators(),
        is_current_stream_capturing=lambda: False,
    )
    for module in (torch.cuda, torch.cuda.streams):
        module.Stream, module.Event = Stream, Event
    _allow_storages()
    attention.install()
    nccl.install()


def read_settings():
    """Again, for a process that was forked and has other variables."""
    cards = card.settings()
    _extension.configure(cards.count * cards.is_usable, cards.size, cards.flops, cards.pageable_rate, cards.locked_rate)
    torch.cuda._cached_device_count = None


@contextmanager
def changed(**settings):
    """This process's cards, with other `Cards` settings for a while."""
    before = os.environ[card.VARIABLE]
    os.environ[card.VARIABLE] = json.dumps(card.settings()._replace(**settings)._asdict())
    read_settings()
    try:
        yield
    finally:
        os.environ[card.VARIABLE] = before
        read_settings()


@contextmanager
def counting():
    """Afterwards it has `synchronisations` and `allocations`, and the bytes `pageable_to_card`, `locked_to_card` and
    `to_host`."""
    counts, before = SimpleNamespace(), _extension.counts()
    yield counts
    vars(counts).update({name: count - before[name] for name, count in _extension.counts().items()})


def counts():
    """Those of `counting`, since the process began."""
    return SimpleNamespace(**_extension.counts())


def opened_cards():
    """Those that this process has touched. On a real one, that alone takes hundreds of megabytes."""
    return _extension.contexts()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **known):
        if known:
            return super().__new__(cls, **known)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


class _DefaultGenerators:
    def __getitem__(self, index):
        return _extension.default_generator(range(len(self))[index])

    def __len__(self):
        return torch.cuda.device_count()


def _initialise():
    if not card.settings().is_usable:
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")


def _properties(index):
    cards = card.settings()
    return SimpleNamespace(
        name="Simulated card",
        uuid=f"simulated-{index}",
        major=cards.capability,
        minor=0,
        total_memory=cards.size,
        multi_processor_count=128,
        gcnArchName="",
    )


def _exchange_device(index):
    return -1 if index < 0 else torch._C._accelerator_exchangeDevice(index)


def _current_stream(index):
    stream = torch._C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _allow_storages():
    """torch makes and resizes a card's storages with code that only its CUDA builds have."""
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def new_anywhere(cls, *args, device=None, **kwargs):
        if device is None:
            return new(cls, *args, **kwargs)
        if torch.device(device).type != "cuda":
            return new(cls, *args, device=device, **kwargs)
        with torch._C._DisableTorchDispatch():
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_anywhere(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        with torch._C._DisableTorchDispatch():
            _extension.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new_anywhere), resize_anywhere


_BINDINGS = {
    "_cuda_init": _initialise,
    "_cuda_getArchFlags": lambda: None,
    "_cuda_getDeviceCount": lambda: card.settings().count * card.settings().is_usable,
    "_cuda_getDevice": torch._C._accelerator_getDeviceIndex,
    "_cuda_setDevice": torch._C._accelerator_setDeviceIndex,
    "_cuda_synchronize": lambda: torch._C._accelerator_synchronizeDevice(torch.cuda.current_device()),
    "_cuda_getCurrentStream": _current_stream,
    "_cuda_getCurrentRawStream": lambda index: _current_stream(index)[0],
    "_cuda_getDefaultStream": lambda index: (0, *_current_stream(index)[1:]),
    "_cuda_setStream": lambda **known: torch._C._accelerator_setStream(torch.Stream(**known)),
    "_cuda_emptyCache": torch._C._accelerator_emptyCache,
    "_cuda_memoryStats": torch._C._accelerator_getDeviceStats,
    "_cuda_resetPeakMemoryStats": torch._C._accelerator_resetPeakStats,
    "_cuda_setMemoryFraction": lambda fraction, index: _extension.set_memory_fraction(fraction, index),
    "_cuda_getMemoryFraction": lambda index: _extension.memory_fraction(index),
    "_cuda_clearCublasWorkspaces": lambda: None,
    "_nccl_version": lambda: 2 << 32 | 28 << 16,
    "_nccl_version_suffix": bytes,
    # The compiler imports these with its code for CUDA graphs, which cannot run here.
    "_cuda_CUDAAllocator_AllocatorState": object,
    "_set_cached_tensors_enabled": lambda _: None,
}
