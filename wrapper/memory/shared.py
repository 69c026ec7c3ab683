"""Weights that the ranks of a machine make once, and all map.

They lie in a memfd, which needs no /dev/shm and goes with its last holder, however that ends. Each rank maps it
copy-on-write, so an edit stays its own. Ranks need not come together: a lock on each weight says who is making it, and
a flag says that it is done.
"""

import fcntl
import hashlib
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from .pages import Origin
from .tensors import Carver, aligned, plain_parts, rebuilt

_WRITTEN_AT_ONCE = 1 << 20  # numbers, so that a cast never holds a whole weight


_NAME = "dit-wrapper-weights"
_open: dict[int, int] = {}  # the inode of each descriptor


def shared_tensors(
    identity: str, forms: Mapping[str, Tensor], making: Callable[[str], AbstractContextManager[Tensor]]
) -> dict[str, Tensor]:
    """Tensors like `forms`, with the values that `making` lends for their names, which are cast as they are written.

    `identity` must name all that decides those values.
    """
    if not forms:
        return {}
    names, starts = list(forms), [aligned(len(forms))]  # The flags come first.
    for form in forms.values():
        starts.append(starts[-1] + sum(aligned(part.nbytes) for part in plain_parts(form)))
    file = _open_together(hashlib.sha256(f"{identity} {names} {starts}".encode()).hexdigest()[:32], starts[-1])
    mapping, _open[file] = _mapped(file, shared=False), os.fstat(file).st_ino
    weakref.finalize(mapping.untyped_storage(), _close, file)  # Until then, a rank that comes later finds it here.
    for flags in (fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_EX):  # What no other rank is making, and then the rest.
        for index, name in enumerate(names):
            try:
                fcntl.lockf(file, flags, 1, index)
            except BlockingIOError:
                continue
            try:
                if os.pread(file, 1, index) == b"\0":
                    with making(name) as weight:
                        _write(file, starts[index], forms[name], weight)
                    os.pwrite(file, b"\1", index)
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, index)
    carver = Carver(mapping, starts[0])
    return {name: rebuilt(form, lambda part: carver.like(part.contiguous())) for name, form in forms.items()}


def is_shared(origin: Origin) -> bool:
    return origin.path.startswith(f"/memfd:{_NAME}") and origin.inode in _open.values()


def common_bytes(origin: Origin) -> Tensor:
    """All of the memory in which one that `is_shared` lies, and not copy-on-write, so that it can be page-locked."""
    return _mapped(next(file for file, inode in _open.items() if inode == origin.inode), shared=True)


def _mapped(file: int, shared: bool) -> Tensor:
    """Python's own mmap would hold another descriptor."""
    return torch.from_file(f"/proc/self/fd/{file}", shared, os.fstat(file).st_size, dtype=torch.uint8, device="cpu")


def _close(file: int) -> None:
    del _open[file]
    os.close(file)


def _write(file: int, offset: int, form: Tensor, weight: Tensor) -> None:
    for like, part in zip(plain_parts(form), plain_parts(weight), strict=True):
        assert like.shape == part.shape
        place = offset
        for piece in part.reshape(-1).split(_WRITTEN_AT_ONCE):
            data = piece.to("cpu", like.dtype).view(torch.uint8).numpy().data
            while data:
                written = os.pwrite(file, data, place)
                data, place = data[written:], place + written
        offset += aligned(like.nbytes)


def _open_together(key: str, size: int) -> int:
    """The first rank to come says in the rendezvous store where its memfd is, and the others open that."""
    name = f"{_NAME}-{key}"
    own = os.memfd_create(name)
    os.ftruncate(own, size)
    if not dist.is_initialized():
        return own
    # Ranks in different containers cannot open each other's files.
    machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")
    store, own_path, known = dist.group.WORLD.get_group_store(), f"/proc/{os.getpid()}/fd/{own}", ""  # type: ignore[union-attr]
    while (known := store.compare_set(f"{name} {machine}", known, own_path).decode()) != own_path:
        with suppress(OSError):  # Its holder has let it go, and we take its place.
            theirs = os.open(known, os.O_PATH)
            try:
                if os.readlink(f"/proc/self/fd/{theirs}").startswith(f"/memfd:{name}"):
                    found = os.open(f"/proc/self/fd/{theirs}", os.O_RDWR)
                    os.close(own)
                    return found
            finally:
                os.close(theirs)
    return own
