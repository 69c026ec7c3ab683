"""A prompt file's rows, and the settings that their cells give in place of the flags'."""

import difflib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..engine.declarations import Range, declarations_of
from ..engine.request import NOT_TEXT, NUMBERS, SEED, Settings
from ..errors import UsageError
from ..hub import is_hub_file, looks_like_hub_id, split_expert
from ..inputs.files import INPUT_ENDINGS
from ..inputs.tables import MOST_CHARACTERS, OWN_COLUMNS, BadLine, column_name, read_rows
from .batch import Batch
from .options import check_weights_exist
from .rows import ChangedSettings, Changes, Row

_SHORT_NAMES = {"steps": "num_inference_steps", "frames": "num_frames", "cache": "cache_method"}
_KNOWN_COLUMNS = (
    *OWN_COLUMNS,
    *NUMBERS,
    *_SHORT_NAMES,
    "id",
    "image",
    "mask_image",
    "video",
    "continue_video",
    "window_prompts",
    "lora",
    "lora_scale",
    "scheduler",
    "cache_method",
    "cache_threshold",
)
_LONGEST_NAME = 100  # bytes


class Sheet:
    def __init__(self, batch: Batch, settings: ChangedSettings) -> None:
        self.notices: list[str] = []
        self._path, self._encoding, self._settings = Path(batch.dataset_path or ""), batch.dataset_encoding, settings
        self._wanted = {column_name(name) for word in batch.dataset_columns for name in word.split(",")} - {""}
        self._columns = dict.fromkeys(OWN_COLUMNS, False)  # each that has been met, and whether it is a setting
        self._known: dict[str, Changes] = {}

    def rows(self) -> Iterator[Row]:
        line = 0
        try:
            for line, cells in read_rows(self._path, self._encoding):
                yield self._checked(cells, line)
        except BadLine as error:
            raise UsageError(f"{self._path}, line {error.args[0]}: {error.args[1]}") from None
        except ValueError as error:
            raise UsageError(f"{self._path}, line {line}: {error}" if line else str(error)) from None
        self._account_for_columns()

    def _checked(self, cells: dict[str, Any], line: int) -> Row:
        if not (prompt := self._text(cells, "prompt")):
            raise UsageError("There is no `prompt`. Fill it in, or remove the row.")
        if len(cells) == 1:
            return prompt, None, None, (), "", line
        if (seed := cells.get("seed")) is not None:
            try:
                seed = int(SEED.read(str(seed)))
            except ValueError as error:
                raise UsageError(f"`seed` {error}.") from None
        if not self._columns.keys() >= cells.keys():
            self._columns |= {name: self._is_wanted(name) for name in cells if name not in self._columns}
        changes, name = self._changes(cells) if self._wanted else ((), "")
        negative = self._text(cells, "negative_prompt")
        return prompt, negative and sys.intern(negative), seed, changes, name, line  # Most rows share theirs.

    def _is_wanted(self, column: str) -> bool:
        wanted = {_SHORT_NAMES.get(name, name) for name in self._wanted}
        return bool(wanted & {"all", _SHORT_NAMES.get(column, column)})

    def _changes(self, row: dict[str, Any]) -> tuple[Changes, str]:
        cells = {name: cell for name, cell in row.items() if self._columns[name] and cell is not None}
        name, key = safe_name(str(cells.pop("id", ""))), repr(cells)
        if key not in self._known:
            for column, cell in cells.items():
                if isinstance(cell, str):
                    self._text(cells, column)
            changes = tuple(_change_from(column, cell, self._path.parent) for column, cell in cells.items())
            if len(dict(changes)) < len(changes):
                raise UsageError("Two columns mean the same. Remove one.")
            _ = self._settings[changes]  # For its errors, while the line is known.
            self._known[key] = changes
        return self._known[key], name

    def _text(self, cells: dict[str, Any], column: str) -> str | None:
        if (text := cells.get(column)) is None:
            return None
        if type(text) is not str or "\0" in text:
            raise UsageError(f"`{column}` must be plain text, not {text!r:.60}.")
        if len(text) > MOST_CHARACTERS:
            raise UsageError(f"`{column}` has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
        if not text.isascii() and (found := NOT_TEXT.search(text)):
            if "\udc80" <= found[0] <= "\udcff":
                raise UsageError(f"This is not {self._encoding}. Save the file as UTF-8, or give --dataset_encoding.")
            raise UsageError(f"`{column}` has {found[0]!a}, which is half of a character. Complete it, or remove it.")
        return text.strip()

    def _account_for_columns(self) -> None:
        present = {_SHORT_NAMES.get(name, name) for name in self._columns}
        if missing := sorted(name for name in self._wanted - {"all"} if _SHORT_NAMES.get(name, name) not in present):
            raise UsageError(f"--dataset_columns has `{missing[0]}`, but no row of {self._path} has a value for it.")
        ignored = [name for name, is_used in self._columns.items() if not is_used and name not in OWN_COLUMNS]
        if ignored and not self._wanted:
            names = [
                f"`{name}` (did you mean `{near_miss(name)}`?)" if near_miss(name) else f"`{name}`" for name in ignored
            ]
            self.notices.append(
                f"These columns are ignored: {', '.join(names)}. To use them, give --dataset_columns all, or a list."
            )


def safe_name(text: str) -> str:
    """For the start of a file's name, on any system."""
    name = re.sub(r"[^\w-]+", "_", text).strip("_-")
    return name.encode()[:_LONGEST_NAME].decode(errors="ignore")


def near_miss(column: str) -> str:
    """The known column that someone may have meant."""
    starts = [known for known in OWN_COLUMNS if known.startswith(column[:3]) and known.startswith(column)]
    matches = starts or difflib.get_close_matches(column, _KNOWN_COLUMNS, 1, 0.75)
    return "" if column in _KNOWN_COLUMNS or not matches else matches[0]


def _change_from(column: str, cell: Any, folder: Path) -> tuple[str, Any]:
    """A cell is text or, in a JSON line, any value. Raises UsageError."""
    name, items = _SHORT_NAMES.get(column, column), cell if isinstance(cell, list) else [cell]
    if (declared := declarations_of(Settings).get(name)) and (limit := declared.limit):
        try:
            return name, limit.read(str(cell)) if name in NUMBERS else tuple(
                limit.read(str(item).replace(",", ".")) for item in items
            )
        except ValueError as error:
            raise UsageError(f"`{column}` {error}.") from None
    if name in ("scheduler", "cache_method"):
        return name, str(cell).strip()
    if name == "window_prompts":
        return name, tuple(item.strip() if isinstance(item, str) else json.dumps(item) for item in items)
    if name == "cache_threshold":
        try:
            return "cache.threshold", Range(float, 0).read(str(cell).replace(",", "."))
        except ValueError as error:
            raise UsageError(f"`{column}` {error}.") from None
    if name == "lora":
        return name, tuple(_lora(str(item).strip(), folder) for item in items)
    if name.endswith(INPUT_ENDINGS):
        return f"inputs.{name}", tuple(_file(name, str(item).strip(), folder) for item in items)
    if isinstance(cell, str) and "prompt" not in name:
        cell = _as_json(cell.strip())
    return f"arguments.{name}", json.dumps(cell)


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


def _lora(cell: str, folder: Path) -> str:
    expert, name = split_expert(cell)
    path = _beside(folder, name)
    source = name if is_hub_file(name) or (looks_like_hub_id(name) and not os.path.exists(path)) else path
    check_weights_exist("The LoRA", source)
    return f"{expert}:{source}" if expert else source
