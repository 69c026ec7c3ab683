"""A replaced forward that follows a plan."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from ..plans.foreign_code import ForeignCode, find_foreign_code
from ..plans.language import Plan
from .binding import Binding
from .replacement import Replacement


class PlannedForward(Replacement):
    __slots__ = ("_binding", "bindings_made", "plan", "recorded")

    _binding: Binding | None
    bindings_made: int
    recorded: dict[Hashable, Any]  # what whole forwards have shown of foreign code, by their shapes

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.plan: Plan | None = None  # None if the work is not divided. A pipeline may bring a plan of its own.
        self._forget()

    def binding(self, plan: Plan) -> Binding:
        """`plan` on the model as it is now. Raises if it does not fit."""
        with self.lock:
            if self._binding is None or not self._binding.fits(plan):
                self._binding = Binding(self.model, plan)
                self.bindings_made += 1
            return self._binding

    def foreign_code(self, plan: Plan) -> ForeignCode:
        """On this rank."""
        with self.lock:  # Another thread's forward would have hooks of ours on the model.
            return find_foreign_code(self.model, plan, self.__wrapped__)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "plan": self.plan}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.plan = state["plan"]
        self._forget()

    def _forget(self) -> None:
        self._binding, self.bindings_made, self.recorded = None, 0, {}


def planned_forward_of(model: nn.Module) -> PlannedForward:
    """For a model that is known to be wrapped."""
    forward = PlannedForward.of(model)
    assert forward is not None
    return forward
