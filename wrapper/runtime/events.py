"""The events of a call. Checks and features listen to them, and the runtime knows neither."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ..distributed.mesh import Mesh
from ..plans.language import Arguments
from .forward import Forward


class Listener:
    """In the order of a step. Those that say "all ranks" come at the same place on each, so they may talk."""

    def between_steps(self, is_interrupted: bool) -> bool:
        """All ranks, where the loop reads `interrupt`. Returns whether it should stop."""
        return is_interrupted

    def before_transfers(self) -> None:
        """All ranks, before a divided model sends anything."""

    def inputs_ready(self, model: nn.Module, inputs: Arguments, may_wait: bool) -> None:
        """All ranks, with a forward's whole inputs. They may talk only if `may_wait`."""

    def before_forward(self, forward: Forward) -> None:
        """It may change how the forward runs."""

    def around_blocks(self, forward: Forward) -> AbstractContextManager[None]:
        """What it puts around the forward's blocks, inside the plan's splits."""
        return nullcontext()

    def after_forward(self, forward: Forward, output: Any) -> None:
        """`output` has all tokens of this rank's branch. It is None if other ranks compute it."""

    def after_step(self, scheduler: Any, output: Any) -> None:
        """All ranks, with what the scheduler's `step` has returned."""

    def around_callback(self, tensors: dict[str, Any]) -> AbstractContextManager[None]:
        """Only on a rank that has a step callback. `tensors` gets what that returns."""
        return nullcontext()

    def end_call(self, mesh: Mesh) -> None:
        """All ranks, after a call that went well."""
