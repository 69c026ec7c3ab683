"""Remembering what a walk over a model's modules has found, for as long as none of them changes.

Each call compares and searches every module, and nearly always finds what the last call found. Python compares two
lists of dictionaries a hundred times faster than it can look at each entry.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from ..compat import LORA_SWITCHES, children_of, diffusers_hooks, torch_hooks

_Found = TypeVar("_Found")


class Memo:
    def __init__(self) -> None:
        self._snapshot: _Snapshot | None = None
        self._found: dict[Hashable, Any] = {}

    def get(self, key: Hashable, find: Callable[[], _Found], modules: Iterable[nn.Module]) -> _Found:
        """`modules` are all that `find` looks at. They are listed only when something has changed."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot, self._found, modules = None, {}, list(modules)
            if any(map(_is_hooked, modules)):  # A copy would keep a removed hook alive, with all that it has saved.
                return find()
            self._snapshot = _Snapshot(modules)
        if key not in self._found:
            self._found[key] = find()
        return self._found[key]


class _Snapshot:
    def __init__(self, modules: list[nn.Module]) -> None:
        processors = [vars(module)["processor"] for module in modules if "processor" in vars(module)]
        self._objects = [*modules, *processors]
        self._types = list(map(type, self._objects))
        classes = {base for kind in set(self._types) for base in kind.__mro__}
        homes = {sys.modules[kind.__module__] for kind in classes if kind.__module__.startswith("diffusers.")}
        self._live: list[Any] = [*map(children_of, modules), *map(vars, classes), *map(vars, homes)]
        self._live += [container for holder in self._objects for container in _containers_of(holder)]
        self._copies = [container.copy() for container in self._live]
        self._hooks: list[Mapping[Any, Any]] = [hooks for module in modules for hooks in torch_hooks(module)]
        self._hooks += [diffusers_hooks(module) for module in modules if "_diffusers_hook" in vars(module)]

    def is_current(self) -> bool:
        try:
            is_same = self._live == self._copies
        except (RuntimeError, ValueError):  # A tensor or an array has taken another's place.
            return False
        return is_same and not any(self._hooks) and list(map(type, self._objects)) == self._types


def _is_hooked(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(torch_hooks(module)) or bool(diffusers_hooks(module))


def _containers_of(holder: object) -> Iterator[Any]:
    """Its attributes, and those of its settings that can change in place."""
    attributes = getattr(holder, "__dict__", {})
    yield attributes
    for name, value in attributes.items():
        if name[0] != "_" or name in LORA_SWITCHES:
            if isinstance(value, list | dict):
                yield value
            elif hasattr(type(value), "__dataclass_fields__"):
                yield from _containers_of(value)
