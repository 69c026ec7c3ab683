"""The messages between a pool and its ranks, over multiprocessing's framed and authenticated connections."""

import enum
import io
import itertools
import os
import pickle
import socket
import struct
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

Parts = Sequence[Any]  # a pickle, and the large buffers that it refers to

LOST = (OSError, EOFError)  # what a channel raises when its other end has gone
_PIECE_BYTES = 1 << 20  # On one machine, a message of more than this goes through shared memory.
_ALIGNMENT = 64


class Kind(enum.IntEnum):
    TASK = enum.auto()
    CANCEL = enum.auto()
    STOP = enum.auto()  # with the reason, if it is an error
    HELLO = enum.auto()  # From here on, they come from a rank.
    EVENT = enum.auto()
    RESULT = enum.auto()
    FAILURE = enum.auto()


class Channel:
    """Nothing is unpickled before both ends have shown that they know the key."""

    def __init__(self, connected: socket.socket, key: bytes, is_host: bool, patience: int = 0) -> None:
        """`patience` is the seconds for which a read or a write may stall, and 0 is for ever."""
        connected.setblocking(True)
        self._is_local = connected.family == socket.AF_UNIX
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", patience, 0))
        if not self._is_local:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._connection = Connection(connected.detach())
        for step in (deliver_challenge, answer_challenge)[:: 1 if is_host else -1]:
            step(self._connection, key)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def hang_up(self) -> None:
        """Have the next read fail, at both ends."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    def send(self, kind: Kind, parts: Parts = ()) -> None:
        sizes = [len(part) for part in parts]
        self._connection.send((int(kind), sizes))
        if self._is_local and sum(sizes) > _PIECE_BYTES:
            return self._share(parts, _offsets(sizes))
        for part in parts:
            for start in range(0, len(part), _PIECE_BYTES):
                self._connection.send_bytes(part[start : start + _PIECE_BYTES])

    def receive(self) -> tuple[Kind, Parts]:
        """The parts lie where their arrays will stay."""
        kind, sizes = self._connection.recv()
        if self._is_local and sum(sizes) > _PIECE_BYTES:
            return Kind(kind), self._map(sizes, _offsets(sizes))
        parts = [np.empty(size, np.uint8).data for size in sizes]
        for part in parts:
            for start in range(0, len(part), _PIECE_BYTES):
                self._connection.recv_bytes_into(part, start)
        return Kind(kind), parts

    def _share(self, parts: Parts, offsets: list[int]) -> None:
        """A memfd needs no room in /dev/shm, and goes with its last holder, however that ends."""
        with open(os.memfd_create("dit-wrapper"), "r+b") as file:
            file.truncate(offsets[-1])
            for part, offset in zip(parts, offsets, strict=False):
                file.seek(offset)
                file.write(part)  # A mapping would fault on each page, and have it zeroed first.
            file.flush()
            send_handle(self._connection, file.fileno(), 0)

    def _map(self, sizes: list[int], offsets: list[int]) -> Parts:
        with open(recv_handle(self._connection), "rb") as file:
            memory = _mapped(file.fileno(), offsets[-1])
        return [memory[offset : offset + size].data for offset, size in zip(offsets, sizes, strict=False)]


def _offsets(sizes: list[int]) -> list[int]:
    """Where each part starts in shared memory, and where the last one ends."""
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _mapped(descriptor: int, size: int) -> np.ndarray:
    """Python's own mmap would hold a descriptor for as long as the caller keeps the result."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", False, size, dtype=torch.uint8, device="cpu").numpy()


def on_disk(parts: Parts) -> Parts:
    """For a message that is kept long. Large parts then take no memory until they are read."""

    def stored(part: Any) -> Any:
        with tempfile.TemporaryFile() as file:
            file.write(part)
            file.flush()
            return _mapped(file.fileno(), len(part)).data

    return [stored(part) if len(part) > _PIECE_BYTES else part for part in parts]


def pack(value: object, *, copy: bool = False) -> Parts:
    """Unless `copy`, arrays and tensors are sent from where they lie, and must not change until then."""
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, protocol=5, buffer_callback=None if copy else buffers.append).dump(value)
    return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]


def unpack(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class _Pickler(cloudpickle.Pickler):
    """cloudpickle takes the functions of a script or a notebook with it. Tensors arrive on the CPU."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
            numbers = flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy()  # One number may have any stride.
            return _tensor, (numbers, value.dtype, tuple(value.shape))
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            # A video's channels come last only in name, and putting them there would be a slow copy.
            order = np.argsort(value.strides, kind="stable")[::-1]
            return np.transpose, (np.ascontiguousarray(value.transpose(order)), np.argsort(order).tolist())
        return super().reducer_override(value)


def _tensor(numbers: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(numbers).view(dtype).view(shape) if numbers.size else torch.empty(shape, dtype=dtype)
