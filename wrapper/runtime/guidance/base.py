"""The protocol that every way of splitting guidance follows. By itself it splits nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...distributed.mesh import Grid, Mesh
from ...plans.language import Arguments, Plan

FOREIGN_CODE_SEES_BOTH = "a hook or a layer of yours must see both branches"


@dataclass(frozen=True)
class Assignment:
    """This rank's part in one forward."""

    grid: Grid
    local_residuals: bool = False  # whether a ControlNet's divided output goes straight into the transformer
    halves_batch: bool = False  # whether the other half of the ranks has the other half of this forward's batch
    takes_turns: bool = False  # whether the other half runs another forward meanwhile
    computes: bool = True
    combine: Callable[[Any], Any] | None = None  # from this rank's output, if any, to what the caller gets


class Guidance:
    """Deals out the forwards of one call."""

    follows_a_loop = False  # as the subclasses do. This class itself is for a model that is called directly.
    branch: int | None = None  # the one that is running, if the loop says so

    def __init__(self, mesh: Mesh, is_guided: Callable[[], bool] = bool, fallback_reason: str = "") -> None:
        self.mesh = mesh
        self.is_guided = is_guided  # a prediction for the present step
        self.fallback_reason = fallback_reason  # why it is not split. It may be set between steps.

    @property
    def is_split(self) -> bool:
        return self.mesh.cfg.size > 1 and not self.fallback_reason

    @property
    def branch_count(self) -> int:
        return 2 if self.is_guided() else 1

    @property
    def halves_are_in_step(self) -> bool:
        """False while the other half of the ranks is busy with its own branch, so that none may wait for it."""
        return True

    @property
    def halves_share_inputs(self) -> bool:
        """Whether the loop calls the model with the same inputs on both halves."""
        return True

    def assign(self, model: nn.Module, plan: Plan, arguments: Arguments) -> Assignment:
        """It may also cut `arguments` down to this rank's."""
        # In training each half computes it all, so that gradients are averaged within the sequence-parallel group.
        return Assignment(self.mesh.branch if torch.is_grad_enabled() else self.mesh.replica_grid)

    def note_skipped(self, run: Callable[[], None]) -> None:
        """This half has left a forward to the other. It must `run` that too, unless it makes one of its own."""

    def end_step(self) -> None:
        """The scheduler is about to read the step's result."""

    def forget(self) -> None:
        """The call is over, however it went."""

    def _without_split(self) -> Assignment:
        """In a loop that we know, a ControlNet and its transformer may then share their layout."""
        has_one_layout = not self.fallback_reason and not (self.is_split and self.is_guided())
        return Assignment(self.mesh.replica_grid, local_residuals=has_one_layout)
