"""The entry points that know every family."""

from typing import TypeVar

from torch import nn

from .compat import uncompiled
from .errors import ArgumentTypeError
from .plans.language import Plan
from .plans.registry import check_pipelines_exist, import_models
from .wrapping.division import divide, divide_model
from .wrapping.pipeline import Pipeline

__all__ = ["parallelize", "parallelize_model"]

_Model = TypeVar("_Model", bound=nn.Module)

# Importing a family registers its plans.
for _family in ("flux", "qwen", "wan", "zimage", "cogvideox", "mochi", "sdxl"):
    import_models(f"{__package__}.{_family}.{_family}_xfuser")


def parallelize(pipe: Pipeline, plan: Plan | None = None) -> Pipeline:
    """Make a pipeline run on all ranks of this replica, in place, with the result of one.

    Args:
        pipe: A diffusers pipeline, classic or modular. From now on, every rank of the replica must make the same calls.
        plan: How to divide its denoisers. The pipeline keeps it. By default it is the plan for their class.

    Returns:
        `pipe`.

    Raises:
        StateError: `initialize` has not been called.
        UnsupportedError: The model has no plan, or it or one of its processors cannot be divided exactly.
        PlanError: The plan does not fit the model.

    Example:
        >>> image = wrapper.parallelize(pipe)("A fox in the snow").images[0]
    """
    check_is_plan(plan)
    return divide(pipe, plan=plan)


def parallelize_model(model: _Model, plan: Plan | None = None) -> _Model:
    """Make a bare transformer, UNet or ControlNet run on all ranks of this replica, in place.

    Every rank gives each forward the same whole inputs, and gets the whole output. Guidance is not split: the ranks of
    both halves divide the tokens.

    Args:
        model: The model, for a denoising loop or a training loop of your own.
        plan: How to divide it. By default it is the plan for its class.

    Returns:
        `model`.

    Raises:
        ArgumentTypeError: `model` is not a `torch.nn.Module`.
        StateError: `initialize` has not been called.
        UnsupportedError: The model has no plan, or it or one of its processors cannot be divided exactly.
        PlanError: The plan does not fit the model.

    Example:
        >>> prediction = wrapper.parallelize_model(transformer)(latents, timestep, text).sample
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(
            f"`model` must be a torch.nn.Module, not a {type(model).__name__}. For a pipeline, use wrapper.parallelize."
        )
    check_is_plan(plan)
    divide_model(uncompiled(model), plan)
    return model


def check_is_plan(plan: object) -> None:
    if plan is None:
        return
    if not isinstance(plan, Plan):
        raise ArgumentTypeError(f"`plan` must be a wrapper.Plan, not a {type(plan).__name__}.")
    check_pipelines_exist(plan)
