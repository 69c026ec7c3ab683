"""The forward that replaces a model's own."""

from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from wrapper.distributed.agreement import check_agreement
from wrapper.distributed.groups import Replica, current_replica
from wrapper.distributed.layout import Layout
from wrapper.patching.guidance import Duty, Guidance
from wrapper.patching.modules import check_plan, positional_names
from wrapper.patching.patches import applied, innermost_forward, replace_forward
from wrapper.patching.plan import Arguments, Plan
from wrapper.patching.run import apply_input_rules, apply_output_rule, bind, plan_patches, unbind


@dataclass(frozen=True)
class PipelineCall:
    """A wrapped pipeline's call that is under way. The ranks have agreed on it, and its models have been checked."""

    models: tuple[nn.Module, ...]
    replica: Replica
    guidance: Guidance | None  # only if we know what the pipeline does with its models' results


pipeline_call: ContextVar[PipelineCall | None] = ContextVar("pipeline_call", default=None)


class ParallelForward:
    """Splits the inputs, swaps in the parallel processors, runs the stock forward and gathers the output.

    It keeps no process group, so a wrapped model can be copied, and outlives a new `initialize`.
    """

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.fp8 = ""
        self.is_removed = False
        self.__wrapped__ = innermost_forward(model)  # This name also gives `inspect` the stock signature.

    @staticmethod
    def of(model: nn.Module) -> "ParallelForward | None":
        return vars(model).get("_parallel_forward")

    def install(self) -> None:
        vars(self.model)["_parallel_forward"] = self
        replace_forward(self.model, self.__wrapped__, self)

    def remove(self) -> None:
        del vars(self.model)["_parallel_forward"]
        replace_forward(self.model, self, self.__wrapped__)
        self.is_removed = True  # Someone may have wrapped it in turn, and still call it.

    # When the whole model is compiled, only the stock forward is traced. What is around it stays plain Python.
    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed:
            return self.__wrapped__(*args, **kwargs)
        run = self._begin(args, kwargs)
        try:
            output = self.__wrapped__(*run.args, **run.kwargs) if run.duty.computes else None
        finally:
            run.unpatch()
        return run.finish(output)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: Arguments) -> "_Run":
        model, plan = self.model, self.plan
        arguments = bind(positional_names(model), args, kwargs)
        call = pipeline_call.get()
        if call is None or model not in call.models:
            call = self._call_from_outside(arguments)
        duty = call.guidance.assign(model, plan, arguments) if call.guidance else Duty(call.replica.everyone)
        layout = Layout(duty.grid, call.guidance is not None, "" if torch.is_grad_enabled() else self.fp8)
        patches = ExitStack()
        is_divided = duty.computes and duty.grid.ranks.size > 1
        if is_divided:
            if plan.prepare is not None:
                plan.prepare(model, arguments, layout)
            apply_input_rules("", plan.inputs.get("", {}), positional_names(model), arguments, layout)
            patches.enter_context(applied(plan_patches(model, plan, layout)))
        output_rule = plan.outputs.get("") if is_divided else None
        return _Run(*unbind(arguments, len(args)), duty, layout, output_rule, patches)

    def _call_from_outside(self, arguments: Arguments) -> PipelineCall:
        replica = current_replica()
        check_agreement(
            arguments,
            replica.cpu_group,
            "Give the model the same inputs on every rank of a replica. Seed the generator alike, "
            "or wrap the pipeline that calls it, which shares one random state.",
        )
        check_plan(self.model, self.plan)
        return PipelineCall((self.model,), replica, None)


@dataclass
class _Run:
    """One forward between its beginning and its end."""

    args: list[Any]
    kwargs: Arguments
    duty: Duty
    layout: Layout
    output_rule: Any
    patches: ExitStack

    @torch.compiler.disable
    def unpatch(self) -> None:
        self.patches.close()

    @torch.compiler.disable
    def finish(self, output: Any) -> Any:
        if self.output_rule is not None:
            output = apply_output_rule("", self.output_rule, output, self.layout)
        return self.duty.finish(output)
