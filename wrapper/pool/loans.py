"""Reading a large result straight from a rank's memory, which is several times quicker than a socket."""

import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .wire import Parts

LEAST_BYTES = 1 << 20
_PIECE_BYTES, _THREADS = 32 << 20, 4
_read_process = ctypes.CDLL(None).process_vm_readv
_read_process.restype = ctypes.c_ssize_t


def lend(parts: Parts) -> Parts:
    """Where the parts lie. They must stay there until the pool has answered."""
    return [pickle.dumps([(np.frombuffer(part, np.uint8).ctypes.data, len(part)) for part in parts])]


def borrow(pid: int, loan: Parts) -> Parts | None:
    """Copies of the parts, or None where a process may not read its children, as in some containers."""
    places = pickle.loads(loan[0])
    copies = [np.empty(size, np.uint8) for _, size in places]
    pieces = [
        (copy[start : start + _PIECE_BYTES], address + start)
        for copy, (address, size) in zip(copies, places, strict=True)
        for start in range(0, size, _PIECE_BYTES)
    ]
    with ThreadPoolExecutor(_THREADS) as threads:  # One core cannot fill the memory's bandwidth.
        is_whole = all(list(threads.map(lambda piece: _read(pid, *piece), pieces)))
    return [copy.data for copy in copies] if is_whole else None


def _read(pid: int, into: np.ndarray, address: int) -> bool:
    ours, theirs = ((ctypes.c_size_t * 2)(start, len(into)) for start in (into.ctypes.data, address))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return _read_process(pid, ours, one, theirs, one, no_flags) == len(into)
