"""The forward that replaces a model's own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from wrapper.distributed.agreement import check_agreement
from wrapper.distributed.faults import together
from wrapper.distributed.groups import ALONE, Replica, current_replica
from wrapper.distributed.layout import Layout
from wrapper.patching.guidance import Duty, Guidance
from wrapper.patching.modules import check_plan, positional_names
from wrapper.patching.patches import Replacement, applied
from wrapper.patching.plan import Arguments, Plan
from wrapper.patching.run import apply_input_rules, apply_output_rule, bind, plan_patches, unbind
from wrapper.patching.steps import Steps


class Weights(Protocol):
    """Weights that the ranks must fetch together, block by block."""

    def fetching(self) -> AbstractContextManager[None]:
        """While this lasts, each block fetches its weights when it is called."""

    def pass_by(self, block: nn.Module) -> None:
        """Take part in fetching the weights of a block that only other ranks run."""

    def make_whole(self) -> None: ...


@dataclass(frozen=True)
class Run:
    """One forward on this rank."""

    model: nn.Module
    replica: Replica
    duty: Duty
    layout: Layout
    weights: Weights | None


@dataclass(frozen=True)
class PipelineCall:
    """A wrapped pipeline's call that is under way. The ranks have agreed on it, and its models have been checked."""

    models: tuple[nn.Module, ...]
    replica: Replica
    steps: Steps | None = None
    guidance: Guidance | None = None  # only if we know what the pipeline does with its models' results
    # What the pipeline's features put around each forward's blocks, inside the plan's splits.
    features: tuple[Callable[[Run], AbstractContextManager[None]], ...] = ()


pipeline_call: ContextVar[PipelineCall | None] = ContextVar("pipeline_call", default=None)


class ParallelForward(Replacement):
    """Splits the inputs, swaps in the parallel processors, runs the stock forward and gathers the output."""

    plan: Plan | None = None  # None if the tokens are not divided
    weights: Weights | None = None
    fp8 = ""

    def remove(self) -> None:
        if self.weights is not None:
            self.weights.make_whole()
        super().remove()

    # When the whole model is compiled, only the stock forward is traced. What is around it stays plain Python.
    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._begin(args, kwargs)
        try:
            output = self.__wrapped__(*forward.args, **forward.kwargs) if forward.computes else None
        except BaseException as error:
            forward.fail(error)
            raise
        return forward.finish(output)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: Arguments) -> "_Forward":
        if self.is_removed:
            return _Forward(list(args), kwargs, True, ExitStack(), lambda output: output)
        model, plan = self.model, self.plan
        arguments = bind(positional_names(model), args, kwargs)
        with ExitStack() as stack:
            call = pipeline_call.get()
            if call is None or model not in call.models:
                call = self._call_from_outside(arguments, stack)
            history = call.steps.count_forward(model, arguments) if call.steps else None
            duty = Duty((call.replica if plan else ALONE).everyone)
            if plan is not None and call.guidance is not None:
                duty = call.guidance.assign(model, plan, arguments)
            layout = Layout(duty.grid, duty.local_residuals, "" if torch.is_grad_enabled() else self.fp8, history)
            run = Run(model, call.replica, duty, layout, self.weights)
            if duty.computes:
                gather = self._patch(call, run, arguments, stack)
            elif self.weights is not None and call.guidance is not None:
                call.guidance.keep_up = lambda: self._keep_up(call, run, arguments, len(args))

            def finish(output: Any) -> Any:
                return duty.finish(gather(output) if duty.computes else output)

            return _Forward(*unbind(arguments, len(args)), duty.computes, stack.pop_all(), finish)

    def _patch(self, call: PipelineCall, run: Run, arguments: Arguments, stack: ExitStack) -> Callable[[Any], Any]:
        """Patch the model until `stack` closes, and split `arguments`. Returns what makes the output whole."""
        model, plan, layout = self.model, self.plan, run.layout
        if self.weights is not None:
            stack.enter_context(self.weights.fetching())
        for feature in call.features:
            stack.enter_context(feature(run))
        if plan is None or layout.grid.ranks.size == 1:
            return lambda output: output
        if plan.prepare is not None:
            plan.prepare(model, arguments, layout)
        apply_input_rules("", plan.inputs.get("", {}), positional_names(model), arguments, layout)
        stack.enter_context(applied(plan_patches(model, plan, layout)))
        rule = plan.outputs.get("")
        return lambda output: output if rule is None else apply_output_rule("", rule, output, layout)

    def _keep_up(self, call: PipelineCall, run: Run, arguments: Arguments, positional: int) -> None:
        """Run a forward that was left to the other half, which needs this half's weights for it."""
        with ExitStack() as stack:
            self._patch(call, run, arguments, stack)
            args, kwargs = unbind(arguments, positional)
            self.__wrapped__(*args, **kwargs)

    def _call_from_outside(self, arguments: Arguments, stack: ExitStack) -> PipelineCall:
        replica = ALONE if self.plan is None and self.weights is None else current_replica()
        stack.enter_context(together(replica))
        # Ranks that only share weights may have inputs of their own, but must be in the same model.
        check_agreement(
            {"model": type(self.model).__name__, **(arguments if self.plan else {})},
            replica,
            "Give the model the same inputs on every rank of a replica. Seed the generator alike, "
            "or wrap the pipeline that calls it, which shares one random state.",
        )
        if self.plan is not None:
            check_plan(self.model, self.plan)
        return PipelineCall((self.model,), replica)


@dataclass
class _Forward:
    """One forward between its beginning and its end."""

    args: list[Any]
    kwargs: Arguments
    computes: bool
    stack: ExitStack
    make_result: Callable[[Any], Any]

    @torch.compiler.disable
    def fail(self, error: BaseException) -> None:
        self.stack.__exit__(type(error), error, error.__traceback__)

    @torch.compiler.disable
    def finish(self, output: Any) -> Any:
        with self.stack:
            return self.make_result(output)
