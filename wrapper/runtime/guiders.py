"""CFG parallelism under diffusers' guiders, which list a step's branches before any of them runs.

The halves of the ranks take the branches in pairs, and share a last odd one by dividing its tokens. A loop sees only
its own half's branches, and the others' predictions arrive when it hands them all to the guider.
"""

from collections.abc import Callable, Iterator
from typing import Any

from diffusers.modular_pipelines import BlockState

from wrapper.distributed.mesh import Mesh
from wrapper.runtime.guidance import Assignment


class Branches:
    """The branches of one call's steps. Unless `is_split`, it only keeps count of them."""

    def __init__(self, mesh: Mesh, is_split: bool) -> None:
        self.mesh, self.is_split = mesh, is_split and mesh.cfg.size > 1
        self.count = 0  # in this step
        self.index: int | None = None  # of the branch that is running
        self._paired = 0  # how many of them the halves take in turns

    @property
    def is_in_turn(self) -> bool:
        return self.index is not None and self.index < self._paired

    def assignment(self) -> Assignment:
        return Assignment(self.mesh.branch, takes_turns=True) if self.is_in_turn else Assignment(self.mesh.whole)

    def deal(self, batches: list[BlockState], pass_by: Callable[[], None]) -> list[BlockState]:
        """What the loop gets for the guider's list. `pass_by` lets the guider count a branch that is not run here."""
        self.count = len(batches)
        self._paired = self.count - self.count % 2 if self.is_split else 0

        def own_branches() -> Iterator[BlockState]:
            for index, batch in enumerate(batches):
                if index < self._paired and index % 2 != self.mesh.cfg.rank:
                    pass_by()
                    continue
                self.index = index
                yield batch
                self.index = None

        return _Dealt(batches, own_branches)

    def join(self, batches: list[BlockState]) -> list[BlockState]:
        """All branches, each with its prediction."""
        batches, cfg = batches[:], self.mesh.cfg
        for first in range(0, self._paired, 2):
            own = batches[first + cfg.rank].noise_pred  # A guider adds them up, so all have one shape.
            batches[first + 1 - cfg.rank].noise_pred = cfg.shift(len(own), len(own)).run(own)
        return batches


class _Dealt(list[BlockState]):
    def __init__(self, batches: list[BlockState], own_branches: Callable[[], Iterator[BlockState]]) -> None:
        super().__init__(batches)
        self._own_branches = own_branches

    def __iter__(self) -> Iterator[Any]:
        return self._own_branches()
