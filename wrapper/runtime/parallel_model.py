"""The forward that replaces a model's own."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..distributed.agreement import check_agreement
from ..distributed.mesh import ALONE, current_mesh
from ..plans.language import Arguments, Plan
from ..plans.paths import bind, unbind
from ..reports import Report
from .foreign_sites import ForeignSites
from .forward import Forward, Weights
from .generation import Generation, current_generation
from .hooks import Call
from .planned_forward import PlannedForward
from .proof import needs_proof
from .state import ModelState, ambient_settings

_DIRECT_CALL_REMEDY = (
    "Give the model the same weights and inputs on every rank of a replica. Seed the generator alike, "
    "or wrap the pipeline that calls it, which shares one random state."
)


class ParallelModel(PlannedForward):
    """Splits the inputs, attaches the plan's hooks, runs the stock forward and gathers the output."""

    __slots__ = ("_proven", "report", "weights")

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.weights: Weights | None = None
        self.report: Report | None = None  # of the last direct call
        self._proven: Plan | None = None

    @property
    def needs_ranks(self) -> bool:
        return self.plan is not None or self.weights is not None

    def state(self) -> ModelState:
        """What must be alike on all ranks, apart from the inputs."""
        return ModelState(self.model, None if self.weights is None else self.weights.state())

    def awaits_proof(self, plan: Plan) -> bool:
        return plan is not self._proven and needs_proof(self.model, plan)

    def note_agreement(self) -> None:
        if self.weights is not None:
            self.weights.note_agreement()

    def remove(self) -> None:
        if self.weights is not None:
            self.weights.make_whole()
        super().remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "weights": self.weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weights, self.report, self._proven = state["weights"], None, None

    # When the whole model is compiled, only the stock forward is traced. What is around it stays plain Python.
    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._begin(args, kwargs)
        try:
            output = None if call.stock is None else call.stock(*call.args, **call.kwargs)
        except BaseException as error:
            call.fail(error)
            raise
        return call.finish(output)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: Arguments) -> "_OpenCall":
        if self.is_removed:
            return _OpenCall(self.__wrapped__, list(args), kwargs, None, ExitStack())
        model = self.model
        arguments = bind(model, args, kwargs)
        with ExitStack() as stack:
            generation = current_generation.get()
            if generation is None or model not in generation.plans:
                generation = self._start_direct_call(arguments, stack)
            stack.enter_context(self.lock)
            plan = generation.plans[model]
            binding = None if plan is None else self.binding(plan)
            forward = Forward(model, arguments, len(args), generation, binding, self.weights)
            if (
                plan is not None
                and forward.is_divided
                and generation.mesh.cpu_group is not None
                and self.awaits_proof(plan)
            ):
                forward.prove()
                stack.push(lambda error, *_: setattr(self, "_proven", None if error else plan))
            if forward.assignment.computes:
                forward.attach(stack)
            elif self.weights is not None and generation.guidance is not None:
                generation.guidance.keep_up = partial(self._keep_up, forward)
            stock = self.__wrapped__ if forward.assignment.computes else None
            return _OpenCall(stock, *unbind(arguments, len(args)), forward, stack.pop_all())

    def _keep_up(self, forward: Forward) -> None:
        """Run a forward that was left to the other half, which needs this half's weights for it."""
        with ExitStack() as stack:
            forward.attach(stack)
            args, kwargs = unbind(forward.arguments, forward.positional)
            self.__wrapped__(*args, **kwargs)

    def _start_direct_call(self, arguments: Arguments, stack: ExitStack) -> Generation:
        mesh = current_mesh() if self.needs_ranks else ALONE
        stack.enter_context(mesh.collective_call())
        foreign = ForeignSites(mesh, {self.model: self.plan})
        if mesh.cpu_group is not None:
            values = {
                "model": type(self.model).__name__,
                "exchange": mesh.replica_grid.exchange,
                "torch's settings": ambient_settings(),
                "its state": self.state(),
            }
            # Ranks that only share weights may have inputs of their own.
            values |= {} if self.plan is None else arguments
            check_agreement(values, mesh, _DIRECT_CALL_REMEDY)
            foreign.agree()
            stack.push(lambda error, *_: None if error else foreign.compare())
            self.note_agreement()
            mesh.connect()
        generation = Generation(mesh, {self.model: self.plan}, foreign)
        stack.enter_context(generation.running())
        self.report = generation.report
        return generation


@dataclass
class _OpenCall:
    """A forward between its beginning and its end."""

    stock: Call | None  # None if other ranks compute it
    args: list[Any]
    kwargs: Arguments
    forward: Forward | None
    stack: ExitStack

    @torch.compiler.disable
    def fail(self, error: BaseException) -> None:
        self.stack.__exit__(type(error), error, error.__traceback__)

    @torch.compiler.disable
    def finish(self, output: Any) -> Any:
        with self.stack:
            return output if self.forward is None else self.forward.result(output)
