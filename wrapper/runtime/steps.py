"""Counting the steps and guidance branches of one pipeline call."""

from collections import Counter

from torch import Tensor, nn

from ..compat import tree_leaves
from ..distributed.layout import History
from ..plans.language import Arguments

# More forwards than this between two steps are not guidance branches: the pipeline does not step its scheduler.
_MOST_BRANCHES = 4


class Steps:
    """Within a step, a model's first forward is branch 0, and its second is branch 1."""

    def __init__(self) -> None:
        self.index = 0
        self._forwards: Counter[nn.Module] = Counter()
        self._histories: dict[tuple[nn.Module, int], tuple[object, History]] = {}

    def count_forward(
        self, model: nn.Module, arguments: Arguments, branches: int, branch: int | None
    ) -> History | None:
        """The history of this forward's branch, which is counted unless `branch` says which it is.

        It starts afresh when the whole inputs change shape, or the number of branches changes. Only then can the
        ranks' shares change, so that every layout, one process included, starts afresh at the same steps.
        """
        if branch is None:
            branch = self._forwards[model]
        self._forwards[model] += 1
        if branch >= _MOST_BRANCHES:
            return None
        leaves = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor | str)]
        signature = (branches, [getattr(leaf, "shape", leaf) for leaf in leaves])
        last_signature, history = self._histories.get((model, branch), (None, History(branch)))
        if signature == last_signature:
            history.age += 1
        else:
            history = History(branch)
            self._histories[model, branch] = signature, history
        return history

    def advance(self) -> None:
        self.index += 1
        self._forwards.clear()

    def forget(self) -> None:
        self._histories.clear()
