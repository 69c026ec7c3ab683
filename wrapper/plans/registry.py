"""Which plan a model gets."""

import importlib

from torch import nn

from wrapper.errors import ArgumentTypeError
from wrapper.plans.language import Plan

_plans: dict[type, Plan] = {}


def register_plan(model_class: type[nn.Module], plan: Plan) -> None:
    """Make `plan` the default for `model_class` and its subclasses.

    Args:
        model_class: A subclass of `torch.nn.Module`.
        plan: It replaces any earlier plan for that class, in pipelines that are wrapped from now on.

    Raises:
        ArgumentTypeError: Either is of another type.

    Example:
        >>> wrapper.register_plan(PAN2Transformer3DModel, plan)
    """
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module) and isinstance(plan, Plan)):
        raise ArgumentTypeError(
            f"register_plan takes a model's class and a Plan, not {model_class!r:.80} and {plan!r:.80}."
        )
    _plans[model_class] = plan


def registered_plan(model: nn.Module) -> Plan | None:
    return next((_plans[base] for base in type(model).__mro__ if base in _plans), None)


def registered_names() -> list[str]:
    return sorted(model_class.__name__ for model_class in _plans)


def import_models(*modules: str) -> tuple[type, ...]:
    """Import model files, and return the classes that they list as MODELS. The installed diffusers may lack some."""
    models: list[type] = []
    for module in modules:
        try:
            models += importlib.import_module(module).MODELS
        except ImportError as error:
            if not (error.name or "").startswith("diffusers"):
                raise
    return tuple(models)
