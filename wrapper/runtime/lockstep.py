"""Keeping the ranks of one pipeline call alike while it runs.

Each rank runs the whole loop on a copy of its own, and forwards join the ranks' tokens. If the copies came to differ,
the result would be a blend of them. So what a call starts from is compared, then what its first step makes of that,
then whatever a callback changes, and at last the latents that it ends with.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from ..compat import tree_leaves, tree_map_only
from ..distributed.agreement import check_agreement, random_state, share_random_state
from ..distributed.mesh import Mesh
from ..plans.language import Arguments
from . import adapter
from .foreign_sites import ForeignSites
from .state import Settings, module_settings, one_of_each_kind, variables_of

_CALLBACK_REMEDY = "A callback may look on one rank, but it must make the same changes on every rank of a replica."
_INPUT_REMEDY = (
    "The call's arguments were alike, so a tokenizer, an encoder, the VAE or the scheduler is not. "
    "Make the same changes on every rank of a replica."
)
_LOOP_REMEDY = "Something changed them on some ranks only. Make the same changes on every rank of a replica."


class _News(NamedTuple):
    """What one rank may do alone, and all then follow."""

    is_interrupted: bool
    has_drawn: bool  # random numbers, in a callback
    has_new_hooks: bool


class Lockstep:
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
        self._first_inputs: dict[str, object] | None = {}  # None after the first step
        self._latents: object = None

    def synchronize(self, is_interrupted: bool = False) -> bool:
        """All ranks come here between steps. Returns whether any of them is interrupted."""
        changes, self._changes, self._has_just_synchronized = self._changes, {}, True
        own, self._has_drawn = _News(is_interrupted, self._has_drawn, self._foreign.has_new_hooks), False
        news = check_agreement({"what the step callback changed": changes}, self.mesh, _CALLBACK_REMEDY, own)
        if any(item.has_drawn for item in news):
            share_random_state(self.mesh, self._generators)
        # A module that has another processor or forward is among the changes.
        if changes.keys() & (self._modules or {}).keys() or any(item.has_new_hooks for item in news):
            self._foreign.agree_again()
        return any(item.is_interrupted for item in news)

    def synchronize_after_callbacks(self) -> None:
        """For before any transfer that a callback's changes could spoil. Most loops have met at `interrupt` already."""
        if self._has_callbacks and not self._has_just_synchronized:
            self.synchronize()
        self._has_just_synchronized = False

    def before_forward(self, model: nn.Module, arguments: Arguments, may_wait: bool) -> None:
        """`may_wait` is false while the other half of the ranks is busy with its own guidance branch."""
        if may_wait:
            self.synchronize_after_callbacks()
        if self._first_inputs is None:
            return
        name = f"the input of {type(model).__name__}"
        # Unequal shapes would end the forward's transfers in a crash. Values can wait, so that no card is waited for.
        if may_wait:
            shapes = {name: tree_map_only(Tensor, _shape_text, arguments)}
            if any(check_agreement(shapes, self.mesh, _INPUT_REMEDY, self._foreign.has_new_hooks)):
                self._foreign.agree_again()  # A pipeline's own code may add them as its call begins.
        given = {id(tensor) for tensor in self._given.values()}  # These have been compared.
        made = {key: value for key, value in arguments.items() if id(value) not in given}
        self._first_inputs[name + " in a further forward" * (name in self._first_inputs)] = made

    def before_scheduler_step(self, scheduler: object) -> None:
        if self._first_inputs is not None:
            inputs, self._first_inputs = self._first_inputs, None
            schedule = {name: getattr(scheduler, name, None) for name in ("timesteps", "sigmas")}
            check_agreement({"the scheduler's steps": schedule, **inputs}, self.mesh, _INPUT_REMEDY)

    def after_scheduler_step(self, output: Any) -> None:
        self._latents = output if isinstance(output, Tensor) else output[0]

    def finish(self) -> None:
        """It also makes sure that no rank has failed after its last transfer."""
        self.synchronize_after_callbacks()
        self._foreign.compare()
        check_agreement({"the last latents": self._latents, **(self._first_inputs or {})}, self.mesh, _LOOP_REMEDY)

    def forget(self) -> None:
        self._first_inputs = self._latents = None
        self._changes, self._given = {}, {}

    @contextmanager
    def watching_callback(self, tensors: dict[str, Any]) -> Iterator[None]:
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
        return {name: module_settings(module) for name, module in self._modules.items()}

    def _variables(self) -> Settings:
        holders = {
            "scheduler": variables_of(vars(self.pipe).get("scheduler")),
            "pipe": adapter.loop_settings(self.pipe),
        }
        return {f"{holder}.{name}": value for holder, items in holders.items() for name, value in items.items()}

    def _versions(self) -> dict[str, int]:
        """A callback can reach the call's own arguments too."""
        return {name: tensor._version for name, tensor in self._given.items() if not tensor.is_inference()}


def _shape_text(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor {tuple(tensor.shape)}"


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
