"""The results that the command is asked for: from its flags, a prompt file, and a folder of inputs."""

import gc
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from .limits import LARGEST_SEED, SEED
from .settings import OWN_COLUMNS, SHORT_NAMES, Settings, check_settings, near_miss, setting_from_cell, with_settings
from .tables import MOST_CHARACTERS, BadLine, column_name, read_rows

MOST_PROMPTS = 1_000_000
_SEEDS, _ALL_SEEDS = 2**63, LARGEST_SEED + 1
_LONGEST_NAME = 100  # bytes
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Prompt(NamedTuple):
    """One result."""

    prompt: str
    negative_prompt: str | None
    seed: int
    settings: Settings = ()
    name: str = ""  # with which its file's name starts, in place of its number


_Row = tuple[str, str | None, int | None, Settings, str]  # the same, but its seed may still be open


def from_options(options: Namespace) -> list[Prompt]:
    if options.command == "plan" and not (options.prompt or options.dataset_path):
        options.prompt = [""]
    if bool(options.prompt) == bool(options.dataset_path):
        raise UsageError("Give either --prompt or --dataset_path.")
    for text in (*(options.prompt or ()), *(options.negative_prompt or ())):
        if _NOT_TEXT.search(text):
            raise UsageError(f"The prompt {text!r:.60} is not UTF-8. Set the terminal to that, or use a prompt file.")
    rows = [(text, None, None, (), "") for text in options.prompt or ()] or _Sheet(options).rows()
    was_collecting = gc.isenabled()
    gc.disable()  # It would go through a million rows again and again, to find nothing.
    try:
        return _expand(rows, options)
    finally:
        if was_collecting:
            gc.enable()


def safe_name(text: str) -> str:
    """For the start of a file's name, on any system."""
    name = re.sub(r"[^\w-]+", "_", text).strip("_-")
    return name.encode()[:_LONGEST_NAME].decode(errors="ignore")


def _expand(rows: Iterable[_Row], options: Namespace) -> list[Prompt]:
    """Each row, for each file of a folder, and for each of --num_images_per_prompt."""
    negatives, copies = options.negative_prompt or [None], options.num_images_per_prompt
    prompts: list[Prompt] = []
    repeats: dict[object, int] = {}
    count = 0
    for count, (text, negative, own_seed, own_settings, own_name) in enumerate(rows, 1):
        if negative is None:
            negative = negatives[(count - 1) % len(negatives)]
        variants = (
            _for_each_file(options, own_settings, own_name) if options.each_input else ((own_settings, own_name),)
        )
        for settings, name in variants:
            # Not by position: adding a line or a file then changes no other result.
            key = (text, settings) if settings else text
            earlier = repeats.get(key, 0)
            repeats[key] = earlier + copies
            first, modulus = (options.seed + earlier, _SEEDS) if own_seed is None else (own_seed, _ALL_SEEDS)
            for seed in range(first, first + copies):
                prompts.append(Prompt._make((text, negative, seed % modulus, settings, name)))
            if len(prompts) > MOST_PROMPTS:
                raise UsageError(f"This is over the limit of {MOST_PROMPTS:,} results in one run. Split the work.")
    if not count:
        raise UsageError(f"{options.dataset_path} has no prompts.")
    if len(negatives) not in (1, count):
        raise UsageError(f"Give one --negative_prompt, or one for each of the {count} prompts.")
    return prompts


def _for_each_file(options: Namespace, settings: Settings, name: str) -> Iterator[tuple[Settings, str]]:
    argument, pattern, files = options.each_input
    if f"inputs.{argument}" in dict(settings):  # The row has its own.
        yield settings, name
        return
    for file in files:
        own = tuple(file if item == pattern else item for item in options.inputs[argument])
        yield (*settings, (f"inputs.{argument}", own)), safe_name(f"{Path(file).stem}-{name}")


class _Sheet:
    def __init__(self, options: Namespace) -> None:
        self.options, self.path = options, Path(options.dataset_path)
        self.wanted = {column_name(name) for word in options.dataset_columns or () for name in word.split(",")} - {""}
        self.columns = dict.fromkeys(OWN_COLUMNS, False)  # each that has been met, and whether it is a setting
        self.known: dict[str, Settings] = {}

    def rows(self) -> Iterator[_Row]:
        line = 0
        try:
            for line, row in read_rows(self.path, self.options.dataset_encoding):  # noqa: B007
                yield self._checked(row)
        except BadLine as error:
            raise UsageError(f"{self.path}, line {error.args[0]}: {error.args[1]}") from None
        except ValueError as error:
            raise UsageError(f"{self.path}, line {line}: {error}" if line else str(error)) from None
        self._account_for_columns()

    def _checked(self, row: dict[str, Any]) -> _Row:
        if not (prompt := self._text(row, "prompt")):
            raise UsageError("There is no `prompt`. Fill it in, or remove the row.")
        if len(row) == 1:
            return prompt, None, None, (), ""
        if (seed := row.get("seed")) is not None:
            try:
                seed = int(SEED.read(str(seed)))
            except ValueError as error:
                raise UsageError(f"`seed` {error}.") from None
        if not self.columns.keys() >= row.keys():
            self.columns |= {name: self._is_wanted(name) for name in row if name not in self.columns}
        settings, name = self._settings(row) if self.wanted else ((), "")
        return prompt, self._text(row, "negative_prompt"), seed, settings, name

    def _is_wanted(self, column: str) -> bool:
        wanted = {SHORT_NAMES.get(name, name) for name in self.wanted}
        return bool(wanted & {"all", SHORT_NAMES.get(column, column)})

    def _settings(self, row: dict[str, Any]) -> tuple[Settings, str]:
        cells = {name: cell for name, cell in row.items() if self.columns[name] and cell is not None}
        name, key = safe_name(str(cells.pop("id", ""))), repr(cells)
        if key not in self.known:
            for column, cell in cells.items():
                if isinstance(cell, str):
                    self._text(cells, column)
            settings = tuple(setting_from_cell(column, cell, self.path.parent) for column, cell in cells.items())
            if len(dict(settings)) < len(settings):
                raise UsageError("Two columns mean the same. Remove one.")
            check_settings(with_settings(self.options, settings))
            self.known[key] = settings
        return self.known[key], name

    def _text(self, row: dict[str, Any], column: str) -> str | None:
        if (text := row.get(column)) is None:
            return None
        if type(text) is not str or "\0" in text:
            raise UsageError(f"`{column}` must be plain text, not {text!r:.60}.")
        if len(text) > MOST_CHARACTERS:
            raise UsageError(f"`{column}` has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
        if not text.isascii() and (found := _NOT_TEXT.search(text)):
            if "\udc80" <= found[0] <= "\udcff":
                encoding = self.options.dataset_encoding
                raise UsageError(f"This is not {encoding}. Save the file as UTF-8, or give --dataset_encoding.")
            raise UsageError(f"`{column}` has {found[0]!a}, which is half of a character. Complete it, or remove it.")
        return text.strip()

    def _account_for_columns(self) -> None:
        present = {SHORT_NAMES.get(name, name) for name in self.columns}
        if missing := sorted(name for name in self.wanted - {"all"} if SHORT_NAMES.get(name, name) not in present):
            raise UsageError(f"--dataset_columns has `{missing[0]}`, but no row of {self.path} has a value for it.")
        ignored = [name for name, is_used in self.columns.items() if not is_used and name not in OWN_COLUMNS]
        if ignored and not self.wanted:
            names = [
                f"`{name}` (did you mean `{near_miss(name)}`?)" if near_miss(name) else f"`{name}`" for name in ignored
            ]
            self.options.notices.append(
                f"These columns are ignored: {', '.join(names)}. To use them, give --dataset_columns all, or a list."
            )
