"""A replaced forward that follows a plan."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import nn

from ..compat import children_of
from ..plans.foreign_code import ForeignCode, foreign_code_in_layers, foreign_code_of_model, walk
from ..plans.language import Plan
from ..plans.registry import is_inherited
from .binding import Binding
from .memo import Memo
from .replacement import Replacement
from .weights import Weights

_Found = TypeVar("_Found")


class PlannedForward(Replacement):
    __slots__ = ("_binding", "_children", "_memo", "bindings_made", "plan", "proven", "recorded", "weights")

    _binding: Binding | None
    _children: dict[str, nn.Module | None]
    bindings_made: int
    proven: Plan | None  # one that was not written for the model's class, and has given its result
    recorded: dict[Hashable, Any]  # what whole forwards have shown of foreign code, by their shapes

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.plan: Plan | None = None  # None if the work is not divided. A pipeline may bring a plan of its own.
        self.weights: Weights | None = None  # None if they are all where they run
        self._forget()

    def binding(self, plan: Plan) -> Binding:
        """`plan` on the model as it is now. Raises if it does not fit."""
        with self.lock:
            if self._binding is None or not self._binding.fits(plan):
                self._binding = Binding(self.model, plan)
                self.bindings_made += 1
            return self._binding

    def remembered(self, key: Hashable, find: Callable[[], _Found]) -> _Found:
        """What `find` reads in the model's layers. It runs again only when they have changed."""
        with self.lock:  # Another thread's forward would have hooks of ours on the model.
            if children_of(model := self.model) != self._children:
                self._memo, self._children = Memo(), dict(children_of(model))
            # Not the model itself, which must not be kept alive by its own forward.
            return self._memo.get(key, find, (module for path, module in walk(model) if path))

    def foreign_code(self, plan: Plan) -> ForeignCode:
        """On this rank."""
        model = self.model
        key: Any = ForeignCode, tuple(plan.blocks), tuple(plan.layers), is_inherited(plan, model), type(model)
        in_layers = self.remembered(key, lambda: foreign_code_in_layers(model, plan))
        return in_layers.joined(foreign_code_of_model(model, plan, self.__wrapped__))

    def remove(self) -> None:
        if self.weights is not None:
            self.weights.make_whole()
        super().remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "plan": self.plan, "weights": self.weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.plan, self.weights = state["plan"], state["weights"]
        self._forget()

    def _forget(self) -> None:
        self._binding, self.bindings_made, self.proven, self.recorded = None, 0, None, {}
        self._memo, self._children = Memo(), {}


def planned_forward_of(model: nn.Module) -> PlannedForward:
    """For a model that is known to be wrapped."""
    forward = PlannedForward.of(model)
    assert forward is not None
    return forward
