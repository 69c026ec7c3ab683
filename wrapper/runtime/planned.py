"""A replaced forward that follows a plan."""

from typing import Any

from torch import nn

from ..plans.language import Plan
from .binding import Binding
from .replacement import Replacement


class PlannedForward(Replacement):
    __slots__ = ("_binding", "plan")

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.plan: Plan | None = None  # None if the work is not divided. A pipeline may bring a plan of its own.
        self._binding: Binding | None = None

    def binding(self, plan: Plan) -> Binding:
        """`plan` on the model as it is now. Raises if it does not fit."""
        with self.lock:
            if self._binding is None or not self._binding.fits(plan):
                self._binding = Binding(self.model, plan)
            return self._binding

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "plan": self.plan}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.plan, self._binding = state["plan"], None
