"""CFG parallelism: deciding, for each forward, what this rank does.

Where a pipeline is known to make a guided step, each half of the ranks takes one branch. In every other case, such as
an unguided step, a direct call or someone's own loop, both halves join the sequence split, and no rank is idle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from wrapper.attention.call import as_autocast_would
from wrapper.compat import tree_map, tree_map_only
from wrapper.distributed.collectives import Group, all_gather
from wrapper.distributed.mesh import Grid, Mesh
from wrapper.errors import PlanError
from wrapper.plans.language import Arguments, Batched, Plan, TwoCalls
from wrapper.plans.paths import positional_names
from wrapper.reports import note_fallback


@dataclass(frozen=True)
class Assignment:
    """This rank's part in one forward."""

    grid: Grid
    local_residuals: bool = False  # whether a ControlNet's divided output goes straight into the transformer
    halves_batch: bool = False  # whether the other half of the ranks has the other half of this forward's batch
    takes_turns: bool = False  # whether the other half runs another forward meanwhile
    computes: bool = True
    finish: Callable[[Any], Any] | None = None  # from this rank's output, if any, to what the caller gets


class Guidance:
    """Deals out the forwards of one call of a known pipeline."""

    def __init__(self, mesh: Mesh, learning: set[nn.Module]) -> None:
        self.mesh = mesh
        self.learning = learning  # models whose offloading learns from their first forward, which no rank may pass by
        self.is_step_whole = False
        self.first: Tensor | None = None  # the first call's result, or its placeholder, until it has been exchanged
        self.keep_up: Callable[[], None] | None = None  # what this half must still run, if no second call comes

    def assign(self, model: nn.Module, plan: Plan, arguments: Arguments, is_guided: bool) -> Assignment:
        """For a batched call this also cuts `arguments` down to this rank's half."""
        if self.mesh.cfg.size > 1 and isinstance(plan.guidance, Batched):
            return self._halve_batch(plan.guidance, arguments)
        if model in self.learning:
            self.learning.remove(model)
            self.is_step_whole = True
        if self.mesh.cfg.size == 1 or not is_guided:
            return Assignment(self.mesh.whole, local_residuals=True)
        # A ControlNet has no turn: both branches need all of its result.
        if self.is_step_whole or not isinstance(plan.guidance, TwoCalls):
            return Assignment(self.mesh.whole)
        return self._take_turn(model, plan.guidance, arguments)

    def end_step(self) -> None:
        """If the prediction was wrong and no second call came, the scheduler still needs the first one's result."""
        self.is_step_whole = False
        if self.first is None:
            return
        note_fallback("A step that seemed guided made only one forward, so half of the ranks were idle in it.")
        if self.keep_up is not None:
            self.keep_up()
        self._swap(self.first.new_empty(0))

    def forget(self) -> None:
        self.first = self.keep_up = None

    def _halve_batch(self, guidance: Batched, arguments: Arguments) -> Assignment:
        cfg = self.mesh.cfg
        half, odd = divmod(len(arguments[guidance.arguments[0]]), 2)
        if odd:
            return Assignment(self.mesh.whole, local_residuals=True)

        def is_samples(value: object) -> bool:
            return guidance.lists and isinstance(value, list)

        def take(value: Any) -> Any:
            is_batch = is_samples(value) or (isinstance(value, Tensor) and value.shape[:1] == (2 * half,))
            return value[cfg.rank * half : (cfg.rank + 1) * half] if is_batch else value

        def join(samples: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
            if isinstance(samples, list):
                return list(all_gather(torch.stack(samples), [half, half], cfg))
            return all_gather(samples, [half, half], cfg)

        def join_all(output: Any) -> Any:
            return tree_map_only((Tensor, list), join, output, is_leaf=is_samples)

        for name in arguments.keys() & guidance.arguments:
            arguments[name] = tree_map(take, arguments[name], is_leaf=is_samples)
        finish = join_all if guidance.gathers else None
        return Assignment(self.mesh.branch, local_residuals=True, halves_batch=True, finish=finish)

    def _take_turn(self, model: nn.Module, guidance: TwoCalls, arguments: Arguments) -> Assignment:
        """Half 0 runs the first call while half 1 passes it by with a placeholder and runs the second.

        They then swap results, and the placeholder is filled in place, so views that the pipeline took see the data.
        """
        turn = 0 if self.first is None else 1
        shape = tuple(guidance.output_shape(model, arguments))
        (like,) = as_autocast_would(arguments[positional_names(model)[0]].new_empty(0))
        finish = partial(self._end_turn, type(model).__name__, like, shape, arguments.get("return_dict", True))
        return Assignment(self.mesh.branch, takes_turns=True, computes=self.mesh.cfg.rank == turn, finish=finish)

    def _end_turn(self, name: str, like: Tensor, shape: tuple[int, ...], return_dict: bool, output: Any) -> Any:
        result = like.new_full(shape, torch.nan) if output is None else output[0]
        if (result.shape, result.dtype) != (shape, like.dtype):
            raise PlanError(
                f"The plan's guidance expects a {like.dtype} output of shape {shape}, "
                f"but {name} returned a {result.dtype} one of shape {tuple(result.shape)}."
            )
        if self.first is None:
            self.first = result
        else:
            self._swap(result)
        return Transformer2DModelOutput(sample=result) if return_dict else (result,)

    def _swap(self, second: Tensor) -> None:
        assert self.first is not None
        _fill_in_partners((self.first, second), self.mesh.cfg)
        self.forget()


def _fill_in_partners(results: tuple[Tensor, Tensor], cfg: Group) -> None:
    """Rank i has computed `results[i]`. Fill in the other, which may have another shape."""
    mine, theirs = results[cfg.rank], results[1 - cfg.rank]
    theirs.copy_(cfg.shift(mine.numel(), theirs.numel()).run(mine.flatten()).view(theirs.shape))
