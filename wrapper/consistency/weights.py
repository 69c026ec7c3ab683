"""What the ranks compare of weights: a sample in each call, and sums over all numbers of one that may have changed."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..compat import inner_tensor, version_of
from ..distributed.agreement import Evidence, digest_of

SAMPLE_SIZE = 8  # numbers of each weight, evenly spaced from its first to its last
_PARTS = 128  # of a weight, each of which is summed. With fewer, one row would be lost in its part's rounding.
_LEAST_TOLERANCE = 1e-5
_Stamp = tuple[str, int, int]  # a weight's name, its id and its version


class WeightSample(Evidence):
    """A few numbers of each weight. Those of shards and of weights that are offloaded to the meta device are NaN."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.names = list(weights)
        self.dtypes = sorted(map(str, {weight.dtype for weight in weights.values()}))
        self.samples, self.tolerances = _sample(list(weights.values()))
        self.digest = digest_of(pickle.dumps((" ".join(self.names), self.dtypes, self.samples)))

    def difference(self, other: "WeightSample") -> tuple[str, str] | None:  # type: ignore[override]
        if self.dtypes != other.dtypes:
            return f"weights in {', '.join(self.dtypes)}", ", ".join(other.dtypes)
        if self.names != other.names:
            return f"{len(self.names)} weights", f"{len(other.names)}, or others"
        if (name := self.first_unlike(self.samples, other.samples, other)) is None:
            return None
        ours, theirs = (each.samples[self.names.index(name)] for each in (self, other))
        column = np.abs(ours - theirs).argmax()
        return f"{ours[column]:.6g} in {name}", f"{theirs[column]:.6g}"

    def first_unlike(self, ours: np.ndarray, theirs: np.ndarray, other: "WeightSample") -> str | None:
        """The name of a weight whose rows of these differ by more than its rounding."""
        # Fusing a LoRA on different cards may round differently. NaN, for what a rank cannot read, compares as equal.
        allowed = np.maximum(self.tolerances, other.tolerances) * np.abs(ours).max(1, initial=0)
        unlike = np.flatnonzero(np.abs(ours - theirs).max(1, initial=0) > allowed)
        return self.names[unlike[0]] if len(unlike) else None


class _Summed(NamedTuple):
    stamps: list[_Stamp]
    samples: bytes  # They show an edit through `.data`, which leaves the version as it was.
    sums: np.ndarray
    digest: str


_summed: WeakKeyDictionary[nn.Module, _Summed] = WeakKeyDictionary()


def sums_of(model: nn.Module, weights: Mapping[str, Tensor], samples: np.ndarray) -> tuple[np.ndarray, str]:
    """(weights, parts), and their digest. A weight is read again only if it may have changed."""
    stamps = [(name, id(weight), version_of(weight)) for name, weight in weights.items()]
    last = _summed.get(model)
    if last is None or (last.stamps, last.samples) != (stamps, samples.tobytes()):
        known = dict(zip(_keys(last.stamps, last.samples), last.sums, strict=True)) if last else {}
        keys = _keys(stamps, samples.tobytes())
        rows = [
            known[key] if key in known else _sums(weight) for key, weight in zip(keys, weights.values(), strict=True)
        ]
        sums = np.array(rows).reshape(-1, _PARTS)
        last = _summed[model] = _Summed(stamps, samples.tobytes(), sums, digest_of(sums.tobytes()))
    return last.sums, last.digest


def _keys(stamps: list[_Stamp], samples: bytes) -> list[tuple[_Stamp, bytes]]:
    size = SAMPLE_SIZE * np.float32().itemsize
    return [(stamp, samples[index * size : (index + 1) * size]) for index, stamp in enumerate(stamps)]


@torch.no_grad()
def _sums(weight: Tensor) -> np.ndarray:
    """NaN for shards and quantised weights, and for those on the meta device."""
    is_plain = type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point() and weight.itemsize > 1
    if weight.is_meta or not is_plain:
        return np.full(_PARTS, np.nan, np.float32)
    width, left_over = divmod(weight.numel(), _PARTS)
    even, rest = weight.flatten().split([_PARTS * width, left_over])
    sums = even.view(_PARTS, width).sum(1)  # In its own dtype, since a wider one would copy it.
    sums[:left_over] += rest
    return sums.float().cpu().numpy()


@torch.no_grad()
def _sample(weights: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """(weights, SAMPLE_SIZE) numbers, and each weight's rounding. One copy leaves the card for each dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, weight in enumerate(weights):
        if type(weight) is not nn.Parameter:
            if isinstance(weight, DTensor):  # Each rank has other rows.
                continue
            weight = inner_tensor(weight)
        if count := weight.numel():  # Of fewer numbers than a sample has, it takes the first.
            part = weight.contiguous().as_strided((SAMPLE_SIZE,), ((count - 1) // (SAMPLE_SIZE - 1),))
            groups[weight.device, weight.dtype][index] = part

    samples = np.full((len(weights), SAMPLE_SIZE), np.nan, np.float32)
    tolerances = np.full(len(weights), _LEAST_TOLERANCE, np.float32)
    for (device, dtype), parts in groups.items():
        if device.type == "meta" or dtype.is_complex:
            continue
        samples[list(parts)] = torch.cat(list(parts.values())).float().view(-1, SAMPLE_SIZE).cpu().numpy()
        if dtype.is_floating_point:
            tolerances[list(parts)] = max(_LEAST_TOLERANCE, torch.finfo(dtype).eps)
    return samples, tolerances
