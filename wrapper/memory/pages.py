"""What the kernel knows of the pages beneath a tensor on the host."""

import bisect
import ctypes
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

# Of a page's entry in /proc/self/pagemap, from bit 61 on.
_FROM_A_FILE, _SWAPPED, _PRESENT = 1, 2, 4
# A line of /proc/self/maps, with its start, end, offset, inode and path.
_PRIVATE_MAPPING = re.compile(rb"^(\w+)-(\w+) ...p (\w+) \S+ ([1-9]\d*) *(.*)", re.MULTILINE)
_libc = ctypes.CDLL(None)


class Origin(NamedTuple):
    """Where mapped bytes lie in their file, which is the same for every process that maps it."""

    path: str
    inode: int
    offset: int
    size: int


class Mappings:
    """This process's private mappings of files, as they are now."""

    def __init__(self) -> None:
        self._ranges = _PRIVATE_MAPPING.findall(Path("/proc/self/maps").read_bytes())

    def origins_of(self, tensors: Sequence[Tensor]) -> list[Origin | None]:
        """None for one that is not mapped, or that this process has written to since."""
        try:
            pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        except OSError:  # Sandboxes such as gVisor have none.
            return [None] * len(tensors)
        try:
            return [self._origin_of(tensor, pagemap) for tensor in tensors]
        finally:
            os.close(pagemap)

    def _origin_of(self, tensor: Tensor, pagemap: int) -> Origin | None:
        address, size = tensor.data_ptr(), tensor.nbytes
        index = bisect.bisect_right(self._ranges, address, key=lambda each: int(each[0], 16)) - 1
        if index < 0 or not size or not tensor.is_contiguous() or address + size > int(self._ranges[index][1], 16):
            return None
        first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
        flags = np.frombuffer(os.pread(pagemap, 8 * (last - first + 1), 8 * first), np.uint64) >> np.uint64(61)
        if ((flags == _PRESENT) | (flags == _SWAPPED)).any():  # A page that was written to is no longer the file's.
            return None
        start, _, offset, inode, path = self._ranges[index]
        return Origin(os.fsdecode(path), int(inode), int(offset, 16) + address - int(start, 16), size)


def drop_pages(tensor: Tensor) -> None:
    """Of one that has an `Origin`. They no longer count as this process's memory, and are read again if need be."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    if (size := (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
