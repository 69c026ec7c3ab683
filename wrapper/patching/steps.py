"""Following a pipeline's denoising loop from outside, by what it asks of its scheduler."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from wrapper.distributed.layout import History
from wrapper.patching.patches import Call, applied
from wrapper.patching.plan import Arguments

# More forwards than this between two steps are not guidance branches: the pipeline does not step this scheduler.
_MOST_BRANCHES = 4


class Steps:
    """The steps of one pipeline call. Within a step, a model's first forward is branch 0, its second branch 1."""

    def __init__(self, pipe: Any, arguments: Arguments) -> None:
        self.pipe, self.arguments = pipe, arguments
        self.index = 0
        self.before_step: Callable[[], None] = lambda: None
        self._scheduler: Any = None
        self._patches = ExitStack()
        self._forwards: Counter[nn.Module] = Counter()
        self._histories: dict[tuple[nn.Module, int], tuple[Any, History]] = {}

    def is_guided(self) -> bool:
        """Predict, by diffusers' conventions, whether this step is guided. Being wrong costs only time."""
        if hasattr(self.pipe, "do_classifier_free_guidance"):
            return bool(self.pipe.do_classifier_free_guidance)
        if "true_cfg_scale" not in self.arguments:
            return "negative_prompt" in self.arguments and (self.arguments.get("guidance_scale") or 0) > 1
        negatives = (self.arguments.get(name) for name in ("negative_prompt", "negative_prompt_embeds"))
        return any(negative is not None for negative in negatives) and self.arguments["true_cfg_scale"] > 1

    def count_forward(self, model: nn.Module, arguments: Arguments) -> History | None:
        """The history of this forward's branch.

        It starts afresh when the whole inputs change shape, or guidance goes on or off. Only then can the ranks'
        shares change, so that every layout, one process included, starts afresh at the same steps.
        """
        self._follow_scheduler()
        branch = self._forwards[model]
        self._forwards[model] += 1
        if branch >= _MOST_BRANCHES:
            return None
        leaves = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor | str)]
        signature = (self.is_guided(), [getattr(leaf, "shape", leaf) for leaf in leaves])
        last_signature, history = self._histories.get((model, branch), (None, History(branch)))
        if signature != last_signature:
            history.close()
            history = History(branch, age=-1)
        history.age += 1
        self._histories[model, branch] = signature, history
        return history

    def forget(self) -> None:
        while self._histories:
            self._histories.popitem()[1][1].close()

    def close(self) -> None:
        self._patches.close()

    def _follow_scheduler(self) -> None:
        """Not before the first forward: a pipeline may copy its scheduler, and a callback may replace it."""
        scheduler = getattr(self.pipe, "scheduler", None)
        if scheduler is not None and scheduler is not self._scheduler:
            self._scheduler = scheduler
            events = {"step": self._end_step, "set_timesteps": self.forget}
            patches = [(vars(scheduler), name, _after(events[name], getattr(scheduler, name))) for name in events]
            self._patches.enter_context(applied(patches))

    def _end_step(self) -> None:
        self.before_step()
        self.index += 1
        self._forwards.clear()


def _after(event: Callable[[], None], method: Call) -> Call:
    @functools.wraps(method)
    def patched(*args: Any, **kwargs: Any) -> Any:
        event()
        return method(*args, **kwargs)

    return patched
