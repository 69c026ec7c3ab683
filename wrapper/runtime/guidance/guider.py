"""CFG parallelism under diffusers' guiders, which list a step's branches before any of them runs.

The halves of the ranks take the branches in pairs, and share a last odd one by dividing its tokens. A loop sees only
its own half's branches, and the others' predictions arrive when it hands its own to the guider.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.modular_pipelines import BlockState
from torch import Tensor, nn

from ...compat import branch_name
from ...devices.current import own_device
from ...distributed.mesh import Mesh
from ...plans.language import Arguments, Plan
from .base import Assignment, Guidance


class _Branch(NamedTuple):
    name: str
    half: int | None  # the one that runs it, or None for both


class GuiderGuidance(Guidance):
    """Unless it is split, it only keeps count of the branches."""

    follows_a_loop = True

    def __init__(self, mesh: Mesh, fallback_reason: str) -> None:
        super().__init__(mesh, fallback_reason=fallback_reason)
        self._branches: list[_Branch] = []  # of this step, in the order that the loop runs them
        self._batches: dict[int, list[BlockState]] = {}  # all that each guider has listed in this step
        self._next = 0

    @property
    def branch_count(self) -> int:
        return len(self._branches)

    @property
    def halves_share_inputs(self) -> bool:
        return self.branch is None or self._branches[self.branch].half is None

    def assign(self, model: nn.Module, plan: Plan, arguments: Arguments) -> Assignment:
        if self.halves_share_inputs:
            return Assignment(self.mesh.replica_grid)
        return Assignment(self.mesh.branch, takes_turns=True)

    def forget(self) -> None:
        self._batches = {}

    def deal(self, guider: BaseGuidance, batches: list[BlockState]) -> list[BlockState]:
        """What the loop gets for a guider's list. A second guider, such as one for audio, may add branches."""
        if self._next:  # A new step.
            self._branches, self._batches, self._next = [], {}, 0
        self._batches[id(guider)] = batches
        known = self._halves()
        names = [name for name in map(branch_name, batches) if name not in known]
        paired = len(names) - len(names) % 2 if self.is_split else 0
        self._branches += [_Branch(name, index % 2 if index < paired else None) for index, name in enumerate(names)]
        halves = self._halves()
        return [batch for batch in batches if halves[branch_name(batch)] in (None, self.mesh.cfg.rank)]

    def begin_branch(self, skip_branch: Callable[[], None]) -> None:
        """The loop is about to run its next one. Guiders count the branches, so those before it are skipped."""
        self.skip_others(skip_branch)
        self.branch = self._next if self._next < self.branch_count else None
        self._next += 1

    def skip_others(self, skip_branch: Callable[[], None]) -> None:
        self.branch = None
        while self._next < self.branch_count and self._branches[self._next].half == 1 - self.mesh.cfg.rank:
            skip_branch()
            self._next += 1

    def join(self, guider: BaseGuidance, own: list[BlockState]) -> list[BlockState]:
        """All of the guider's branches, each with its prediction."""
        if not self.is_split:
            return own
        halves, cfg, given = self._halves(), self.mesh.cfg, {branch_name(batch): batch for batch in own}
        batches = [given.get(branch_name(batch), batch) for batch in self._batches[id(guider)]]
        by_half = [[batch for batch in batches if halves[branch_name(batch)] == half] for half in (0, 1)]
        if any(by_half):
            mine, theirs = by_half[cfg.rank], by_half[1 - cfg.rank]
            like = own[0].noise_pred if all(by_half) else self._any_prediction(own)  # All have one shape.
            leaving = torch.stack([batch.noise_pred for batch in mine]) if mine else like.new_empty(0, *like.shape)
            for batch, prediction in zip(theirs, cfg.shift(len(mine), len(theirs)).run(leaving), strict=True):
                batch.noise_pred = prediction
        return batches

    def _halves(self) -> dict[str, int | None]:
        return dict(self._branches)

    def _any_prediction(self, own: list[BlockState]) -> Tensor:
        """One half may have run none of a second guider's branches, and must be told what they look like."""
        forms = self.mesh.all_gather_object([(batch.noise_pred.shape, batch.noise_pred.dtype) for batch in own])
        shape, dtype = next(filter(None, forms))[0]
        return torch.empty(shape, dtype=dtype, device=own_device())
