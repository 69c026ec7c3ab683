"""Sums over all of each weight, which show an edit of one row that a sample would miss."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..compat import version_of

_PARTS = 128  # of a weight. With fewer, one row would be lost in its part's rounding.
_Stamp = tuple[int, int, bytes]  # a tensor's id, its version, and a sample of it
_known: WeakKeyDictionary[nn.Module, dict[str, tuple[_Stamp, np.ndarray]]] = WeakKeyDictionary()


def sums_of(model: nn.Module, weights: Mapping[str, Tensor], samples: np.ndarray) -> np.ndarray:
    """(weights, parts). A weight is read again only if it may have changed: an edit through `.data` has no version."""
    before, now = _known.get(model, {}), {}
    for (name, weight), sample in zip(weights.items(), samples, strict=True):
        stamp = id(weight), version_of(weight), sample.tobytes()
        now[name] = before[name] if name in before and before[name][0] == stamp else (stamp, _sums(weight))
    _known[model] = now
    return np.array([sums for _, sums in now.values()]).reshape(-1, _PARTS)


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
