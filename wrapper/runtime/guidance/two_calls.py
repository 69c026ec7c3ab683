"""Guidance by two forwards in a row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from ...attention.call import as_autocast_would
from ...compat import tree_leaves, tree_map_only
from ...distributed.collectives import Group
from ...distributed.mesh import Mesh
from ...distributed.segments import join
from ...errors import PlanError
from ...plans.language import Arguments, Plan, TwoCalls
from ...plans.paths import positional_names
from ...reports import note_fallback
from .base import Assignment, Guidance
from .placeholder import Placeholders


class TwoCallGuidance(Guidance):
    """Half 0 runs the first call, while half 1 skips it with placeholders and runs the second.

    They then swap results, and the placeholders are filled in place.
    """

    follows_a_loop = True

    def __init__(
        self, mesh: Mesh, is_guided: Callable[[], bool], fallback_reason: str, learning: set[nn.Module]
    ) -> None:
        super().__init__(mesh, is_guided, fallback_reason)
        self.learning = learning  # models whose offloading learns from their first forward, which no rank may skip
        self.is_step_whole = False
        self.first: list[Tensor] | None = None  # the first call's results or placeholders, until they are exchanged
        self.placeholders = Placeholders()
        self.keep_up: Callable[[], None] | None = None  # what this half must still run, if no second call comes

    @property
    def halves_are_in_step(self) -> bool:
        return self.first is None

    def assign(self, model: nn.Module, plan: Plan, arguments: Arguments) -> Assignment:
        if model in self.learning:
            self.learning.remove(model)
            self.is_step_whole = True
        # A ControlNet has no turn: both branches need all of its result.
        if self.is_split and not self.is_step_whole and isinstance(plan.guidance, TwoCalls) and self.is_guided():
            return self._take_turn(model, plan.guidance, arguments)
        return self._without_split()

    def note_skipped(self, run: Callable[[], None]) -> None:
        self.keep_up = run

    def end_step(self) -> None:
        """If the prediction was wrong and no second call came, the scheduler still needs the first one's result."""
        self.is_step_whole = False
        if self.first is None:
            return
        note_fallback("A step that seemed guided made only one forward, so half of the ranks were idle in it.")
        if self.keep_up is not None:
            self.keep_up()
        self._swap([])

    def forget(self) -> None:
        self.placeholders.release()
        self.first, self.keep_up, self.placeholders = None, None, Placeholders()

    def _take_turn(self, model: nn.Module, guidance: TwoCalls, arguments: Arguments) -> Assignment:
        turn = 0 if self.first is None else 1
        shapes, is_named = guidance.output_shape(model, arguments), arguments.get("return_dict", True)
        if all(isinstance(size, int) for size in shapes):
            shapes = (torch.Size(shapes),)
        elif is_named:  # Only the model knows the names of several outputs.
            return Assignment(self.mesh.replica_grid)
        (like,) = as_autocast_would(_first_float(model, arguments).new_empty(0))
        combine = partial(self._end_turn, type(model).__name__, like, shapes, is_named)
        return Assignment(self.mesh.branch, takes_turns=True, computes=self.mesh.cfg.rank == turn, combine=combine)

    def _end_turn(self, name: str, like: Tensor, shapes: Sequence[Any], is_named: bool, output: Any) -> Any:
        if output is None:
            blank = partial(self.placeholders.new, like) if self.first is None else like.new_empty
            output = tree_map_only(torch.Size, blank, tuple(shapes), is_leaf=_is_shape)
            results = _tensors(output)
        else:
            # The loop may change the first in place before it is sent.
            results = [tensor.clone() if self.first is None else tensor for tensor in _tensors(output[: len(shapes)])]
            _check_outputs(name, results, like.dtype, list(filter(_is_shape, tree_leaves(shapes, is_leaf=_is_shape))))
        if self.first is None:
            self.first = results
        else:
            self._swap(results)
        return Transformer2DModelOutput(output[0]) if is_named else tuple(output[: len(shapes)])

    def _swap(self, second: list[Tensor]) -> None:
        assert self.first is not None
        self.placeholders.release()
        _fill_in_partners((self.first, second), self.mesh.cfg)
        self.placeholders.catch_up()
        self.forget()


def _is_shape(value: object) -> bool:
    return isinstance(value, torch.Size)


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _first_float(model: nn.Module, arguments: Arguments) -> Tensor:
    """The latent, whose dtype the output has."""
    first, *others = (tensor for name in positional_names(model) for tensor in _tensors(arguments.get(name)))
    if first.is_floating_point():
        return first
    return next(tensor for tensor in others if tensor.is_floating_point() and tensor.ndim > 2)  # after token ids


def _check_outputs(name: str, results: list[Tensor], dtype: torch.dtype, shapes: list[torch.Size]) -> None:
    expected = ", ".join(f"a {dtype} output of shape {tuple(shape)}" for shape in shapes)
    actual = ", ".join(f"a {result.dtype} output of shape {tuple(result.shape)}" for result in results)
    if actual != expected:
        raise PlanError(f"The plan's guidance expects {expected}, but {name} returned {actual}. Correct its TwoCalls.")


def _fill_in_partners(results: tuple[list[Tensor], list[Tensor]], cfg: Group) -> None:
    """Rank i has computed `results[i]`. Fill in the others, which may have other shapes."""
    mine, theirs = results[cfg.rank], results[1 - cfg.rank]
    leaving = join([tensor.flatten() for tensor in mine], 0) if mine else theirs[0].new_empty(0)
    sizes = [tensor.numel() for tensor in theirs]
    for tensor, values in zip(theirs, cfg.shift(len(leaving), sum(sizes)).run(leaving).split(sizes), strict=True):
        tensor.copy_(values.view(tensor.shape))
