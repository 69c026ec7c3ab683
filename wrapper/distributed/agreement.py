"""Checking that the ranks of a replica were asked for the same thing.

Ranks with different noise would give a plausible, wrong image, and ranks with different sizes would hang.
"""

import functools
import hashlib
import numbers
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import numpy as np
import PIL.Image
import torch
import torch.distributed as dist
from torch import Tensor

from ..devices.current import platform
from ..errors import DisagreementError
from .aborts import wait_on_host
from .mesh import Mesh

_Note = TypeVar("_Note")
_SKETCH_SIZE = 61  # A prime, so that the sketch's columns do not line up with a tensor's own axes.


class Evidence:
    """A value that knows how it differs from another rank's."""

    digest: str  # Two with the same digest are alike, and are not sent.

    def difference(self, other: "Evidence") -> tuple[str, str] | None:
        """What this one has and what the other has instead, or None if they are alike."""
        raise NotImplementedError


@overload
def check_agreement(values: Mapping[str, object], mesh: Mesh, remedy: str) -> list[None]: ...
@overload
def check_agreement(values: Mapping[str, object], mesh: Mesh, remedy: str, note: _Note) -> list[_Note]: ...
def check_agreement(values: Mapping[str, object], mesh: Mesh, remedy: str, note: Any = None) -> list[Any]:
    """Raise on every rank of `mesh` if any of them has different `values`. Returns each one's `note`, which may differ.

    Every check talks in the same way, so ranks that are at different ones raise too.
    """
    if mesh.cpu_group is None:
        return [note]
    own = {name: _fingerprint(value) for name, value in values.items()}
    # Nearly always they are the same to the last bit, and one number says so.
    digests = {name: value.digest if isinstance(value, Evidence) else value for name, value in own.items()}
    if len(set(mesh.all_gather_number(int(digest_of(pickle.dumps((digests, note))), 16)))) == 1:
        return [note] * mesh.size
    prints, notes = zip(*mesh.all_gather_object((own, note)), strict=True)
    ranks = dist.get_process_group_ranks(mesh.cpu_group)
    for rank, theirs in zip(ranks[1:], prints[1:], strict=True):
        if not prints[0].keys() & theirs.keys():
            raise DisagreementError(
                f"The ranks are at different places: rank {ranks[0]} checks `{next(iter(prints[0]))}` and rank {rank} "
                f"checks `{next(iter(theirs))}`. Make the same calls of the pipeline and its models on every rank."
            )
        for name in {**prints[0], **theirs}:
            if difference := _difference(prints[0].get(name), theirs.get(name)):
                raise DisagreementError(
                    f"The ranks disagree on `{name}`: rank {ranks[0]} has {difference[0]:.200} "
                    f"and rank {rank} has {difference[1]:.200}. {remedy}"
                )
    return list(notes)


def _difference(first: object, other: object) -> tuple[str, str] | None:
    if isinstance(first, Evidence) and isinstance(other, Evidence):
        return first.difference(other)
    if isinstance(first, dict) and isinstance(other, dict):
        for key in {**first, **other}:
            if difference := _difference(first.get(key), other.get(key)):
                return f"{key} = {difference[0]}", difference[1]
        return None
    return None if first == other else (repr(first), repr(other))


def random_state(generators: Sequence[torch.Generator] = ()) -> list[Tensor]:
    """The states of torch's global generators, on the CPU and on this rank's card, and of these."""
    return [generator.get_state() for generator in (*platform().default_generators(), *generators)]


def share_random_state(mesh: Mesh, generators: Sequence[torch.Generator] = ()) -> None:
    """Give every rank the `random_state` of the mesh's first rank."""
    if (cpu_group := mesh.cpu_group) is None:
        return
    states = random_state(generators)
    joined = torch.cat(states)
    wait_on_host(cpu_group.broadcast(joined, 0), cpu_group)
    set_random_state(joined.split([len(state) for state in states]), generators)


def set_random_state(states: Sequence[Tensor], generators: Sequence[torch.Generator] = ()) -> None:
    for generator, state in zip((*platform().default_generators(), *generators), states, strict=True):
        generator.set_state(state.clone())


@dataclass(frozen=True, eq=False)
class Projection:
    """A random projection of a floating-point tensor, which keeps distances.

    It stands in for a hash because embeddings that were computed on different cards differ by rounding.
    """

    description: str
    projection: np.ndarray
    eps: float  # of the tensor's dtype
    kernels: str  # Ranks that give the same text round alike. It is empty if that cannot be said.

    @staticmethod
    def of(description: str, projection: Tensor, dtype: torch.dtype) -> "Projection":
        return Projection(description, projection.cpu().numpy(), torch.finfo(dtype).eps, platform().rounding())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Projection) or other.description != self.description:
            return False
        # Even the same kernels may sum in another order, which changes the last bit of a few numbers.
        tolerance = self.eps / 16 if self.kernels and self.kernels == other.kernels else 2 * self.eps
        distance = np.linalg.norm(self.projection - other.projection)
        return bool(distance <= max(1e-5, tolerance) * np.linalg.norm(self.projection))

    def __repr__(self) -> str:
        return f"{self.description} with checksum {self.projection.sum():.6g}"


def _fingerprint(value: object) -> object:
    if isinstance(value, Tensor):
        return _fingerprint_tensor(value.detach())
    if isinstance(value, np.ndarray):
        return f"an array {value.shape} with hash {digest_of(value.tobytes())}"
    if isinstance(value, PIL.Image.Image):
        return f"an image {value.size} with hash {digest_of(value.tobytes())}"
    if isinstance(value, torch.Generator):
        state = digest_of(value.get_state().numpy().tobytes())
        return f"a {value.device.type} generator with seed {value.initial_seed()} in state {state}"
    if isinstance(value, Mapping):
        return {str(name): _fingerprint(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fingerprint(item) for item in value]
    if isinstance(value, numbers.Number) and value != value:
        return "NaN"
    if isinstance(value, numbers.Number | str | Evidence | Projection):
        return value
    return None  # Callbacks and the like may differ: often only one rank reports progress.


def _fingerprint_tensor(tensor: Tensor) -> str | Projection:
    description = f"a {tensor.dtype} tensor {tuple(tensor.shape)}"
    if not tensor.is_floating_point():
        return f"{description} with hash {digest_of(tensor.cpu().numpy().tobytes())}"
    return Projection.of(description, projection_of(tensor), tensor.dtype)


def projection_of(tensor: Tensor) -> Tensor:
    """A few numbers in fp32, on the tensor's device, that are about as far from another's as the tensors are."""
    rows = tensor.new_zeros(-(-tensor.numel() // _SKETCH_SIZE), _SKETCH_SIZE, dtype=torch.float32)
    rows.view(-1)[: tensor.numel()].view(tensor.shape).copy_(tensor)
    return rows.nan_to_num_(1.0, 2.0, -2.0).mul_(_sketch_weights(len(rows), rows.device)).sum(0)


@functools.lru_cache(16)
def _sketch_weights(rows: int, device: torch.device) -> Tensor:
    """They stay on the device, because a copy from the host would wait for the card."""
    weights = torch.randn(rows, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return weights.to(device)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
