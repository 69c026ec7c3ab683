"""Removable patches on instances. No class of diffusers or torch is ever changed."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

Patch = tuple[dict[str, Any], str, Any]  # a namespace, a name in it, and the value that it should have

Call = Callable[..., Any]

_Kind = TypeVar("_Kind", bound="Replacement")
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


def around(module: nn.Module, function: Call) -> Patch:
    """Have `function(call, *args, **kwargs)` answer the module's calls.

    It goes outside the module's compiled code, so that the first block of a list shares the others' graph.
    """
    name = "forward" if module._compiled_call_impl is None else "_compiled_call_impl"
    call = getattr(module, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        return function(call, *args, **kwargs)

    return vars(module), name, patched


def replacing_methods(module: nn.Module, methods: dict[str, Call]) -> Iterator[Patch]:
    """Replace the module's own methods, beneath any hooks on its forward."""
    for name, method in methods.items():
        own = innermost_forward(module) if name == "forward" else None
        slots = [slot for slot in forward_slots(module) if getattr(*slot) == own] if own else [(module, name)]
        for holder, attribute in slots:
            yield vars(holder), attribute, method


def uncompiled(module: Any) -> Any:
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


class Replacement:
    """A lasting replacement of one module's forward, beneath its hooks. It holds no process group, so that a wrapped
    model can be copied, and outlives a new `initialize`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.__wrapped__ = innermost_forward(model)  # This name also gives `inspect` the stock signature.

    @classmethod
    def of(cls: type[_Kind], model: nn.Module) -> _Kind | None:
        found = vars(model).get("_replacement")
        return found if isinstance(found, cls) else None

    @classmethod
    def on(cls: type[_Kind], model: nn.Module) -> _Kind:
        """The model's replacement, which is installed if it has none."""
        replacement = vars(model)["_replacement"] = cls.of(model) or cls(model)
        replace_forward(model, replacement.__wrapped__, replacement)
        return replacement

    def remove(self) -> None:
        del vars(self.model)["_replacement"]
        replace_forward(self.model, self, self.__wrapped__)

    @property
    def is_removed(self) -> bool:
        """Someone may have wrapped it in turn, and still call it."""
        return vars(self.model).get("_replacement") is not self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
