"""Reading a large result straight from a rank's memory, which takes a sixth of a socket's time."""

import ctypes
import pickle

import numpy as np

from .wire import Parts

LEAST_BYTES = 1 << 20
_read_process = ctypes.CDLL(None).process_vm_readv
_read_process.restype = ctypes.c_ssize_t


def lend(parts: Parts) -> Parts:
    """Where the parts lie. They must stay there until the pool has answered."""
    return [pickle.dumps([(np.frombuffer(part, np.uint8).ctypes.data, len(part)) for part in parts])]


def borrow(pid: int, loan: Parts) -> Parts | None:
    """Copies of the parts, or None where a process may not read its children, as in some containers."""
    parts = []
    for address, size in pickle.loads(loan[0]):
        copy, done = np.empty(size, np.uint8), 0
        while done < size:  # One call reads at most 2 GiB.
            ours, theirs = ((ctypes.c_size_t * 2)(start + done, size - done) for start in (copy.ctypes.data, address))
            one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
            if (count := _read_process(pid, ours, one, theirs, one, no_flags)) <= 0:
                return None
            done += count
        parts.append(copy.data)
    return parts
