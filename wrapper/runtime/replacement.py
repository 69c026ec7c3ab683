"""A lasting replacement of one module's forward.

It goes beneath accelerate's and diffusers' hooks. They keep the forward that they wrap, and put it back when they are
removed, which offloading does after every call: anything outside them would be dropped without a word.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from ..compat import forward_slots
from ..errors import StateError

_Kind = TypeVar("_Kind", bound="Replacement")
_ATTRIBUTE = "_replacement"


class Replacement:
    """It holds no process group, so that a model can be copied and outlives a new `initialize`.

    It holds its model only weakly, so that the last reference to go frees the weights at once.
    """

    # Without a dictionary, of which the hooks' `functools.update_wrapper` would make a copy.
    __slots__ = ("_instance_forward", "_model", "lock")

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._instance_forward = _unless_the_classes(innermost_forward(model), model)
        self.lock = threading.RLock()  # The hooks of one forward must not meet another thread's.

    @classmethod
    def of(cls: type[_Kind], model: nn.Module) -> _Kind | None:
        found = vars(model).get(_ATTRIBUTE)
        return found if isinstance(found, cls) else None

    @classmethod
    def on(cls: type[_Kind], model: nn.Module) -> _Kind:
        """The model's replacement, which is installed if it has none."""
        replacement = vars(model)[_ATTRIBUTE] = cls.of(model) or cls(model)
        _replace_forward(model, replacement.__wrapped__, replacement)
        return replacement

    def remove(self) -> None:
        del vars(self.model)[_ATTRIBUTE]
        _replace_forward(self.model, self, self.__wrapped__)

    @property
    def model(self) -> nn.Module:
        if (model := self._model()) is None:
            raise StateError("The model whose forward this is has been deleted. Keep a reference to the model itself.")
        return model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that is replaced. This name also gives `inspect` the stock signature."""
        return self._instance_forward or MethodType(type(self.model).forward, self.model)

    @property
    def is_removed(self) -> bool:
        """Someone may have wrapped it in turn, and still call it."""
        return vars(self.model).get(_ATTRIBUTE) is not self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "instance_forward": self._instance_forward}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model, self._instance_forward = weakref.ref(state["model"]), state["instance_forward"]
        self.lock = threading.RLock()


def innermost_forward(module: nn.Module) -> Callable[..., Any]:
    """The forward beneath all hooks."""
    stages = [getattr(holder, name) for holder, name in forward_slots(module)]
    return next(filter(inspect.ismethod, stages), stages[-1])


def _unless_the_classes(forward: Callable[..., Any], model: nn.Module) -> Callable[..., Any] | None:
    return None if forward == MethodType(type(model).forward, model) else forward


def _replace_forward(model: nn.Module, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    for holder, name in forward_slots(model):
        if getattr(holder, name) == old:
            setattr(holder, name, new)
    if "forward" in vars(model) and _unless_the_classes(model.forward, model) is None:
        del model.forward  # The class's own needs no attribute on the instance.
