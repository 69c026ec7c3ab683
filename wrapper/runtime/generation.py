"""One call on a mesh: of a wrapped pipeline, or of a wrapped model alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from diffusers import DiffusionPipeline
from torch import nn

from ..distributed.mesh import ALONE, Mesh
from ..plans.language import Arguments, Plan
from ..reports import Report, current_report, note_fallback
from . import adapter
from .events import Listener
from .forward import Forward
from .guidance.base import Assignment, Guidance
from .planned_forward import planned_forward_of
from .steps import Steps
from .watching import Step, current_watchers


@dataclass(eq=False)
class Generation:
    """Counts a call's steps, has its guidance deal out the forwards, and tells its listeners of both."""

    mesh: Mesh
    plans: Mapping[nn.Module, Plan | None]  # for each of its models; None if the tokens are not divided
    guidance: Guidance
    listeners: Sequence[Listener] = ()
    pipe: DiffusionPipeline | None = None
    steps: Steps = field(default_factory=Steps)
    reached: set[nn.Module] = field(default_factory=set)  # the models whose replaced forward has run
    report: Report = field(default_factory=Report)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make this the thread's current generation, and free its tensors afterwards, however it ends."""
        report_token = current_report.set(self.report)
        try:
            with as_current(self):
                yield
            for listener in self.listeners:
                listener.end_call(self.mesh)
        finally:
            current_report.reset(report_token)
            self.steps.forget()
            self.guidance.forget()
            self.listeners = ()

    def between_steps(self, is_interrupted: bool) -> bool:
        for listener in self.listeners:
            is_interrupted = listener.between_steps(is_interrupted)
        return is_interrupted

    def before_transfers(self) -> None:
        for listener in self.listeners:
            listener.before_transfers()

    def inputs_ready(self, model: nn.Module, inputs: Arguments) -> None:
        if may_wait := self.guidance.halves_are_in_step:
            self.before_transfers()
        for listener in self.listeners:
            listener.inputs_ready(model, inputs, may_wait)

    def begin_forward(
        self, model: nn.Module, arguments: Arguments, positional: int, is_traced: bool = False
    ) -> Forward:
        guidance, plan, planned = self.guidance, self.plans[model], planned_forward_of(model)
        binding = None if plan is None else planned.binding(plan)
        self.reached.add(model)
        if guidance.halves_share_inputs:
            self.inputs_ready(model, arguments)
        if guidance.fallback_reason and self.mesh.cfg.size > 1:
            note_fallback(
                f"Guidance is not split, because {guidance.fallback_reason}. "
                "The ranks of both halves divide the tokens instead."
            )
        history = None
        if self.pipe is not None:
            history = self.steps.count_forward(model, arguments, guidance.branch_count, guidance.branch)
        assignment = Assignment(ALONE.replica_grid) if plan is None else guidance.assign(model, plan, arguments)
        place = planned.weights, history, self.steps.index, is_traced
        forward = Forward(model, arguments, positional, self.mesh, assignment, binding, *place)
        for listener in self.listeners:
            listener.before_forward(forward)
        return forward

    def attach(self, forward: Forward, hooks: ExitStack) -> None:
        forward.attach(hooks, (listener.around_blocks(forward) for listener in self.listeners))

    def end_forward(self, forward: Forward, output: Any) -> Any:
        """What the caller gets, from this rank's output."""
        output, combine = forward.gather(output), forward.assignment.combine
        for listener in self.listeners:
            listener.after_forward(forward, output)
        return output if combine is None else combine(output)

    def step_scheduler(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.guidance.end_step()
        self.steps.advance()
        output = scheduler.step(*args, **kwargs)
        for listener in self.listeners:
            listener.after_step(scheduler, output)
        for watcher in current_watchers.get():
            done, prediction = self.steps.index, args[0] if args else kwargs.get("model_output")
            watcher(Step(done, max(done, adapter.step_count(self.pipe)), self.mesh, scheduler, prediction, output))
        return output

    def set_timesteps(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.steps.forget()  # Nothing from earlier steps applies to new timesteps.
        return scheduler.set_timesteps(*args, **kwargs)

    @contextmanager
    def in_callback(self, tensors: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for listener in self.listeners:
                stack.enter_context(listener.around_callback(tensors))
            with as_current(IN_CALLBACK):
                yield


current_generation: ContextVar[Generation | None] = ContextVar("current_generation", default=None)

# Current within a user's callback. That often runs on one rank only, where nothing may wait for the others unasked.
IN_CALLBACK = Generation(ALONE, {}, Guidance(ALONE))


@contextmanager
def as_current(generation: Generation) -> Iterator[None]:
    token = current_generation.set(generation)
    try:
        yield
    finally:
        current_generation.reset(token)
