"""The result of a forward that the other half of the ranks is still computing.

A loop may work on it before it makes its second call. That work is noted, and done again when the values have come.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import tree_leaves, tree_map_only, without_tensor_subclasses
from ...errors import PlanError

_READING_VALUES = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__int__", "__index__"}
)


class _Operation(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Tensor]


class Placeholders:
    """The stand-ins for one forward's outputs, and for all that has been computed from them."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.operations: list[_Operation] = []

    def new(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        return self.adopt(like.new_full(tuple(shape), torch.nan))

    def adopt(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, _Pending):
            tensor.__class__ = _Pending
            vars(tensor)["placeholders"] = self
            self.tensors.append(tensor)
        return tensor

    def release(self) -> None:
        """Make them plain tensors again, so that they can be filled in."""
        for tensor in self.tensors:
            tensor.__class__ = Tensor
            del vars(tensor)["placeholders"]
        self.tensors = []

    def catch_up(self) -> None:
        """Once the forward's outputs are filled in, compute the others again, into the tensors that the loop has."""
        for function, args, kwargs, results in self.operations:
            for stale, fresh in zip(results, _tensors(function(*args, **kwargs)), strict=True):
                if not stale.is_set_to(fresh):  # A view follows by itself.
                    stale.copy_(fresh)
        self.operations = []


class _Pending(Tensor):
    placeholders: Placeholders

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        given = _tensors((args, kwargs))
        placeholders = next(tensor for tensor in given if isinstance(tensor, _Pending)).placeholders
        with without_tensor_subclasses():
            output = function(*args, **kwargs)
            written = [args[0]] if name == "__setitem__" else _tensors(output)
            spoils_another = any(item is other for item in written for other in given if not isinstance(item, _Pending))
            if name in _READING_VALUES or spoils_another:
                raise PlanError(
                    f"The loop needs its first forward's values, for `{name}`, before it makes the second. "
                    "Take its module out of the plan's `pipelines`."
                )
            if written:
                # The loop may change its other tensors in place before the values come.
                then = tree_map_only(
                    Tensor, lambda item: item if isinstance(item, _Pending) else item.clone(), (args, kwargs)
                )
                results = [placeholders.adopt(tensor) for tensor in _tensors(output)]
                placeholders.operations.append(_Operation(function, then[0], then[1], results))
        return output


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
