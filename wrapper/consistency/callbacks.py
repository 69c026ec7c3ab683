"""Comparing what step callbacks change, and sharing what one rank may do alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ..compat import INTERRUPT, tree_leaves, tree_map_only
from ..distributed.agreement import check_agreement, random_state, share_random_state
from ..distributed.mesh import Mesh
from ..plans.language import Arguments
from ..runtime import adapter
from ..runtime.events import Listener
from ..runtime.foreign.sites import ForeignSites
from ..runtime.memo import Memo
from .settings import Settings, module_settings, one_of_each_kind, variables_of

_CALLBACK_REMEDY = "A callback may look on one rank, but it must make the same changes on every rank of a replica."
_NOT_OF_THE_LOOP = (INTERRUPT, "_current_timestep")


class _News(NamedTuple):
    """What one rank may do alone, and all then follow."""

    is_interrupted: bool
    has_drawn: bool  # random numbers, in a callback
    has_new_hooks: bool


class CallbackCheck(Listener):
    def __init__(
        self, mesh: Mesh, pipe: DiffusionPipeline, arguments: Arguments, has_callbacks: bool, foreign: ForeignSites
    ) -> None:
        self.mesh, self.pipe, self._foreign = mesh, pipe, foreign
        self._has_callbacks = has_callbacks  # on any rank
        self._has_just_synchronized = False
        self._generators = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Generator)]
        self._given = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        self._modules: dict[str, nn.Module] | None = None
        self._changes: dict[str, object] = {}  # that callbacks have made since the ranks last met
        self._has_drawn = False
        self._memo = Memo()

    def between_steps(self, is_interrupted: bool) -> bool:
        changes, self._changes, self._has_just_synchronized = self._changes, {}, True
        own, self._has_drawn = _News(is_interrupted, self._has_drawn, self._foreign.has_new_hooks), False
        news = check_agreement({"what the step callback changed": changes}, self.mesh, _CALLBACK_REMEDY, own)
        if any(item.has_drawn for item in news):
            share_random_state(self.mesh, self._generators)
        # A module that has another processor or forward is among the changes.
        if changes.keys() & (self._modules or {}).keys() or any(item.has_new_hooks for item in news):
            self._foreign.agree()
        return any(item.is_interrupted for item in news)

    def before_transfers(self) -> None:
        """A callback's changes could spoil them. Most loops have read `interrupt` just before."""
        if self._has_callbacks and not self._has_just_synchronized:
            self.between_steps(False)
        self._has_just_synchronized = False

    def end_call(self, mesh: Mesh) -> None:
        self.before_transfers()

    @contextmanager
    def around_callback(self, tensors: dict[str, Any]) -> Iterator[None]:
        """Note what changes meanwhile: the random state, the settings, and `tensors`, in place or by replacement."""
        modules_before = self._module_settings()
        before = {**self._variables(), **tree_map_only(Tensor, torch.clone, tensors)}
        random_before = random_state(self._generators)
        versions = self._versions()
        yield
        self._has_drawn |= not _are_equal(random_before, random_state(self._generators))
        self._changes |= {name: item for name, item in self._module_settings().items() if item != modules_before[name]}
        after = {**self._variables(), **tensors}
        self._changes |= {name: value for name, value in after.items() if not _are_equal(before.get(name), value)}
        self._changes |= {name: self._given[name] for name, _ in self._versions().items() - versions.items()}

    def _module_settings(self) -> dict[str, Settings]:
        """They are read twice in each step. So one module stands for all of its kind, until the call's end."""
        if self._modules is None:
            self._modules = one_of_each_kind(adapter.stepping_models_of(self.pipe))
        models = {name: module for name, module in self._modules.items() if "." not in name}
        layers = {name: module for name, module in self._modules.items() if "." in name}
        return _settings_of(models) | self._memo.get(None, lambda: _settings_of(layers), layers.values())

    def _variables(self) -> Settings:
        holders = {
            "scheduler": variables_of(vars(self.pipe).get("scheduler")),
            "pipe": _loop_settings(self.pipe),
        }
        return {f"{holder}.{name}": value for holder, items in holders.items() for name, value in items.items()}

    def _versions(self) -> dict[str, int]:
        """A callback can reach the call's own arguments too."""
        return {name: tensor._version for name, tensor in self._given.items() if not tensor.is_inference()}


def _settings_of(modules: dict[str, nn.Module]) -> dict[str, Settings]:
    return {name: module_settings(module) for name, module in modules.items()}


def _loop_settings(pipe: DiffusionPipeline) -> dict[str, object]:
    """What a loop reads from its pipeline in each step, such as the guidance scale. Users' own notes are left out."""
    variables = variables_of(pipe).items()
    return {
        name: value
        for name, value in variables
        if name not in _NOT_OF_THE_LOOP and name[0] == "_" and hasattr(type(pipe), name[1:])
    }


def _are_equal(first: object, second: object) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
        return is_alike and (first.equal(second) or first.allclose(second, rtol=0, atol=0, equal_nan=True))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return type(first) is type(second) and bool(np.all(first == second))
