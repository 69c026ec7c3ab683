"""Finding the modules and arguments that a plan names."""

import functools
import inspect
import itertools
from typing import Any

from torch import nn

from ..compat import children_of, uncompiled


def find(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules at `path`. An empty list or an attribute that is None gives none, and a missing attribute raises."""
    modules = [model]
    if not path:
        return modules
    for step, following in itertools.pairwise([*path.split("."), ""]):
        if step == "*":
            modules = [child for module in modules for child in module.children()]
        elif step == "**":
            modules = [child for module in modules for child in module.modules() if following in children_of(child)]
        elif step == "-1":
            modules = [child for module in modules for child in list(module.children())[-1:]]
        else:
            modules = [child for module in modules if (child := getattr(module, step)) is not None]
    return modules


def forward_parameters(module: nn.Module) -> tuple[tuple[str, ...], ...]:
    """The parameter names of each `forward` that the module's class has or inherits, its own first."""
    return _forward_parameters(uncompiled(module).__class__)


def positional_names(module: nn.Module) -> tuple[str, ...]:
    return next(iter(forward_parameters(module)), ())


@functools.cache
def _forward_parameters(module_class: type) -> tuple[tuple[str, ...], ...]:
    forwards = [vars(base)["forward"] for base in module_class.__mro__ if "forward" in vars(base)]
    signatures = [list(inspect.signature(forward).parameters.values())[1:] for forward in forwards]
    explicit = [items for items in signatures if not any(item.kind is item.VAR_POSITIONAL for item in items)]
    if explicit:
        return tuple(tuple(item.name for item in items) for items in explicit)
    return tuple(tuple(item.name for item in items if item.kind is item.POSITIONAL_OR_KEYWORD) for items in signatures)


def name_at(module: nn.Module, position: int) -> str:
    """The name of a forward's argument. One that goes into `*args` is known by its position."""
    names = positional_names(module)
    return names[position] if position < len(names) else str(position)


def takes_position(module: nn.Module, position: int) -> bool:
    parameters = inspect.signature(type(uncompiled(module)).forward).parameters.values()
    return position in range(len(positional_names(module))) or any(
        item.kind is item.VAR_POSITIONAL for item in parameters
    )


def bind(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A forward's arguments by name."""
    return {**{name_at(module, position): value for position, value in enumerate(args)}, **kwargs}


def unbind(arguments: dict[str, Any], positional: int) -> tuple[list[Any], dict[str, Any]]:
    """Undo `bind`. Other people's hooks and decorators care how an argument was passed."""
    items = list(arguments.items())
    return [value for _, value in items[:positional]], dict(items[positional:])
