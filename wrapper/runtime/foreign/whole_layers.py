"""Giving foreign code the whole tensors, within a forward that is otherwise divided.

A shard does not say which of its axes has the tokens, and a length alone does not either, since it may equal a width.
So the first forward of each shape runs whole, and notes what each such layer gets and returns. In a divided forward,
the axes that are shorter than they were then are the tokens'.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...attention.present import present
from ...compat import COMPILED_CALL, call_with_hooks, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from ...devices.current import own_device
from ...distributed.layout import Layout
from ...errors import UnsupportedError
from ...plans.foreign_code import ForeignCode
from ..hooks import Call, Hook, around, attached

Place = tuple[str, str]  # a module's path, and "hooks" or "forward"
# The inputs and the output of each call, with tensors on the meta device.
WholeCalls = dict[Place, list[tuple[Any, Any]]]
_Axes = dict[int, tuple[str, ...]]  # the segments along each axis of a tensor that is divided


class UnknownAxisError(UnsupportedError):
    """What a layer gets or returns on one rank cannot be made from its shards."""


class Sites:
    """The modules that have foreign code, each with a function of ours around that code."""

    def __init__(self, model: nn.Module, foreign: ForeignCode) -> None:
        # What lies within a replaced module runs whole with it.
        self._replaced = {model.get_submodule(path): path for path in sorted(foreign.replaced, reverse=True)}
        self._replaced = {module: path for module, path in self._replaced.items() if not _is_within(path, foreign)}
        self.within_replaced = {inner for module in self._replaced for inner in module.modules()}
        hooked = [path for path in sorted(foreign.hooked) if path and not _is_within(path, foreign)]
        self._hooked = {model.get_submodule(path): path for path in hooked}
        paths = [path.split(".") for path in (*self._replaced.values(), *hooked)]
        self._holders = {
            model.get_submodule(".".join(parts[:end])) for parts in paths for end in range(1, len(parts) + 1)
        }

    def inner_hooks(self) -> Iterator[Hook]:
        """To attach before any others. A block that has a site runs uncompiled."""
        for module in self._holders:
            yield vars(module), COMPILED_CALL, None
        for module, path in self._replaced.items():
            yield around(module, torch.compiler.disable(self._run_forward), (path, "forward"))

    def outer_hooks(self) -> Iterator[Hook]:
        """To attach after all others. torch calls this attribute in place of the hooks and the forward."""
        for module, path in self._hooked.items():
            yield vars(module), COMPILED_CALL, partial(torch.compiler.disable(self._run_hooks), (path, "hooks"), module)

    def _run_forward(self, place: Place, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _run_hooks(self, place: Place, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class Recording(Sites):
    """For a forward that runs whole."""

    def __init__(self, model: nn.Module, foreign: ForeignCode, key: Hashable) -> None:
        super().__init__(model, foreign)
        self.key = key  # of the forwards that have its shapes
        self.calls: WholeCalls = defaultdict(list)
        self.reshaping_hook = ""  # the path of a module whose hooks change a shape

    def _run_forward(self, place: Place, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        inputs, output = _outline((args, kwargs)), forward(*args, **kwargs)
        self.calls[place].append((inputs, _outline(output)))
        return output

    def _run_hooks(self, place: Place, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inputs, forward = _outline((args, kwargs)), partial(self._run_forward, place, module.forward)
        with attached([(vars(module), "forward", forward)]):
            output = call_with_hooks(module, *args, **kwargs)
        if _shapes(self.calls[place][-1]) != _shapes((inputs, output)):
            self.reshaping_hook = place[0]
        return output


class Gathering(Sites):
    """For a divided forward. `note` gets each site's path, and what its code has made of the whole tensors."""

    def __init__(
        self,
        model: nn.Module,
        foreign: ForeignCode,
        calls: WholeCalls,
        layout: Layout,
        note: Callable[[str, Any], None],
    ) -> None:
        super().__init__(model, foreign)
        self._calls, self._layout, self._note, self._counts = calls, layout, note, Counter[Place]()

    def _run_forward(self, place: Place, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        inputs, _ = self._gathered_inputs(place, args, kwargs)
        with _attending_locally():
            output = forward(*inputs.whole[0], **inputs.whole[1])
        inputs.write_back()
        self._note(place[0], output)
        return tree_map_only(Tensor, inputs.split_like, output)

    def _run_hooks(self, place: Place, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inputs, whole_output = self._gathered_inputs(place, args, kwargs)
        stock, answer = module.forward, present.answer
        outputs = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._note(place[0], (args, kwargs))
            args, kwargs = inputs.split((args, kwargs))
            with attached([(vars(present), "answer", answer)]):
                outputs.append(_Gathered(stock(*args, **kwargs), whole_output, self._layout, place[0]))
            return outputs[0].whole

        with attached([(vars(module), "forward", forward)]), _attending_locally():
            output = call_with_hooks(module, *inputs.whole[0], **inputs.whole[1])
        self._note(place[0], output)
        inputs.write_back()
        return outputs[0].split(output)

    def _gathered_inputs(self, place: Place, args: Any, kwargs: Any) -> tuple["_Gathered", Any]:
        """With the outline of the whole output."""
        calls, self._counts[place] = self._calls.get(place, [])[self._counts[place] :], self._counts[place] + 1
        if not calls:
            raise UnknownAxisError(f"{place[0]} is called more often in a divided forward than in a whole one")
        return _Gathered((args, kwargs), calls[0][0], self._layout, place[0]), calls[0][1]


class Rehearsal(Gathering):
    """For a divided forward in which no foreign code runs. It only finds out whether every axis can be told."""

    def _run_forward(self, place: Place, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        inputs, output = self._gathered_inputs(place, args, kwargs)
        device = next((leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)), own_device())
        return tree_map_only(Tensor, lambda meta: inputs.split_like(torch.zeros_like(meta, device=device)), output)

    def _run_hooks(self, place: Place, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        whole_output, output = self._gathered_inputs(place, args, kwargs)[1], module.forward(*args, **kwargs)
        _Gathered(output, whole_output, self._layout, place[0])
        return output


class _Gathered:
    """A layer's inputs or its output. `whole` is that value as one rank would have it."""

    def __init__(self, value: Any, outline: Any, layout: Layout, path: str) -> None:
        self._layout, self._path = layout, path
        self._shards, structure = tree_flatten(value)
        if len(self._shards) != len(expected := tree_leaves(outline)):
            raise UnknownAxisError(f"{path} has other values in a divided forward than in a whole one")
        self._axes = [self._divided_axes(*pair) for pair in zip(self._shards, expected, strict=True)]
        wholes: dict[int, Any] = {}  # A tensor that is given twice stays one tensor.
        for shard, axes in zip(self._shards, self._axes, strict=True):
            if id(shard) not in wholes:
                wholes[id(shard)] = self._along(axes, layout.gather_along, shard)
        self._wholes = [wholes[id(shard)] for shard in self._shards]
        self.whole = tree_unflatten(self._wholes, structure)

    def write_back(self) -> None:
        """An edit in place must reach whatever else reads the tensor. One by way of `.data` leaves no trace."""
        for shard, whole, axes in zip(self._shards, self._wholes, self._axes, strict=True):
            if axes and all(stride or size == 1 for stride, size in zip(shard.stride(), shard.shape, strict=True)):
                shard.copy_(self._along(axes, self._layout.take_along, whole))

    def split(self, value: Any) -> Any:
        """This rank's part of what hooks have made of `whole`."""
        leaves, structure = tree_flatten(value)
        if _shapes(leaves) != _shapes(self._wholes):
            raise UnknownAxisError(f"A hook on {self._path} has changed a shape that it left alone in the first step.")
        self.write_back()
        parts = zip(leaves, self._shards, self._wholes, self._axes, strict=True)
        own = [
            shard if new is old else self._along(axes, self._layout.take_along, new) for new, shard, old, axes in parts
        ]
        return tree_unflatten(own, structure)

    def split_like(self, output: Tensor) -> Tensor:
        """This rank's part of a layer's whole output, whose tokens are where these inputs' were."""
        known = {(dim, self._layout.tokens(names).length): names for axes in self._axes for dim, names in axes.items()}
        axes = {dim: known[dim, size] for dim, size in enumerate(output.shape[:-1]) if (dim, size) in known}
        by_length = {length: names for (_, length), names in known.items()}
        if not axes and output.ndim > 2:  # A block may stack its results along a new axis.
            axes = {dim: by_length[size] for dim, size in enumerate(output.shape[:-1]) if dim and size in by_length}
        if len(axes) > 1:
            raise UnknownAxisError(f"two axes of an output of {self._path} are as long as its tokens")
        return self._along(axes, self._layout.take_along, output)

    def _divided_axes(self, shard: Any, whole: Any) -> _Axes:
        if not (isinstance(shard, Tensor) and isinstance(whole, Tensor) and shard.ndim == whole.ndim):
            if isinstance(shard, Tensor) or isinstance(whole, Tensor) or (type(whole) is int and shard != whole):
                raise UnknownAxisError(f"{self._path} has other values in a divided forward than in a whole one")
            return {}
        axes = {}
        for dim, (held, length) in enumerate(zip(shard.shape, whole.shape, strict=True)):
            if held != length:
                axes[dim] = self._layout.segments_of_length(length)
                if not axes[dim] or self._layout.held(*axes[dim]) != held:
                    raise UnknownAxisError(f"the tokens of {self._path} do not lie along one axis in a known order")
        return axes

    @staticmethod
    def _along(axes: _Axes, change: Callable[[Tensor, tuple[str, ...], int], Tensor], value: Any) -> Any:
        for dim, names in axes.items():
            value = change(value, names, dim)
        return value


@contextmanager
def _attending_locally() -> Iterator[None]:
    """A site may lie within a processor, whose rule must not answer an attention call of foreign code."""
    with attached([(vars(present), "answer", None)]):
        yield


def _is_within(path: str, foreign: ForeignCode) -> bool:
    return any(path.startswith(f"{outer}.") for outer in foreign.replaced)


def _outline(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), value)


def _shapes(value: Any) -> list[torch.Size | None]:
    return [leaf.shape if isinstance(leaf, Tensor) else None for leaf in tree_leaves(value)]
