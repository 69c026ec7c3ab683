"""Forwards and hooks that a user has put on a model, which no plan has been checked against.

A script that caches steps by itself counts its forwards, and decides from the tokens that it sees whether to skip
blocks. Each rank sees other tokens and, with guidance split, only half of the forwards.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..compat import forward_slots, torch_hooks
from ..distributed.agreement import check_agreement
from ..distributed.mesh import Mesh
from ..errors import DisagreementError, UnsupportedError
from .hooks import Call, Hook, around

_LIBRARIES = ("accelerate", "diffusers", "nunchaku", "peft", "torch", "transformers", __name__.partition(".")[0])
_CACHE_REMEDY = (
    "To skip blocks, leave the forward as it is, and use wrapper.enable_cache(pipe, wrapper.FirstBlockCache())."
)


def replaced_forward(module: nn.Module) -> str:
    """The name of a function that replaces the module's forward, on it, on its class or in a subclass, if any."""
    if "forward" in vars(module):
        stages = [getattr(holder, name) for holder, name in forward_slots(module)]
    else:
        stages = [type(module).forward]
    return next(filter(None, (_foreign_name(type(module), stage) for stage in stages)), "")


def _foreign_name(module_class: type, function: Any) -> str:
    """Goes by where the code is: decorators copy a function's name and module."""
    while function is not None:
        inner = function.func if isinstance(function, functools.partial) else getattr(function, "__func__", function)
        home = inner.__globals__.get("__name__", "") if inspect.isfunction(inner) else type(inner).__module__
        if home.partition(".")[0] not in _LIBRARIES and not _is_first_forward(module_class, inner):
            return inner.__code__.co_name if inspect.isfunction(inner) else type(inner).__name__
        function = getattr(inner, "__wrapped__", None)
    return ""


def _is_first_forward(module_class: type, function: Any) -> bool:
    """Whether it was written in the body of the first class to have one, as that of a user's own model is."""
    owners = [base for base in module_class.__mro__ if base is not nn.Module and "forward" in vars(base)]
    first = owners[-1] if owners else nn.Module
    origin = inspect.isfunction(function) and (function.__globals__.get("__name__"), function.__qualname__)
    return origin == (first.__module__, f"{first.__qualname__}.forward")


class BlockWatch:
    """Refuses a forward that leaves out blocks.

    The ranks meet before each block and gather, so that none starts a transfer that another skips.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], mesh: Mesh) -> None:
        self._name, self._blocks, self._mesh = type(model).__name__, blocks, mesh
        self._blocks_run = 0

    def hooks(self, gathering: Sequence[nn.Module]) -> Iterator[Hook]:
        for block in self._blocks:
            yield around(block, self._run, True)
        for module in gathering:
            yield around(module, self._run, False)

    def finish(self) -> None:
        self._meet("its end")
        if self._blocks_run < len(self._blocks):
            raise self._refusal()

    def _run(self, is_block: bool, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._meet("a block" if is_block else "a gather")
        self._blocks_run += is_block
        return call(*args, **kwargs)

    def _meet(self, place: str) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        try:
            check_agreement({"the forward's next step": place}, self._mesh, "")
        except DisagreementError:
            raise self._refusal() from None

    def _refusal(self) -> UnsupportedError:
        return UnsupportedError(
            f"The forward of {self._name} has been replaced by one that skips blocks, which it would decide from one "
            f"rank's tokens. {_CACHE_REMEDY}"
        )


def bypass_refusal(model: nn.Module) -> UnsupportedError:
    return UnsupportedError(
        f"The forward of {type(model).__name__} was replaced after wrapping, so nothing is divided. Call the forward "
        f"that it replaces from yours, or replace it before wrapping. {_CACHE_REMEDY}"
    )


@contextmanager
def noting_active_hooks(modules: Mapping[str, nn.Module], active: set[str]) -> Iterator[None]:
    """Add to `active` the name of each module on which a torch hook does more than look, by returning a new value."""

    def noting(name: str, hook: Call, /, *given: Any) -> Any:
        result = hook(*given)
        items = result if isinstance(result, tuple) else (result,)
        known = [*given, *(item for value in given if isinstance(value, tuple) for item in value)]
        if result is not None and not all(any(item is value for value in known) for item in items):
            active.add(name)
        return result

    wrapped = [
        (hooks, key, functools.partial(noting, name, hook))
        for name, module in modules.items()
        for hooks in torch_hooks(module)
        for key, hook in hooks.items()
    ]
    for hooks, key, hook in wrapped:
        hooks[key] = hook
    try:
        yield
    finally:
        for hooks, key, hook in wrapped:
            if key in hooks:  # A hook may remove itself.
                hooks[key] = hook.args[1]
