"""What one result has in place of the command's flags: a row's columns, one file of a folder, or a request's fields."""

import copy
import difflib
import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .limits import NUMBERS, check_size
from .sources import check_weights_exist, looks_like_hub_id

# Each names a flag, an input as "inputs.image", or another argument as "arguments.eta", whose value is then JSON.
# It can be hashed, so that rows with the same settings share all that follows from them.
Settings = tuple[tuple[str, Any], ...]

OWN_COLUMNS = ("prompt", "negative_prompt", "seed")
SHORT_NAMES = {"steps": "num_inference_steps", "frames": "num_frames"}
_KNOWN_COLUMNS = (*OWN_COLUMNS, *NUMBERS, *SHORT_NAMES, "id", "image", "mask_image", "video", "lora", "lora_scale")
_INPUT_ENDINGS = ("image", "images", "video", "mask")


def with_settings(options: Namespace, settings: Settings) -> Namespace:
    own = copy.copy(options)
    for key, value in settings:
        group, _, name = key.rpartition(".")
        if group == "inputs":
            own.inputs = {**own.inputs, name: list(value)}
        elif group == "arguments":
            own.pipeline_arguments = {**(own.pipeline_arguments or {}), name: json.loads(value)}
        else:
            setattr(own, name, (list(value) or None) if isinstance(value, tuple) else value)
            own.is_size_given |= name in ("height", "width")
    if "lora" in dict(settings) and "lora_scale" not in dict(settings):
        own.lora_scale = None
    return own


def check_settings(options: Namespace) -> None:
    """Those that are wrong only together. Raises UsageError."""
    check_size(options)
    if len(options.lora_scale or ()) not in (0, len(options.lora or ())):
        raise UsageError("Give one `lora_scale` for each `lora`.")


def setting_from_cell(column: str, cell: Any, folder: Path) -> tuple[str, Any]:
    """A cell is text or, in a JSON line, any value. Raises UsageError."""
    name, items = SHORT_NAMES.get(column, column), cell if isinstance(cell, list) else [cell]
    if name in NUMBERS:
        try:
            return name, NUMBERS[name].read(str(cell))
        except ValueError as error:
            raise UsageError(f"`{column}` {error}.") from None
    if name == "lora_scale":
        return name, tuple(float(str(item).replace(",", ".")) for item in items)
    if name == "lora":
        return name, tuple(_lora(str(item).strip(), folder) for item in items)
    if name.endswith(_INPUT_ENDINGS):
        return f"inputs.{name}", tuple(_file(name, str(item).strip(), folder) for item in items)
    if isinstance(cell, str) and "prompt" not in name:
        cell = _as_json(cell.strip())
    return f"arguments.{name}", json.dumps(cell)


def near_miss(column: str) -> str:
    """The known column that someone may have meant."""
    starts = [known for known in OWN_COLUMNS if known.startswith(column[:3]) and known.startswith(column)]
    matches = starts or difflib.get_close_matches(column, _KNOWN_COLUMNS, 1, 0.75)
    return "" if column in _KNOWN_COLUMNS or not matches else matches[0]


def _as_json(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def _beside(folder: Path, name: str) -> str:
    path = folder / os.path.expanduser(name)
    return str(path if os.path.exists(path) else folder / name.replace("\\", "/"))  # The sheet may come from Windows.


def _file(column: str, name: str, folder: Path) -> str:
    if not os.path.isfile(path := _beside(folder, name)):
        raise UsageError(f"`{column}` needs a file, and there is none at {path!r:.200}. Paths start at the sheet.")
    return path


_checked_loras: set[str] = set()  # Asking the hub takes a moment, and many rows may name the same one.


def _lora(name: str, folder: Path) -> str:
    path = _beside(folder, name)
    source = name if looks_like_hub_id(name) and not os.path.exists(path) else path
    if source not in _checked_loras:
        check_weights_exist("The LoRA", source)
        _checked_loras.add(source)
    return source
