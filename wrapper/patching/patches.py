"""Removable patches on instances. No class of diffusers or torch is ever changed."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Patch = tuple[dict[str, Any], str, Any]  # a namespace, a name in it, and the value that it should have

_ABSENT = object()


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    undo = []
    try:
        for namespace, name, value in patches:
            undo.append((namespace, name, namespace.get(name, _ABSENT)))
            namespace[name] = value
        yield
    finally:
        for namespace, name, value in reversed(undo):
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value


def uncompiled(module: nn.Module) -> Any:
    """The module inside what `torch.compile(module)` returned."""
    return getattr(module, "_orig_mod", module)


def forward_slots(model: nn.Module) -> list[tuple[Any, str]]:
    """Each attribute that holds a stage of the model's forward.

    accelerate's and diffusers' hooks keep the forward that they wrap, and put it back when they are removed, which
    offloading does after every call. So a lasting patch has to go beneath them.
    """
    slots = [(model, "forward"), (model, "_old_forward")]
    for reference in getattr(getattr(model, "_diffusers_hook", None), "_fn_refs", ()):
        slots += [(reference, "forward"), (reference, "original_forward")]
    return [(holder, name) for holder, name in slots if getattr(holder, name, None) is not None]


def innermost_forward(model: nn.Module) -> Callable[..., Any]:
    stages = [getattr(holder, name) for holder, name in forward_slots(model)]
    return next(filter(inspect.ismethod, stages), getattr(model, "_old_forward", model.forward))


def replace_forward(model: nn.Module, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    for holder, name in forward_slots(model):
        if getattr(holder, name) == old:
            setattr(holder, name, new)
    if getattr(vars(model).get("forward"), "__func__", None) is type(model).forward:
        del model.forward  # The class's own needs no attribute on the instance.
