"""Weights that the ranks of a machine make once, and all map.

They lie in a memfd, which needs no /dev/shm and goes with its last holder, however that ends. Each rank maps it
copy-on-write, so an edit stays its own. Ranks need not come together: a lock on each weight says who is making it, and
a flag says that it is done.
"""

import fcntl
import hashlib
import mmap
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from .tensors import Carver, aligned, plain_parts, rebuilt

_WRITTEN_AT_ONCE = 1 << 20  # numbers, so that a cast never holds a whole weight


def shared_tensors(identity: str, forms: Mapping[str, Tensor], make: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Tensors like `forms`, with the values that `make` gives for their names, which are cast as they are written.

    `identity` must name all that decides those values.
    """
    if not forms:
        return {}
    names, starts = list(forms), [aligned(len(forms))]  # The flags come first.
    for form in forms.values():
        starts.append(starts[-1] + sum(aligned(part.nbytes) for part in plain_parts(form)))
    file = _open_together(hashlib.sha256(f"{identity} {names} {starts}".encode()).hexdigest()[:32], starts[-1])
    mapping = mmap.mmap(file, starts[-1], mmap.MAP_PRIVATE)
    weakref.finalize(mapping, os.close, file)  # Until then, a rank that comes later finds it here.
    for flags in (fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_EX):  # What no other rank is making, and then the rest.
        for index, name in enumerate(names):
            try:
                fcntl.lockf(file, flags, 1, index)
            except BlockingIOError:
                continue
            try:
                if os.pread(file, 1, index) == b"\0":
                    _write(file, starts[index], forms[name], make(name))
                    os.pwrite(file, b"\1", index)
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, index)
    carver = Carver(torch.frombuffer(mapping, dtype=torch.uint8), starts[0])
    return {name: rebuilt(form, lambda part: carver.like(part.contiguous())) for name, form in forms.items()}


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
    name = f"dit-wrapper-{key}"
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
