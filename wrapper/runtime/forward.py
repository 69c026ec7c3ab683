"""One forward of a wrapped model, on this rank."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..compat import tree_map_only
from ..distributed.layout import EXACT, History, Layout
from ..distributed.mesh import ALONE
from ..errors import UnsupportedError
from ..plans.language import Arguments
from ..plans.paths import unbind
from ..reports import note_fallback
from . import around_foreign_code as foreign_code
from .binding import Binding
from .generation import Generation
from .guidance import Assignment
from .hooks import attached
from .planned_forward import planned_forward_of
from .proof import check_against_whole
from .state import ShardState
from .whole_layers import Gathering, Recording, Rehearsal, WholeCalls


class Weights(Protocol):
    """Weights that the ranks must fetch together, block by block."""

    def state(self) -> ShardState: ...

    def note_agreement(self) -> None:
        """The ranks have compared the last `state`, and found it alike."""

    def fetching(self, model: nn.Module) -> AbstractContextManager[None]:
        """While this lasts, each block fetches its weights when it is called."""

    def skip_block(self, block: nn.Module) -> None:
        """Take part in fetching the weights of a block that only other ranks run."""

    def make_whole(self) -> None: ...


class Forward:
    """Works out this rank's part. `attach` then divides the inputs, and `result` makes the output whole."""

    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        positional: int,  # how many of the arguments were passed by position
        generation: Generation,
        binding: Binding | None,  # None if the tokens are not divided
        weights: Weights | None,
    ) -> None:
        self.model, self.arguments, self.generation, self.weights = model, arguments, generation, weights
        self.positional = positional
        generation.begin_forward(model, arguments)
        count, branches, steps = generation.branch_count(), generation.branches, generation.steps
        history = steps.count_forward(model, arguments, count, branches.index if branches else None) if steps else None
        if binding is None:
            self.assignment = Assignment(ALONE.replica_grid)
        elif branches is not None:
            self.assignment = branches.assignment()
        elif generation.guidance is not None:
            self.assignment = generation.guidance.assign(model, binding.plan, arguments, is_guided=count > 1)
        else:
            self.assignment = Assignment(generation.mesh.replica_grid)
        if binding is not None and binding.mixing_hook:
            note_fallback(
                f"{binding.mixing_hook} needs all tokens, so each rank computes all of a forward that has it."
            )
            self._run_whole()
        self._foreign = generation.foreign.of(model)
        self._sites: Recording | Gathering | None = None
        whole_calls = (
            self._route_around_foreign_code(binding, history) if binding is not None and self._foreign else None
        )
        options = EXACT if torch.is_grad_enabled() else generation.options
        self.layout = Layout(self.assignment.grid, self.assignment.local_residuals, options, history)
        if whole_calls is not None:
            self._sites = Gathering(model, self._foreign, whole_calls, self.layout, self._note)
        self._binding = binding if self.assignment.grid.ranks.size > 1 else None
        self._whole_output: Any = None

    @property
    def is_divided(self) -> bool:
        return self._binding is not None

    def prove(self) -> None:
        """Run it whole first, so that `result` can compare."""
        self.layout.options = EXACT
        self._whole_output = self._run_aside(None, None, None)

    def attach(self, hooks: ExitStack) -> None:
        """Hook the model until `hooks` closes, and split the arguments. Later hooks go outside earlier ones."""
        if self._sites is not None:
            hooks.enter_context(attached(self._sites.inner_hooks()))
        if self.weights is not None:
            hooks.enter_context(self.weights.fetching(self.model))
        for feature in self.generation.features:
            hooks.enter_context(feature.around(self))
        self._divide(hooks, self._binding, self.arguments, self.layout, self._sites)

    def result(self, output: Any) -> Any:
        """What the caller gets, from this rank's output. That is None if other ranks compute it."""
        if self._binding is not None and self.assignment.computes:
            output = self._binding.gather_output(output, self.layout)
            self._report_segments()
        elif self._foreign:
            self._note(str(self._foreign), output)
        if isinstance(self._sites, Recording):
            foreign_code.keep(planned_forward_of(self.model).recorded, self._key, self._sites, output)
        if self._whole_output is not None:
            check_against_whole(self.model, output, self._whole_output, self.generation.mesh)
        return output if self.assignment.finish is None else self.assignment.finish(output)

    def _divide(
        self, hooks: ExitStack, binding: Binding | None, arguments: Arguments, layout: Layout | None, sites: Any
    ) -> None:
        if binding is not None and layout is not None:
            layout.keeps_stock_order = sites is not None
            binding.prepare(self.model, arguments, layout)
            binding.split_inputs(arguments, layout)
            hooks.enter_context(binding.attached(self.model, layout, sites.within_replaced if sites else ()))
        if sites is not None:
            hooks.enter_context(attached(sites.outer_hooks()))

    def _route_around_foreign_code(self, binding: Binding, history: History | None) -> WholeCalls | None:
        """Returns what its layers get on one rank, if the rest of this forward is divided. Guidance is not split."""
        foreign, generation = self._foreign, self.generation
        if "" in foreign.hooked:
            self._note("its inputs", self.arguments)
        if foreign == foreign._replace(hooked=foreign.hooked & {""}, replaced=frozenset()):
            return None  # The model's own hooks stand outside this forward.
        has_cache = history is not None and any(feature.remembers_steps for feature in generation.features)
        if self.model in generation.foreign.late and (has_cache or foreign_code.holds_state(self.arguments)):
            raise UnsupportedError(
                f"Your code at {foreign} was added during the call, and needs whole tensors, but a cache holds shards "
                "from earlier steps. Add it before the call."
            )
        self._key = foreign_code.key_of(foreign, self.arguments, self.assignment.grid.ranks.size)
        reason, recorded = (
            foreign_code.why_always_whole(foreign, binding, self.arguments),
            planned_forward_of(self.model).recorded.get(self._key),
        )
        # A cache cannot take over a whole step's values in a divided one.
        began_whole = has_cache and history is not None and history.values.setdefault(Recording, recorded is None)
        if not reason and recorded is None:
            self._sites = Recording(self.model, foreign)
        elif not (reason or began_whole) and recorded is not None and self.assignment.grid.ranks.size > 1:
            foreign_code.rehearse(recorded, lambda calls: self._rehearse(binding, calls))
            if not (reason := recorded.why_whole):
                return recorded.calls
        if reason:
            foreign_code.say_whole(self.model, foreign, reason)
        self._run_whole()
        return None

    def _rehearse(self, binding: Binding, calls: WholeCalls) -> None:
        layout = Layout(self.assignment.grid)
        self._run_aside(binding, layout, Rehearsal(self.model, self._foreign, calls, layout, self._note))

    @torch.no_grad()
    def _run_aside(self, binding: Binding | None, layout: Layout | None, sites: Rehearsal | None) -> Any:
        """A further forward, with no feature, that leaves the arguments and the random state as they were."""
        arguments = tree_map_only(Tensor, torch.clone, self.arguments)
        with ExitStack() as hooks:
            hooks.enter_context(
                torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
            )
            hooks.enter_context(attached(sites.inner_hooks() if sites else ()))
            if self.weights is not None:
                hooks.enter_context(self.weights.fetching(self.model))
            self._divide(hooks, binding, arguments, layout, sites)
            args, kwargs = unbind(arguments, self.positional)
            return planned_forward_of(self.model).__wrapped__(*args, **kwargs)

    def _run_whole(self) -> None:
        self.assignment = replace(self.assignment, grid=ALONE.replica_grid)

    def _note(self, path: str, value: Any) -> None:
        self.generation.foreign.note(f"{type(self.model).__name__} at {path}", value)

    def _report_segments(self) -> None:
        name, ranks = type(self.model).__name__, self.layout.grid.ranks
        segments = {key: segment for key, segment in self.layout.segments.items() if segment.length}
        counts = {key: (segment.length, segment.held(ranks.rank)) for key, segment in segments.items()}
        self.generation.report.segments[name] = counts
        for key, segment in segments.items():
            if segment.length // segment.rows < ranks.size:
                note_fallback(f"{name}'s {key} has fewer tokens than there are ranks, so each rank computes all of it.")
