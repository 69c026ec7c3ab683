"""`check_plan`: which forwards are tried, on which ranks, and what a difference most likely means."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ..compat import is_offloaded, tree_map_only, uncompiled
from ..costs import Exchange
from ..degrees import Degrees
from ..errors import PlanError, UnsupportedError, UsageError, WrapperError
from ..families import check_is_plan
from ..plans.language import LOCAL, Arguments, Plan
from ..plans.paths import bind, find
from ..plans.validation import validate_plan
from ..runtime.adapter import required_denoisers
from ..wrapping.division import plan_of
from ..wrapping.parallel_model import ParallelModel
from ..wrapping.pipeline import restore
from .trial import TOLERANCE, Trial, distance

# No size divides by all of these.
_LAYOUTS: list[tuple[Degrees, Exchange]] = [
    (Degrees(2, 1), "packed"),
    (Degrees(3, 1), "overlapped"),
    (Degrees(2, 2), "overlapped"),
    (Degrees(1, 5), "packed"),
]


def check_plan(pipe: DiffusionPipeline | nn.Module, plan: Plan | None = None, **call_arguments: Any) -> str:
    """Compare a divided forward with the stock one, on 2 to 5 ranks that are threads of this process.

    It needs no torchrun and no second card, and changes nothing. It works on an fp32 copy of the model, so a small
    configuration with random weights serves best. It does not try the plan's `guidance` or `blocks`.

    Args:
        pipe: A pipeline, which is called until its first forward, or a bare model.
        plan: By default the plan that the model would get.
        call_arguments: Those of the pipeline's call, or of a bare model's forward.

    Returns:
        A few lines that say what was tried.

    Raises:
        PlanError: The plan does not fit, or a result differs. It names the first module that does, and a likely cause.
        UnsupportedError: The model has no plan, or is offloaded or sharded.
        UsageError: The call makes no forward.

    Example:
        >>> print(wrapper.check_plan(pipe, plan, prompt="A fox", height=80, width=48))
    """
    check_is_plan(plan)
    if isinstance(pipe, nn.Module):
        model, args, kwargs = uncompiled(pipe), (), call_arguments
    else:
        model, args, kwargs = _first_forward(pipe, call_arguments)
    plan = plan or plan_of(model, None if isinstance(pipe, nn.Module) else pipe)
    twin = _plain_copy(model)
    validate_plan(twin, plan)
    filled = _fill_zeros(twin)
    trial = Trial(twin, plan, tree_map_only(Tensor, _in_fp32, bind(model, args, kwargs)), len(args))

    lines = []
    for inputs, arguments in _variants(trial.arguments):
        worst = _check(replace(trial, arguments=arguments), inputs)
        lines.append(f"{type(model).__name__} with {inputs}: within {worst:.0e} of stock on 2, 3, 4 and 5 ranks.")
    if filled:
        lines.append(
            f"{len(filled)} weights such as {filled[0]} were zero and could hide a fault, so random ones stood in."
        )
    return "\n".join(lines)


class _ReachedError(Exception):
    """Ends a pipeline's call."""


def _first_forward(pipe: DiffusionPipeline, call_arguments: Arguments) -> tuple[nn.Module, tuple[Any, ...], Arguments]:
    seen = []

    def stop(model: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
        seen.append((model, args, kwargs))
        raise _ReachedError

    with ExitStack() as hooks, suppress(_ReachedError):
        for model in required_denoisers(pipe):
            hooks.enter_context(model.register_forward_pre_hook(stop, with_kwargs=True))
        pipe(**call_arguments)
    if not seen:
        raise UsageError("This call made no forward, so there is nothing to check. Give it at least one step.")
    return seen[0]


def _plain_copy(model: nn.Module) -> nn.Module:
    parallel = ParallelModel.of(model)
    if is_offloaded(model) or (parallel is not None and parallel.weights is not None):
        raise UnsupportedError("check_plan needs whole weights. Call it before offloading or sharding.")
    return restore(copy.deepcopy(model)).float().eval()


@torch.no_grad()
def _fill_zeros(model: nn.Module) -> list[str]:
    """A gate or a last layer that starts at zero would hide whatever comes before it."""
    generator = torch.Generator().manual_seed(0)
    zeros = {name: weight for name, weight in model.named_parameters() if not weight.any()}
    for weight in zeros.values():
        weight.copy_(0.2 * torch.randn(weight.shape, generator=generator))
    return list(zeros)


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _variants(arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
    yield "these inputs", arguments
    padded = {}
    for name, mask in arguments.items():
        if "mask" in name and isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] > 1:
            padded[name] = mask.clone()
            padded[name][:, (int(mask[0].count_nonzero()) + 1) // 2 :] = 0
    if padded:
        yield f"more padding in {' and '.join(padded)}", arguments | padded


def _check(trial: Trial, inputs: str) -> float:
    """The largest distance from the stock result."""
    expected, worst = trial.whole(), 0.0
    for degrees, exchange in _LAYOUTS:
        try:
            found = max(distance(output, expected) for output in trial.divided(degrees, exchange))
        except WrapperError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise PlanError(
                f"With {inputs} under {degrees}, the divided forward fails: {error}. Most likely a tensor with a value "
                "for each token is still whole, or the output is not gathered before it is reshaped."
            ) from error
        if found > TOLERANCE:
            where = trial.first_difference(degrees, exchange)
            raise PlanError(
                f"With {inputs} under {degrees}, the result is off by {found:.0e}. {_diagnosis(trial, where, inputs)}"
            )
        worst = max(worst, found)
    return worst


def _diagnosis(trial: Trial, where: tuple[str, float] | None, inputs: str) -> str:
    if where is None:
        return "Every module is right, so look at the plan's outputs, and at what the model does between its modules."
    path, found = where
    module = trial.model.get_submodule(path)
    entry = next((entry for entry in trial.plan.attention if module in find(trial.model, entry)), None)
    if entry is None:
        cause = "It treats tokens by their position or their count, or mixes them, and sees only one rank's."
    elif trial.plan.attention[entry] is LOCAL:
        cause = f"The plan's attention[{entry!r}] is LOCAL, but its keys seem to be divided. Use Attend."
    elif "padding" in inputs:
        cause = f"Its mask does not follow the tokens. Split the mask with them, or mend attention[{entry!r}]."
    else:
        cause = f"Check the order of the segments in attention[{entry!r}], and that its rope and its mask follow them."
    return f"The first module that differs is {path}, a {type(module).__name__}, by {found:.0e}. {cause}"
