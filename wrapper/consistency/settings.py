"""Reading the settings of modules, schedulers and torch itself, as plain values."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..compat import (
    LORA_SWITCHES,
    OFFLOAD_HOOKS,
    active_attention_backend,
    backend_of,
    diffusers_hooks,
    function_modes,
)
from ..devices.current import autocasts
from ..plans.foreign_code import foreign_name, replaced_forward, walk

_PLAIN = frozenset({bool, int, float, str})
_CONTAINERS = frozenset({list, tuple, dict})
# `hf_device_map` names each rank's own card.
_HARMLESS = frozenset({"training", "gradient_checkpointing", "name_or_path", "hf_device_map"})

Settings = dict[str, object]


def ambient_settings() -> Settings:
    """Those of torch and diffusers, on this thread, that change what a forward computes or sends."""
    return {
        "autocast": [str(dtype) for dtype in autocasts().values()],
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
