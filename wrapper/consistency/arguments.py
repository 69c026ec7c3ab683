"""A call's arguments, as data that the ranks can compare."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from ..runtime.adapter import CALLBACKS

_MAY_DIFFER = (*CALLBACKS, "callback_on_step_end_tensor_inputs", "callback_steps")


def decisive_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With a user's own objects, such as a holder of regional masks, as their public attributes."""
    return {name: _as_data(value) for name, value in arguments.items() if name not in _MAY_DIFFER}


def _as_data(value: Any, depth: int = 8) -> Any:
    """`depth` ends a walk through objects that refer to each other."""
    if not depth or callable(value):
        return None
    if isinstance(value, Mapping):
        return {name: _as_data(item, depth - 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item, depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(item) for item in value if isinstance(item, str | int | float))
    if isinstance(value, bytes | range | slice | Enum | torch.dtype):
        return repr(value)
    if isinstance(value, Tensor | Image | torch.Generator | str) or not hasattr(value, "__dict__"):
        return value
    if type(value).__module__.startswith("diffusers.") and not is_dataclass(value):
        return None  # Its caches of keys and values hold shards.
    public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return {"class": type(value).__name__, **_as_data(public, max(1, depth - 2))}
