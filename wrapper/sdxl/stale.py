"""An approximation, DistriFusion's: bands use their neighbours' activations from the step before."""

from dataclasses import dataclass

from ..runtime.features import Feature, Stage
from ..runtime.forward import Forward


@dataclass(frozen=True)
class StaleBands(Feature):
    stage = Stage.STALE_BANDS
    exact_steps: int

    def __str__(self) -> str:
        return f"stale bands after {self.exact_steps} steps, an approximation"

    def before_forward(self, forward: Forward) -> None:
        if forward.may_approximate and forward.history is not None:
            forward.layout.notes["is_stale"] = forward.history.age >= self.exact_steps
