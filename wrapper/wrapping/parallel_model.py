"""The forward that replaces a model's own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import dynamo_callback, is_offloaded, tree_leaves
from ..consistency.foreign_results import ForeignResultsCheck
from ..consistency.proof import PlanProof
from ..consistency.start import compare_direct_call
from ..devices.current import own_device, platform
from ..distributed.mesh import ALONE, current_mesh
from ..plans.language import Arguments
from ..plans.paths import bind, unbind
from ..reports import Report
from ..runtime.foreign.sites import ForeignSites
from ..runtime.forward import Forward
from ..runtime.generation import Generation, current_generation
from ..runtime.guidance.base import Guidance
from ..runtime.hooks import Call
from ..runtime.lanes import LaneChoice, run_in_lanes
from ..runtime.planned_forward import PlannedForward


class ParallelModel(PlannedForward):
    """Splits the inputs, attaches the plan's hooks, runs the stock forward and gathers the output."""

    __slots__ = ("report",)

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.report: Report | None = None  # of the last direct call

    @property
    def needs_ranks(self) -> bool:
        return self.plan is not None or self._is_sharded

    @property
    def _is_sharded(self) -> bool:
        return self.weights is not None and self.weights.is_sharded

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.report = None

    # When the whole model is compiled, only the stock forward is traced. What is around it stays plain Python.
    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._begin(args, kwargs, is_traced=dynamo_callback() is not None)
        try:
            output = None if call.stock is None else call.stock(*call.args, **call.kwargs)
        except BaseException as error:
            call.fail(error)
            raise
        return call.finish(output)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: Arguments, is_traced: bool) -> "_OpenCall":
        if self.is_removed:
            return _OpenCall(self.__wrapped__, list(args), kwargs, None, ExitStack())
        model = self.model
        arguments = bind(model, args, kwargs)
        with ExitStack() as stack:
            generation = current_generation.get()
            if generation is None or model not in generation.plans:
                generation = self._start_direct_call(arguments, stack)
            stack.enter_context(self.lock)
            forward = generation.begin_forward(model, arguments, len(args), is_traced)
            if forward.assignment.computes:
                generation.attach(forward, stack)
            elif self._is_sharded:
                generation.guidance.note_skipped(partial(self._keep_up, generation, forward))
            stock = self.__wrapped__ if forward.assignment.computes else None
            end = partial(generation.end_forward, forward)
            if stock is not None and forward.has_lanes:
                return _OpenCall(run_in_lanes, [forward, stock], {}, end, stack.pop_all())
            return _OpenCall(stock, *unbind(arguments, len(args)), end, stack.pop_all())

    def _keep_up(self, generation: Generation, forward: Forward) -> None:
        """Run a forward that was left to the other half, which needs this half's weights for it."""
        with ExitStack() as stack:
            generation.attach(forward, stack)
            args, kwargs = unbind(forward.arguments, forward.positional)
            self.__wrapped__(*args, **kwargs)

    def _start_direct_call(self, arguments: Arguments, stack: ExitStack) -> Generation:
        mesh = current_mesh() if self.needs_ranks else ALONE
        stack.enter_context(mesh.collective_call())
        generation = Generation(mesh, {self.model: self.plan}, Guidance(mesh))
        if mesh.cpu_group is not None:
            # Ranks that only share weights may have inputs of their own.
            compare_direct_call(self.model, {} if self.plan is None else arguments, mesh)
            inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
            if inputs and all(tensor.device != own_device() for tensor in inputs) and not is_offloaded(self.model):
                mesh.check_device(inputs[0].device, f"The input of {type(self.model).__name__}")
            results = ForeignResultsCheck()
            foreign = ForeignSites(mesh, generation.plans, generation.guidance, results.note)
            generation.listeners = [foreign, results, PlanProof(), LaneChoice()]
            mesh.connect()
            if torch.is_grad_enabled() and self.plan is not None and _has_dropout(self.model):
                stack.enter_context(_own_random_state(mesh.branch.ranks.rank))
        stack.enter_context(generation.running())
        self.report = generation.report
        return generation


def _has_dropout(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.Dropout) and layer.training and layer.p for layer in model.modules())


@contextmanager
def _own_random_state(rank: int) -> Iterator[None]:
    """With the same seed, every rank would drop the same places of its tokens."""
    seed = int(torch.randint(2**62, (), device="cpu")) + rank
    with platform().forked_random_state():
        for generator in platform().default_generators():
            generator.manual_seed(seed)
        yield


@dataclass
class _OpenCall:
    """A forward between its beginning and its end."""

    stock: Call | None  # None if other ranks compute it
    args: list[Any]
    kwargs: Arguments
    end: Call | None  # from this rank's output to the caller's
    stack: ExitStack

    @torch.compiler.disable
    def fail(self, error: BaseException) -> None:
        self.stack.__exit__(type(error), error, error.__traceback__)

    @torch.compiler.disable
    def finish(self, output: Any) -> Any:
        with self.stack:
            return output if self.end is None else self.end(output)
