"""The state around a call that decides its result, and must be alike on all ranks.

It is read before every call, so reading it has to be quick: a weight is read in full only when it may have changed.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..compat import (
    LORA_SWITCHES,
    OFFLOAD_HOOKS,
    active_attention_backend,
    backend_of,
    diffusers_hooks,
    function_modes,
    inner_tensor,
    saved_tensors_of,
)
from ..distributed.agreement import Evidence
from ..plans.foreign_code import foreign_name, replaced_forward, walk
from .weight_sums import sums_of

SAMPLE_SIZE = 8  # numbers of each weight, evenly spaced from its first to its last
_PLAIN = frozenset({bool, int, float, str})
_CONTAINERS = frozenset({list, tuple, dict})
# `hf_device_map` names each rank's own card.
_HARMLESS = frozenset({"training", "gradient_checkpointing", "name_or_path", "hf_device_map"})
_LEAST_TOLERANCE = 1e-5

Settings = dict[str, object]


class ModelState(Evidence):
    """A model's modules, their settings, processors and hooks, and a sample and the sums of each weight."""

    def __init__(self, model: nn.Module, shards: "ShardState | None" = None) -> None:
        self.shards = shards
        self.settings: dict[str, Settings] = {}
        weights: dict[str, Tensor] = {}
        for path, module in walk(model, "model"):
            self.settings[path] = module_settings(module)
            for name, weight in saved_tensors_of(module):
                weights[f"{path}.{name}"] = weight
        self.settings["model.config"] = settings_in(getattr(model, "config", {}))
        self.sample = WeightSample(weights)
        self.sums = sums_of(model, weights, self.sample.samples)

    def difference(self, other: "ModelState") -> tuple[str, str] | None:  # type: ignore[override]
        for path in {**self.settings, **other.settings}:
            ours, theirs = self.settings.get(path, {}), other.settings.get(path, {})
            for name in {**ours, **theirs}:
                if ours.get(name) != theirs.get(name):
                    return f"{path}.{name} = {ours.get(name)!r}", repr(theirs.get(name))
        if self.shards is None or other.shards is None:
            if self.shards is not other.shards:
                return ("whole weights", "shards") if self.shards is None else ("shards", "whole weights")
        elif self.shards.have_changed != other.shards.have_changed:
            return ("changed its shards", "not") if self.shards.have_changed else ("not changed its shards", "done so")
        elif difference := self.shards.origin.difference(other.shards.origin):
            return difference
        if difference := self.sample.difference(other.sample):
            return difference
        weight = self.sample.first_unlike(self.sums, other.sums, other.sample)
        return None if weight is None else (f"its own values in {weight}", "others")


class WeightSample:
    """A few numbers of each weight. Those of shards and of weights that are offloaded to the meta device are NaN."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.names = list(weights)
        self.dtypes = sorted(map(str, {weight.dtype for weight in weights.values()}))
        self.samples, self.tolerances = _sample(list(weights.values()))

    def difference(self, other: "WeightSample") -> tuple[str, str] | None:
        if self.dtypes != other.dtypes:
            return f"weights in {', '.join(self.dtypes)}", ", ".join(other.dtypes)
        if self.names != other.names:
            return f"{len(self.names)} weights", f"{len(other.names)}, or others"
        if (name := self.first_unlike(self.samples, other.samples, other)) is None:
            return None
        ours, theirs = (each.samples[self.names.index(name)] for each in (self, other))
        column = np.abs(ours - theirs).argmax()
        return f"{ours[column]:.6g} in {name}", f"{theirs[column]:.6g}"

    def first_unlike(self, ours: np.ndarray, theirs: np.ndarray, other: "WeightSample") -> str | None:
        """The name of a weight whose rows of these differ by more than its rounding."""
        # Fusing a LoRA on different cards may round differently. NaN, for what a rank cannot read, compares as equal.
        allowed = np.maximum(self.tolerances, other.tolerances) * np.abs(ours).max(1, initial=0)
        unlike = np.flatnonzero(np.abs(ours - theirs).max(1, initial=0) > allowed)
        return self.names[unlike[0]] if len(unlike) else None


class ShardState(NamedTuple):
    """Each rank has other rows of sharded weights, so they are compared by where they came from."""

    origin: WeightSample
    have_changed: bool  # on this rank, since the ranks last agreed


def ambient_settings() -> Settings:
    """Those of torch and diffusers, on this thread, that change what a forward computes or sends."""
    return {
        "autocast": [
            str(torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        ],
        "attention backend": active_attention_backend(),
        "function modes": [type(mode).__name__ for mode in function_modes()],
    }


def variables_of(holder: object) -> Settings:
    """An object's numbers, strings and tensors, private ones too, and copies of its containers of plain values."""
    variables: Settings = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if type(value) in _PLAIN or isinstance(value, Tensor):
            variables[name] = value
        elif type(value) in _CONTAINERS and _is_plain(value):
            variables[name] = type(value)(value)
    return variables


def one_of_each_kind(models: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """Of each model, the first module of each class and kind of processor."""
    found: dict[object, tuple[str, nn.Module]] = {}
    for index, model in enumerate(models):
        for path, module in walk(model, f"{type(model).__name__} {index}" if index else type(model).__name__):
            found.setdefault((index, type(module), type(vars(module).get("processor"))), (path, module))
    return dict(found.values())


def settings_in(holder: object) -> Settings:
    """The public numbers and strings of a dictionary or an object, and its lists and dictionaries of such."""
    items = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    settings: Settings = {}
    for name in _decisive_names(tuple(items)):
        value = items[name]
        if type(value) in _PLAIN:
            settings[name] = value
        elif type(value) in _CONTAINERS:
            if _is_plain(value):
                settings[name] = type(value)(value)
        elif dataclasses.is_dataclass(value):
            settings[name] = settings_in(value)
    return settings


@functools.lru_cache(1024)
def _decisive_names(names: tuple[str, ...]) -> list[str]:
    """Most of a module's attributes are torch's own, and most modules have the same names."""
    return [name for name in names if name in LORA_SWITCHES or not (name[0] == "_" or name in _HARMLESS)]


def _is_plain(container: Any) -> bool:
    """An empty one is left out, like a cache of tensors, which it may become on some ranks only."""
    values = container.values() if isinstance(container, dict) else container
    return bool(container) and all(type(value) in _PLAIN for value in values)


def module_settings(module: nn.Module) -> Settings:
    kind: type = type(module)
    settings = {"__class__": _class_name(kind, type(module).forward), **settings_in(vars(module))}
    if (processor := vars(module).get("processor")) is not None:
        settings["processor"] = (type(processor).__name__, backend_of(processor), settings_in(processor))
    if "forward" in vars(module) and (replacement := replaced_forward(module)):
        settings["forward"] = replacement
    for name, hook in diffusers_hooks(module).items():
        if name not in OFFLOAD_HOOKS:
            settings[name] = (type(hook).__name__, settings_in(hook))
    if type(module) is nn.Dropout and module.p:
        settings["training"] = module.training
    return settings


@functools.lru_cache(1024)
def _class_name(module_class: type, forward: object) -> str:
    """With the name of a function that someone has put in place of the class's forward."""
    patch = foreign_name(forward)
    return module_class.__name__ + (f" with {patch}" if patch not in ("", "forward") else "")


@torch.no_grad()
def _sample(weights: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """(weights, SAMPLE_SIZE) numbers, and each weight's rounding. One copy leaves the card for each dtype."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, weight in enumerate(weights):
        if type(weight) is not nn.Parameter:
            if isinstance(weight, DTensor):  # Each rank has other rows.
                continue
            weight = inner_tensor(weight)
        count = weight.numel()
        if count < SAMPLE_SIZE or not weight.is_contiguous():
            weight = weight.flatten().repeat(SAMPLE_SIZE if count < SAMPLE_SIZE else 1)
        if count:
            step = max(1, (count - 1) // (SAMPLE_SIZE - 1))
            groups[weight.device, weight.dtype][index] = weight.as_strided((SAMPLE_SIZE,), (step,))

    samples = np.full((len(weights), SAMPLE_SIZE), np.nan, np.float32)
    tolerances = np.full(len(weights), _LEAST_TOLERANCE, np.float32)
    for (device, dtype), parts in groups.items():
        if device.type == "meta" or dtype.is_complex:
            continue
        samples[list(parts)] = torch.cat(list(parts.values())).float().view(-1, SAMPLE_SIZE).cpu().numpy()
        if dtype.is_floating_point:
            tolerances[list(parts)] = max(_LEAST_TOLERANCE, torch.finfo(dtype).eps)
    return samples, tolerances
