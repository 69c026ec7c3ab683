"""CFG parallelism: deciding, for each forward, what this rank does.

Where a pipeline is known to make a guided step, each half of the ranks takes one branch. In every other case, such as
an unguided step, a direct call or someone's own loop, both halves join the sequence split, and no rank is idle.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from wrapper.attention.call import as_autocast_would
from wrapper.distributed.collectives import Group, all_gather, exchange
from wrapper.distributed.groups import Grid, Replica
from wrapper.patching.modules import positional_names
from wrapper.patching.patches import applied
from wrapper.patching.plan import Arguments, Batched, Plan, TwoCalls


@dataclass(frozen=True)
class Duty:
    """This rank's part in one forward."""

    grid: Grid
    computes: bool = True
    finish: Callable[[Any], Any] = lambda output: output  # from this rank's output, if any, to what the caller gets


class Guidance:
    """Deals out the forwards of one call of a known pipeline."""

    def __init__(self, pipe: Any, arguments: Arguments, replica: Replica) -> None:
        self.pipe, self.arguments, self.replica = pipe, arguments, replica
        self.first: Tensor | None = None  # the first call's result, or its placeholder, until it has been exchanged
        self.watch = ExitStack()  # the patch on the scheduler that lasts as long as `first`

    def assign(self, model: Any, plan: Plan, arguments: Arguments) -> Duty:
        """Decide this rank's duty. For a batched call this also cuts `arguments` down to this rank's half."""
        if self.replica.cfg.size == 1:
            return Duty(self.replica.everyone)
        if isinstance(plan.guidance, Batched):
            return self._halve_batch(plan.guidance, arguments)
        if not is_guided(self.pipe, self.arguments):
            return Duty(self.replica.everyone)
        if plan.guidance is None:  # A ControlNet: both branches use its result, divided as they are.
            return Duty(self.replica.branch)
        return self._take_turn(model, plan.guidance, arguments)

    def _halve_batch(self, guidance: Batched, arguments: Arguments) -> Duty:
        cfg = self.replica.cfg
        half, odd = divmod(len(arguments[guidance.arguments[0]]), 2)
        if odd:
            return Duty(self.replica.everyone)
        for name in guidance.arguments:
            if arguments.get(name) is not None:
                arguments[name] = arguments[name][cfg.rank * half : (cfg.rank + 1) * half]

        def finish(output: Any) -> Any:
            is_list = isinstance(output[0], list)
            samples = all_gather(torch.stack(output[0]) if is_list else output[0], [half, half], cfg).wait()
            return _as_output(list(samples) if is_list else samples, arguments)

        return Duty(self.replica.branch, finish=finish) if guidance.gathers else Duty(self.replica.branch)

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
                self.watch.enter_context(self._settling_before_step())
            else:
                self._settle(result)
            return _as_output(result, arguments)

        return Duty(self.replica.branch, computes, finish)

    @contextmanager
    def _settling_before_step(self) -> Iterator[None]:
        """If the prediction was wrong and no second call comes, the first result is due at the scheduler."""
        step = self.pipe.scheduler.step

        @functools.wraps(step)
        def settle_and_step(*args: Any, **kwargs: Any) -> Any:
            self._settle(None)
            return step(*args, **kwargs)

        with applied([(vars(self.pipe.scheduler), "step", settle_and_step)]):
            yield

    def _settle(self, second: Tensor | None) -> None:
        first, self.first = self.first, None
        self.watch.close()
        assert first is not None
        _swap((first, first.new_empty(0) if second is None else second), self.replica.cfg)


def is_guided(pipe: Any, arguments: Arguments) -> bool:
    """Predict, by diffusers' two conventions, whether this step has a second call. Being wrong costs only time."""
    if hasattr(pipe, "do_classifier_free_guidance"):
        return bool(pipe.do_classifier_free_guidance)
    has_negative = any(arguments.get(name) is not None for name in ("negative_prompt", "negative_prompt_embeds"))
    return has_negative and arguments.get("true_cfg_scale", 1) > 1


def _swap(results: tuple[Tensor, Tensor], cfg: Group) -> None:
    """Rank i has computed `results[i]`. Fill in the other, which may have another shape."""
    mine, theirs = results[cfg.rank], results[1 - cfg.rank]
    send, receive = [0, 0], [0, 0]
    send[1 - cfg.rank], receive[1 - cfg.rank] = mine.numel(), theirs.numel()
    theirs.copy_(exchange(mine.flatten(), send, receive, cfg).wait().view(theirs.shape))


def _as_output(sample: Any, arguments: Arguments) -> Any:
    return Transformer2DModelOutput(sample=sample) if arguments.get("return_dict", True) else (sample,)
