"""One call on a mesh: of a wrapped pipeline, or of a wrapped model alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from diffusers import DiffusionPipeline
from torch import nn

from wrapper.distributed.layout import EXACT, Options
from wrapper.distributed.mesh import ALONE, Mesh
from wrapper.plans.language import Arguments, Plan
from wrapper.reports import Report, current_report
from wrapper.runtime import adapter
from wrapper.runtime.features import Feature
from wrapper.runtime.guidance import Guidance
from wrapper.runtime.steps import Steps


@dataclass(eq=False)
class Generation:
    """All that a call's forwards need to know, and all that they leave behind. It ends with the call."""

    mesh: Mesh
    plans: Mapping[nn.Module, Plan | None]  # for each of its models; None if the tokens are not divided
    options: Options = EXACT
    features: Sequence[Feature] = ()
    pipe: DiffusionPipeline | None = None
    arguments: Arguments = field(default_factory=dict)  # of the pipeline's call
    steps: Steps | None = None  # only in a pipeline
    guidance: Guidance | None = None  # only if we know what the pipeline does with its models' results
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

    def is_guided(self) -> bool:
        return self.pipe is not None and adapter.is_guided(self.pipe, self.arguments)

    def end_step(self) -> None:
        """The pipeline is about to step its scheduler."""
        if self.guidance is not None:
            self.guidance.end_step()
        if self.steps is not None:
            self.steps.advance()

    def start_afresh(self) -> None:
        """The pipeline sets new timesteps, to which nothing from earlier steps applies."""
        if self.steps is not None:
            self.steps.forget()


current_generation: ContextVar[Generation | None] = ContextVar("current_generation", default=None)

# Current within a user's callback. That often runs on one rank only, where nothing may wait for the others unasked.
IN_CALLBACK = Generation(ALONE, {})


@contextmanager
def as_current(generation: Generation) -> Iterator[None]:
    token = current_generation.set(generation)
    try:
        yield
    finally:
        current_generation.reset(token)
