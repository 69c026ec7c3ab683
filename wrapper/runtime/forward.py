"""One forward of a wrapped model, on this rank."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import tree_map_only
from ..devices.current import platform
from ..distributed.layout import History, Layout
from ..distributed.mesh import ALONE, Mesh
from ..distributed.segments import Segment
from ..plans.language import Arguments
from ..plans.paths import unbind
from ..reports import note_fallback, note_segments
from .binding import Binding
from .foreign.whole_layers import Sites
from .guidance.base import Assignment
from .hooks import attached
from .planned_forward import planned_forward_of
from .weights import Weights


@dataclass(eq=False)
class Forward:
    """`attach` divides the inputs, the caller runs the stock forward, and `gather` makes its output whole."""

    model: nn.Module
    arguments: Arguments
    positional: int  # how many of the arguments were passed by position
    mesh: Mesh
    assignment: Assignment
    binding: Binding | None  # None if the model has no plan
    weights: Weights | None = None
    history: History | None = None  # only within a wrapped pipeline's own steps
    step: int = 0
    is_traced: bool = False  # whether the whole model is compiled
    has_lanes: bool = False
    sites: Sites | None = None  # what goes around foreign code

    def __post_init__(self) -> None:
        self.layout = Layout(self.assignment.grid, self.assignment.local_residuals, self.history)
        self.may_approximate = not torch.is_grad_enabled()
        if self.binding is not None and self.binding.mixing_hook:
            hook = self.binding.mixing_hook
            note_fallback(f"{hook} needs all tokens, so each rank computes all of a forward that has it.")
            self.run_whole()

    @property
    def is_divided(self) -> bool:
        return self.binding is not None and self.layout.grid.ranks.size > 1

    def run_whole(self) -> None:
        """Give each rank all tokens. For before `attach`."""
        self.assignment = replace(self.assignment, grid=ALONE.replica_grid)
        self.layout.grid = ALONE.replica_grid

    def attach(self, hooks: ExitStack, around_blocks: Iterable[AbstractContextManager[None]] = ()) -> None:
        """Hook the model until `hooks` closes, and split the arguments. Later hooks go outside earlier ones."""
        if self.sites is not None:
            hooks.enter_context(attached(self.sites.inner_hooks()))
        if self.weights is not None:
            hooks.enter_context(self.weights.fetching(self.model, self.arguments))
        for context in around_blocks:
            hooks.enter_context(context)
        if self.binding is not None and self.is_divided:
            self.layout.keeps_stock_order = self.sites is not None
            if not self.has_lanes:  # Each lane does so for itself.
                self.binding.prepare(self.model, self.arguments, self.layout)
                self.binding.split_inputs(self.arguments, self.layout)
            whole = self.sites.within_replaced if self.sites else ()
            hooks.enter_context(self.binding.attached(self.model, self.layout, whole))
        if self.sites is not None:
            hooks.enter_context(attached(self.sites.outer_hooks()))

    def gather(self, output: Any) -> Any:
        """From this rank's output, that of all ranks which have its branch."""
        if self.binding is None or not (self.is_divided and self.assignment.computes):
            return output
        if not self.has_lanes:
            output = self.binding.gather_output(output, self.layout)
        self._report_segments()
        return output

    def spare(self) -> "Forward":
        """Another with copies of the arguments, which belongs to no step."""
        arguments = tree_map_only(Tensor, torch.clone, self.arguments)
        return replace(self, arguments=arguments, assignment=Assignment(self.layout.grid), history=None, sites=None)

    @torch.no_grad()
    def run_aside(self) -> Any:
        """For a spare: run it with no listener, and leave the random state as it was."""
        with platform().forked_random_state(), ExitStack() as hooks:
            self.attach(hooks)
            args, kwargs = unbind(self.arguments, self.positional)
            return planned_forward_of(self.model).__wrapped__(*args, **kwargs)

    def _report_segments(self) -> None:
        name, ranks = type(self.model).__name__, self.layout.grid.ranks
        segments = {key: segment for key, segment in self.layout.segments.items() if segment.length}
        # Those of a lane have only its part of the rank's share.
        shares = self.layout.grid.shares
        held = {
            key: Segment(item.length, shares, item.rows, item.whole).held(ranks.rank) for key, item in segments.items()
        }
        note_segments(name, {key: (segment.length, held[key]) for key, segment in segments.items()})
        for key, segment in segments.items():
            if segment.length // segment.rows < segment.shares.fewest:
                note_fallback(f"{name}'s {key} has too few tokens to divide, so each rank computes all of it.")
