"""The state around a call that decides its result, and must be alike on all ranks.

It is read before every call, so reading it has to be quick: settings are taken whole, but weights only by a sample.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from wrapper.compat import LORA_SWITCHES, OFFLOAD_HOOKS, children_of, diffusers_hooks, inner_tensor, saved_tensors_of
from wrapper.distributed.agreement import Evidence

SAMPLE_SIZE = 8  # numbers of each weight, evenly spaced from its first to its last
_PLAIN = frozenset({bool, int, float, str})
_CONTAINERS = frozenset({list, tuple, dict})
_HARMLESS = frozenset({"training", "gradient_checkpointing", "name_or_path"})
_LEAST_TOLERANCE = 1e-5

Settings = dict[str, object]


class ModelState(Evidence):
    """A model's modules, their settings, processors and hooks, and a sample of each weight."""

    def __init__(self, model: nn.Module, shards: int | None = None) -> None:
        self.shards = shards
        self.settings: dict[str, Settings] = {}
        weights: dict[str, Tensor] = {}
        for path, module in _walk(model, "model"):
            self.settings[path] = _module_settings(module)
            for name, weight in saved_tensors_of(module):
                weights[f"{path}.{name}"] = weight
        self.settings["model.config"] = settings_in(getattr(model, "config", {}))
        self.names = list(weights)
        self.samples, self.tolerances = _sample(list(weights.values()))

    def difference(self, other: "ModelState") -> tuple[str, str] | None:  # type: ignore[override]
        if self.shards != other.shards:
            return _shards_text(self.shards), _shards_text(other.shards)
        for path in {**self.settings, **other.settings}:
            ours, theirs = self.settings.get(path, {}), other.settings.get(path, {})
            for name in {**ours, **theirs}:
                if ours.get(name) != theirs.get(name):
                    return f"{path}.{name} = {ours.get(name)!r}", repr(theirs.get(name))
        if self.names != other.names:
            return f"{len(self.names)} weights", f"{len(other.names)}, or others"
        # Fusing a LoRA on different cards may round differently. NaN, for what a rank cannot read, compares as equal.
        allowed = np.maximum(self.tolerances, other.tolerances) * np.abs(self.samples).max(1, initial=0)
        for index in np.flatnonzero(np.abs(self.samples - other.samples).max(1, initial=0) > allowed):
            column = np.abs(self.samples[index] - other.samples[index]).argmax()
            return f"{self.samples[index, column]:.6g} in {self.names[index]}", f"{other.samples[index, column]:.6g}"
        return None


def settings_in(holder: object) -> Settings:
    """The public numbers and strings of a mapping or an object, and its lists and dictionaries of such."""
    items = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
    settings: Settings = {}
    for name, value in items.items():
        if (name[0] == "_" and name not in LORA_SWITCHES) or name in _HARMLESS:
            continue
        if type(value) in _PLAIN or (type(value) in _CONTAINERS and _is_plain(value)):
            settings[name] = value
        elif dataclasses.is_dataclass(value):
            settings[name] = settings_in(value)
    return settings


def _is_plain(container: list[object] | tuple[object, ...] | dict[object, object]) -> bool:
    """An empty one is left out, like a cache of tensors, which it may become on some ranks only."""
    values = container.values() if isinstance(container, dict) else container
    return bool(container) and all(type(value) in _PLAIN for value in values)


def _module_settings(module: nn.Module) -> Settings:
    settings = {"__class__": type(module).__name__, **settings_in(vars(module))}
    if (processor := vars(module).get("processor")) is not None:
        settings["processor"] = (type(processor).__name__, settings_in(processor))
    for name, hook in diffusers_hooks(module).items():
        if name not in OFFLOAD_HOOKS:
            settings[name] = (type(hook).__name__, settings_in(hook))
    if type(module) is nn.Dropout and module.p:
        settings["training"] = module.training
    return settings


def _walk(model: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, without a generator for each level."""
    waiting = [(name, model)]
    for path, module in waiting:  # The list grows.
        yield path, module
        waiting += [(f"{path}.{key}", child) for key, child in children_of(module).items() if child is not None]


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


def _shards_text(serial: int | None) -> str:
    return "whole weights" if serial is None else f"the shards of model number {serial}"
