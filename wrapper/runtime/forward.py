"""One forward of a wrapped model, on this rank."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import nn

from ..distributed.layout import EXACT, Layout
from ..distributed.mesh import ALONE
from ..plans.language import Arguments
from ..reports import note_fallback
from .binding import Binding
from .generation import Generation
from .guidance import Assignment
from .hooks import attached
from .own_code import BlockWatch, replaced_forward
from .state import ShardState


class Weights(Protocol):
    """Weights that the ranks must fetch together, block by block."""

    def state(self) -> ShardState: ...

    def note_agreement(self) -> None:
        """The ranks have compared the last `state`, and found it alike."""

    def fetching(self, model: nn.Module) -> AbstractContextManager[None]:
        """While this lasts, each block fetches its weights when it is called."""

    def pass_by(self, block: nn.Module) -> None:
        """Take part in fetching the weights of a block that only other ranks run."""

    def make_whole(self) -> None: ...


class Forward:
    """Works out this rank's part. `attach` then divides the inputs, and `result` makes the output whole."""

    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        generation: Generation,
        binding: Binding | None,  # None if the tokens are not divided
        weights: Weights | None,
    ) -> None:
        self.model, self.arguments, self.generation, self.weights = model, arguments, generation, weights
        generation.begin_forward(model, arguments)
        count, branches, steps = generation.branch_count(), generation.branches, generation.steps
        history = steps.count_forward(model, arguments, count, branches.index if branches else None) if steps else None
        if binding is None:
            self.assignment = Assignment(ALONE.whole)
        elif branches is not None:
            self.assignment = branches.assignment()
        elif generation.guidance is not None:
            self.assignment = generation.guidance.assign(model, binding.plan, arguments, is_guided=count > 1)
        else:
            self.assignment = Assignment(generation.mesh.whole)
        if binding is not None and binding.mixing_hook:
            note_fallback(
                f"{binding.mixing_hook} needs all tokens, so each rank computes all of a forward that has it."
            )
            self.assignment = replace(self.assignment, grid=ALONE.whole)
        options = EXACT if torch.is_grad_enabled() else generation.options
        self.layout = Layout(self.assignment.grid, self.assignment.local_residuals, options, history)
        self._binding = binding if self.assignment.grid.ranks.size > 1 else None
        self._watch: BlockWatch | None = None

    def attach(self, hooks: ExitStack) -> None:
        """Hook the model until `hooks` closes, and split the arguments. Later hooks go outside earlier ones."""
        if self.weights is not None:
            hooks.enter_context(self.weights.fetching(self.model))
        for feature in self.generation.features:
            hooks.enter_context(feature.around(self))
        if self._binding is None:
            return
        self._binding.prepare(self.model, self.arguments, self.layout)
        self._binding.split_inputs(self.arguments, self.layout)
        hooks.enter_context(self._binding.attached(self.model, self.layout))
        if replaced_forward(self.model):  # Guidance is then not split, so all ranks are here.
            self._watch = BlockWatch(self.model, self._binding.blocks, self.generation.mesh)
            hooks.enter_context(attached(self._watch.hooks(self._binding.gathering)))

    def result(self, output: Any) -> Any:
        """What the caller gets, from this rank's output. That is None if other ranks compute it."""
        if self._watch is not None:
            self._watch.finish()
        if self._binding is not None and self.assignment.computes:
            output = self._binding.gather_output(output, self.layout)
            self._report_segments()
        return output if self.assignment.finish is None else self.assignment.finish(output)

    def _report_segments(self) -> None:
        name, ranks = type(self.model).__name__, self.layout.grid.ranks
        segments = {key: segment for key, segment in self.layout.segments.items() if segment.length}
        counts = {key: (segment.length, segment.held(ranks.rank)) for key, segment in segments.items()}
        self.generation.report.segments[name] = counts
        for key, segment in segments.items():
            if segment.length // segment.rows < ranks.size:
                note_fallback(f"{name}'s {key} has fewer tokens than there are ranks, so each rank computes all of it.")
