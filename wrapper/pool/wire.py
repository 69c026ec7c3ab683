"""The messages between a pool and its ranks."""

import enum
import io
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

Parts = Sequence[Any]  # a pickle, and the large buffers that it refers to
_HEADER = struct.Struct("!BI")  # the kind, and the number of parts


class Kind(enum.IntEnum):
    TASK = enum.auto()
    CANCEL = enum.auto()
    STOP = enum.auto()
    FREE = enum.auto()  # what was lent
    SEND = enum.auto()  # it instead
    EVENT = enum.auto()  # From here on, they come from a rank.
    RESULT = enum.auto()
    LOAN = enum.auto()  # of a result
    FAILURE = enum.auto()


class Closed(ConnectionError):
    """The other end has gone between two writes."""


def send(connection: socket.socket, kind: Kind, parts: Parts = ()) -> None:
    sizes = struct.pack(f"!{len(parts)}Q", *map(len, parts))
    connection.sendall(_HEADER.pack(kind, len(parts)) + sizes)
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket) -> tuple[Kind, Parts]:
    """Raises ConnectionError when the other end has gone."""
    kind, count = _HEADER.unpack(read(connection, _HEADER.size))
    return Kind(kind), [read(connection, size) for size in struct.unpack(f"!{count}Q", read(connection, 8 * count))]


def read(connection: socket.socket, size: int) -> memoryview:
    """Straight into the memory in which an array will stay."""
    whole = rest = np.empty(size, np.uint8).data
    while len(rest):
        if not (count := connection.recv_into(rest)):
            raise Closed("The connection was closed.")
        rest = rest[count:]
    return whole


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
            numbers = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return _tensor, (numbers, value.dtype, tuple(value.shape))
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            # A video's channels come last only in name, and putting them there would be a slow copy.
            order = np.argsort(value.strides, kind="stable")[::-1]
            return np.transpose, (np.ascontiguousarray(value.transpose(order)), np.argsort(order).tolist())
        return super().reducer_override(value)


def _tensor(numbers: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(numbers).view(dtype).view(shape) if numbers.size else torch.empty(shape, dtype=dtype)
