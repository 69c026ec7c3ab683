"""Hooks: attributes that are set on instances for a while, and then put back. No class is ever changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from ..compat import COMPILED_CALL, forward_slots, is_compiled_in_place
from .replacement import innermost_forward

Call = Callable[..., Any]
Hook = tuple[dict[str, Any], str, object]  # a namespace, a name in it, and the value that it should have

_ABSENT = object()


@contextmanager
def attached(hooks: Iterable[Hook]) -> Iterator[None]:
    """Each hook is attached before the next is asked for, so that a later one can wrap an earlier one."""
    undo = []
    try:
        for namespace, name, value in hooks:
            undo.append((namespace, name, namespace.get(name, _ABSENT)))
            namespace[name] = value
        yield
    finally:
        for namespace, name, value in reversed(undo):
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value


def around(module: nn.Module, function: Call, *settings: object) -> Hook:
    """Have `function(*settings, call, *args, **kwargs)` answer the module's calls.

    It goes outside the module's compiled code, so that the first block of a list shares the others' graph.
    """
    name = COMPILED_CALL if is_compiled_in_place(module) else "forward"
    call = getattr(module, name)
    # A bound method is a new object each time, and torch 2.9 drops compiled code when one that it has seen is freed.
    stock, owner = (call.__func__, call.__self__) if isinstance(call, MethodType) else (call, None)

    # The hook itself is no `partial`: torch.compile would tell it from the last forward's, and compile again.
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return function(*settings, stock if owner is None else partial(stock, owner), *args, **kwargs)

    return vars(module), name, hooked


def replacing_methods(module: nn.Module, methods: Mapping[str, Call]) -> Iterator[Hook]:
    """Replace the module's own methods, beneath any hooks on its forward."""
    for name, method in methods.items():
        if name != "forward":
            yield vars(module), name, method
            continue
        own = innermost_forward(module)
        for holder, attribute in forward_slots(module):
            if getattr(holder, attribute) == own:
                yield vars(holder), attribute, method
