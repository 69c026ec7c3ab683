"""Which plan a model gets."""

import functools
import importlib
import importlib.util
import pkgutil
import re

from torch import nn

from ..errors import ArgumentTypeError, PlanError
from .language import Plan

_plans: dict[type, Plan] = {}


def register_plan(model_class: type[nn.Module], plan: Plan) -> None:
    """Make `plan` the default for `model_class` and its subclasses.

    Args:
        model_class: A subclass of `torch.nn.Module`.
        plan: It replaces any earlier plan for that class, in pipelines that are wrapped from now on.

    Raises:
        ArgumentTypeError: Either is of another type.
        PlanError: The plan's `pipelines` names a module that does not exist.

    Example:
        >>> wrapper.register_plan(PAN2Transformer3DModel, plan)
    """
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module) and isinstance(plan, Plan)):
        raise ArgumentTypeError(
            f"register_plan takes a model's class and a Plan, not {model_class!r:.80} and {plan!r:.80}."
        )
    check_pipelines_exist(plan)
    _plans[model_class] = plan


def offer_plan(model_class: type[nn.Module], plan: Plan) -> None:
    """For our own plans. A user's may have come first, and an older diffusers may lack some of their pipelines."""
    _plans.setdefault(model_class, plan)


def registered_plan(model: nn.Module) -> Plan | None:
    for base in type(model).__mro__:
        import_file_for(base.__module__)
        if base in _plans:
            return _plans[base]
    return None


def is_inherited(plan: Plan, model: nn.Module) -> bool:
    """Whether it is a base class's, which nobody has said to fit this class too."""
    return plan is registered_plan(model) and type(model) not in _plans


@functools.cache
def import_file_for(module: str) -> None:
    """diffusers' `transformer_ltx2` and `autoencoder_kl_ltx2` have `wrapper.models.ltx2`, and so on."""
    package, _, name = module.rpartition(".")
    own = f"{__name__.partition('.')[0]}.models." + re.sub(
        r"^transformer_|^autoencoder_kl_|_transformer_\dd$", "", name
    )
    if package.startswith("diffusers.models.") and importlib.util.find_spec(own):
        importlib.import_module(own)


def check_pipelines_exist(plan: Plan) -> None:
    """A misspelt name would turn CFG parallelism off without a word."""
    for name in plan.pipelines:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError):
            raise PlanError(
                f"The plan's pipelines has {name!r}, which is no module or package, nor a class in one. Give a tuple "
                "of names such as type(pipe).__module__."
            ) from None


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
