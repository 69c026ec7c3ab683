"""Following a file's tensors through diffusers' converters and loaders, which drop what they do not know."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import TorchDispatchMode, tree_leaves
from ..memory.tensors import plain_parts

_SHOWN = 3


class Origins(TorchDispatchMode):
    """While it is entered, it notes from which of the named tensors each other one is made."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = WeakIdKeyDictionary()  # by storage, which views and parameters share
        self._numbers = {name for name, tensor in tensors.items() if tensor.numel() == 1}
        self.read: set[str] = set()  # the single numbers, such as a LoRA's alphas, that have gone on in Python
        for name, tensor in tensors.items():
            self._add([tensor], {name})

    def of(self, values: Any) -> set[str]:
        return set().union(*(self._names.get(storage, ()) for storage in _storages_in(values)))

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        names, output = self.of((args, kwargs)), function(*args, **kwargs or {})
        operator = function.overloadpacket.__name__
        if function is torch.ops.aten._local_scalar_dense.default:
            self.read |= names & self._numbers
        elif names and not (operator.endswith("_like") or operator.startswith("new_")):  # These take only a form.
            self._add(output, names)
        return output

    def _add(self, values: Any, names: set[str]) -> None:
        for storage in _storages_in(values):
            self._names[storage] = names | self._names.get(storage, set())


def changes_nothing(tensor: Tensor) -> bool:
    """For one that is not used."""
    return not any(piece.float().any() for piece in tensor.reshape(-1).split(1 << 20))


def in_a_list(names: Iterable[str]) -> str:
    first, more = (listed := sorted(names))[:_SHOWN], len(listed) - _SHOWN
    return ", ".join(f"{name:.120}" for name in first) + (f" and {more:,} more" if more > 0 else "")


def _storages_in(values: Any) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return [part.untyped_storage() for tensor in tensors for part in plain_parts(tensor)]
