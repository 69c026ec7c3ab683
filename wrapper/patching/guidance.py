"""CFG parallelism: deciding, for each forward, what this rank does.

Where a pipeline is known to make a guided step, each half of the ranks takes one branch. In every other case, such as
an unguided step, a direct call or someone's own loop, both halves join the sequence split, and no rank is idle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from wrapper.attention.call import as_autocast_would
from wrapper.distributed.collectives import Group, all_gather, exchange
from wrapper.distributed.groups import Grid, Replica
from wrapper.patching.modules import positional_names
from wrapper.patching.plan import Arguments, Batched, Plan, TwoCalls
from wrapper.patching.steps import Steps


@dataclass(frozen=True)
class Duty:
    """This rank's part in one forward."""

    grid: Grid
    local_residuals: bool = False  # whether a ControlNet's divided output goes straight into the transformer
    halves_batch: bool = False  # whether the other half of the ranks has the other half of this forward's batch
    takes_turns: bool = False  # whether the other half runs another forward meanwhile
    computes: bool = True
    finish: Callable[[Any], Any] = lambda output: output  # from this rank's output, if any, to what the caller gets


class Guidance:
    """Deals out the forwards of one call of a known pipeline."""

    def __init__(self, steps: Steps, replica: Replica) -> None:
        self.steps, self.replica = steps, replica
        self.first: Tensor | None = None  # the first call's result, or its placeholder, until it has been exchanged
        self.keep_up: Callable[[], Any] | None = None  # what this half must still run, if no second call comes
        steps.before_step = self._settle

    def assign(self, model: Any, plan: Plan, arguments: Arguments) -> Duty:
        """Decide this rank's duty. For a batched call this also cuts `arguments` down to this rank's half."""
        if self.replica.cfg.size > 1 and isinstance(plan.guidance, Batched):
            return self._halve_batch(plan.guidance, arguments)
        if self.replica.cfg.size == 1 or not self.steps.is_guided():
            return Duty(self.replica.everyone, local_residuals=True)
        if not isinstance(plan.guidance, TwoCalls):  # A ControlNet, of whose result both branches need all.
            return Duty(self.replica.everyone)
        return self._take_turn(model, plan.guidance, arguments)

    def _halve_batch(self, guidance: Batched, arguments: Arguments) -> Duty:
        cfg = self.replica.cfg
        half, odd = divmod(len(arguments[guidance.arguments[0]]), 2)
        if odd:
            return Duty(self.replica.everyone, local_residuals=True)

        def is_samples(value: Any) -> bool:
            return guidance.lists and isinstance(value, list)

        def take(value: Any) -> Any:
            is_batch = is_samples(value) or (isinstance(value, Tensor) and value.shape[:1] == (2 * half,))
            return value[cfg.rank * half : (cfg.rank + 1) * half] if is_batch else value

        for name in arguments.keys() & guidance.arguments:
            arguments[name] = tree_map(take, arguments[name], is_leaf=is_samples)

        def join(samples: Any) -> Any:
            if is_samples(samples):
                return list(join(torch.stack(samples)))
            return all_gather(samples, [half, half], cfg).wait()

        def finish(output: Any) -> Any:
            return tree_map_only((Tensor, list), join, output, is_leaf=is_samples) if guidance.gathers else output

        return Duty(self.replica.branch, local_residuals=True, halves_batch=True, finish=finish)

    def _take_turn(self, model: Any, guidance: TwoCalls, arguments: Arguments) -> Duty:
        """Half 0 runs the first call while half 1 passes it by with a placeholder and runs the second.

        They then swap results, and the placeholder is filled in place, so views that the pipeline took see the data.
        """
        turn = 0 if self.first is None else 1
        computes = self.replica.cfg.rank == turn
        shape = tuple(guidance.output_shape(model, arguments))
        like = as_autocast_would(arguments[positional_names(model)[0]].new_empty(0))

        def finish(output: Any) -> Any:
            result = output[0] if computes else like.new_full(shape, torch.nan)
            if (result.shape, result.dtype) != (shape, like.dtype):
                raise ValueError(
                    f"The plan's guidance expects a {like.dtype} output of shape {shape}, "
                    f"but {type(model).__name__} returned a {result.dtype} one of shape {tuple(result.shape)}."
                )
            if turn == 0:
                self.first = result
            else:
                self._settle(result)
            return Transformer2DModelOutput(sample=result) if arguments.get("return_dict", True) else (result,)

        return Duty(self.replica.branch, takes_turns=True, computes=computes, finish=finish)

    def _settle(self, second: Tensor | None = None) -> None:
        """Swap results: after the second call or, if the prediction was wrong and none came, at the scheduler."""
        first, keep_up, self.first, self.keep_up = self.first, self.keep_up, None, None
        if first is None:
            return
        if second is None and keep_up is not None:
            keep_up()
        _swap((first, first.new_empty(0) if second is None else second), self.replica.cfg)


def _swap(results: tuple[Tensor, Tensor], cfg: Group) -> None:
    """Rank i has computed `results[i]`. Fill in the other, which may have another shape."""
    mine, theirs = results[cfg.rank], results[1 - cfg.rank]
    send, receive = [0, 0], [0, 0]
    send[1 - cfg.rank], receive[1 - cfg.rank] = mine.numel(), theirs.numel()
    theirs.copy_(exchange(mine.flatten(), send, receive, cfg).wait().view(theirs.shape))
