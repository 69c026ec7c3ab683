"""One call on a mesh: of a wrapped pipeline, or of a wrapped model alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from diffusers import DiffusionPipeline
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.modular_pipelines import BlockState
from torch import nn

from ..distributed.layout import EXACT, Options
from ..distributed.mesh import ALONE, Mesh
from ..errors import UnsupportedError
from ..plans.language import Arguments, Plan, Residuals
from ..reports import Report, current_report, note_fallback
from . import adapter
from .features import Feature
from .foreign_sites import ForeignSites
from .guidance import Guidance
from .guiders import Branches
from .lockstep import Lockstep
from .steps import Steps
from .watching import Step, current_watchers

FOREIGN_CODE_SEES_BOTH = "a hook or a layer of yours must see both branches"


@dataclass(eq=False)
class Generation:
    """All that a call's forwards need to know, and all that they leave behind. It ends with the call."""

    mesh: Mesh
    plans: Mapping[nn.Module, Plan | None]  # for each of its models; None if the tokens are not divided
    foreign: ForeignSites
    options: Options = EXACT
    features: Sequence[Feature] = ()
    pipe: DiffusionPipeline | None = None
    arguments: Arguments = field(default_factory=dict)  # of the pipeline's call
    steps: Steps | None = None  # only in a pipeline
    lockstep: Lockstep | None = None  # only in a pipeline on several ranks
    guidance: Guidance | None = None  # only if we know what the pipeline does with its models' results
    branches: Branches | None = None  # in place of that, where guiders run the branches
    cfg_fallback_reason: str = ""  # the reason why there is no `guidance`, in a pipeline
    reached: set[nn.Module] = field(default_factory=set)  # the models whose replaced forward has run
    report: Report = field(default_factory=Report)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this the thread's current generation, and free its tensors afterwards, however it ends."""
        report_token = current_report.set(self.report)
        try:
            with as_current(self):
                yield
        finally:
            current_report.reset(report_token)
            self.start_afresh()
            if self.guidance is not None:
                self.guidance.forget()
            if self.lockstep is not None:
                self.lockstep.forget()

    def begin_forward(self, model: nn.Module, arguments: Arguments) -> None:
        self.reached.add(model)
        if self.cfg_fallback_reason and self.mesh.cfg.size > 1:
            note_fallback(
                f"Guidance is not split, because {self.cfg_fallback_reason}. "
                "The ranks of both halves divide the tokens instead."
            )
        if self.lockstep is not None and not (self.branches is not None and self.branches.is_in_turn):
            plan = self.plans[model]
            rules = {} if plan is None else plan.inputs.get("", {})
            # A ControlNet's residuals may be divided already.
            whole = {name: value for name, value in arguments.items() if not isinstance(rules.get(name), Residuals)}
            self.lockstep.before_forward(model, whole, may_wait=self.guidance is None or self.guidance.first is None)
        if self.foreign.late and self.guidance is not None:  # The ranks have met, so no branch is under way.
            self.guidance, self.cfg_fallback_reason = None, FOREIGN_CODE_SEES_BOTH

    def deal_branches(self, guider: BaseGuidance, batches: list[BlockState]) -> list[BlockState]:
        assert self.branches is not None
        if self.lockstep is not None:  # The halves' forwards will have different inputs.
            inputs = {str(index): batch.as_dict() for index, batch in enumerate(batches)}
            self.lockstep.before_forward(adapter.denoisers_of(self.pipe)[0], inputs, may_wait=True)
        if self.foreign.late:
            self.branches.is_split, self.cfg_fallback_reason = False, FOREIGN_CODE_SEES_BOTH
        return self.branches.deal(guider, batches)

    def check_was_reached(self, model: nn.Module, *_: object) -> None:
        """A hook for after a forward that someone has replaced."""
        if model not in self.reached:
            raise UnsupportedError(
                f"The forward of {type(model).__name__} was replaced after wrapping, so nothing is divided. Call the "
                "forward that it replaces from yours. To skip blocks, use wrapper.enable_cache."
            )

    def branch_count(self) -> int:
        """Of this step: known from a guider, and otherwise predicted."""
        if self.branches is not None:
            return self.branches.count
        return 2 if self.pipe is not None and adapter.is_guided(self.pipe, self.arguments) else 1

    def step_scheduler(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.guidance is not None:
            self.guidance.end_step()
        if self.steps is not None:
            self.steps.advance()
        if self.lockstep is not None:
            self.lockstep.before_scheduler_step(scheduler)
        output = scheduler.step(*args, **kwargs)
        if self.lockstep is not None:
            self.lockstep.after_scheduler_step(output)
        for watcher in current_watchers.get():
            done = self.steps.index if self.steps else 0
            total = max(done, adapter.step_count(self.pipe))
            watcher(Step(done, total, self.mesh, scheduler, args[0] if args else kwargs.get("model_output"), output))
        return output

    def set_timesteps(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.start_afresh()
        return scheduler.set_timesteps(*args, **kwargs)

    def start_afresh(self) -> None:
        """Nothing from earlier steps applies to new timesteps."""
        if self.steps is not None:
            self.steps.forget()


current_generation: ContextVar[Generation | None] = ContextVar("current_generation", default=None)

# Current within a user's callback. That often runs on one rank only, where nothing may wait for the others unasked.
IN_CALLBACK = Generation(ALONE, {}, ForeignSites(ALONE, {}))


@contextmanager
def as_current(generation: Generation) -> Iterator[None]:
    token = current_generation.set(generation)
    try:
        yield
    finally:
        current_generation.reset(token)
