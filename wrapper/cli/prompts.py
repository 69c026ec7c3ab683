"""Prompts, from the command line or from a file."""

import csv
import io
import json
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from ..errors import UsageError

MOST_PROMPTS = 1_000_000
MOST_BYTES = 256 * 2**20
_SEEDS = 2**63

_Rows = Iterator[tuple[int, dict[str, Any]]]  # each row's line number, and its values by column


class Prompt(NamedTuple):
    prompt: str
    negative_prompt: str | None
    seed: int


def from_options(options: Namespace) -> list[Prompt]:
    if options.command == "plan" and not (options.prompt or options.dataset_path):
        options.prompt = [""]
    if bool(options.prompt) == bool(options.dataset_path):
        raise UsageError("Give either --prompt or --dataset_path.")
    texts = [{"prompt": text} for text in options.prompt or ()]
    rows = texts or read_file(Path(options.dataset_path), options.dataset_encoding)
    negatives = options.negative_prompt or [None]
    if len(negatives) not in (1, len(rows)):
        raise UsageError(f"Give one --negative_prompt, or one for each of the {len(rows)} prompts.")
    prompts, repeats = [], Counter[str]()
    for index, row in enumerate(rows):
        # Not by position: adding a line to a file then changes no other line's result.
        seed = row.get("seed", (options.seed + repeats[row["prompt"]]) % _SEEDS)
        repeats[row["prompt"]] += 1
        prompts.append(Prompt(row["prompt"], row.get("negative_prompt", negatives[index % len(negatives)]), seed))
    return prompts


def read_file(path: Path, encoding: str) -> list[dict[str, Any]]:
    readers = {".txt": _lines, ".csv": _table, ".tsv": _table, ".jsonl": _json_lines, ".ndjson": _json_lines}
    if not path.is_file() or path.suffix.lower() not in readers:
        raise UsageError(f"{path} must be a file whose name ends in one of {', '.join(readers)}.")
    too_large = f"{path} is over the limit of {MOST_PROMPTS:,} prompts and {MOST_BYTES >> 20} MiB. Split it."
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(too_large)
    rows = []
    try:
        for line, row in readers[path.suffix.lower()](io.StringIO(_decode(path, encoding), newline=None)):
            rows.append(_checked(line, row))
            if len(rows) > MOST_PROMPTS:
                raise UsageError(too_large)
    except _BadLine as error:
        raise UsageError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if not rows:
        raise UsageError(f"{path} has no prompts.")
    return rows


class _BadLine(Exception):
    """Takes the line's number, and what is wrong with it."""


def _decode(path: Path, encoding: str) -> str:
    try:
        text: str = webencodings.decode(path.read_bytes(), encoding, errors="strict")[0]
    except LookupError:
        raise UsageError(f"--dataset_encoding {encoding} is unknown. Try utf-8 or windows-1252.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _BadLine(line, f"This is not {encoding}. Save the file as UTF-8, or give --dataset_encoding.") from None
    # What pasting from a web page or a chat leaves behind, and the mark with which some Windows tools end a file.
    return re.sub(r"(?<![^\r\n])```\w*(?![^\r\n])", "", text.replace("\xa0", " ").removesuffix("\x1a"))


def _lines(file: io.StringIO) -> _Rows:
    return ((number, {"prompt": line}) for number, line in enumerate(file, 1) if line.strip())


def _json_lines(file: io.StringIO) -> _Rows:
    for number, row in _lines(file):
        try:
            value = json.loads(row["prompt"])
        except (ValueError, RecursionError) as error:
            raise _BadLine(number, f'Each line must be JSON, such as {{"prompt": "a cat"}} ({error}).') from None
        yield number, {_column(key): item for key, item in value.items()} if type(value) is dict else {"prompt": value}


def _table(file: io.StringIO) -> _Rows:
    """The header is the first line with a `prompt` column. It also shows the delimiter."""
    for top, line in enumerate(file, 1):  # noqa: B007
        headers = {mark: [_column(cell) for cell in line.split(mark)] for mark in ",;\t|"}
        if delimiter := next((mark for mark, header in headers.items() if "prompt" in header), None):
            break
    else:
        raise _BadLine(1, "No column is named `prompt`. Add a header, or use a .txt file with a prompt on each line.")
    header = headers[delimiter]
    if any(header.count(name) > 1 for name in Prompt._fields):
        raise _BadLine(top, "Two columns have the same name. Remove one.")
    # With a single column, a comma can only be part of the prompt.
    reader = csv.reader(file, delimiter=delimiter if len(header) > 1 else "\x1f", skipinitialspace=True, strict=True)
    number = top + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise _BadLine(number, f"There are more cells than columns. Put quotes around text with {delimiter!r}.")
            if any(cell.strip() for cell in cells) and [_column(cell) for cell in cells] != header:
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if cell.strip()}
            number = top + reader.line_num + 1
    except csv.Error as error:
        raise _BadLine(number, f'The quotes do not pair up ({error}). Write a quote within quotes as "".') from None


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def _checked(line: int, row: dict[str, Any]) -> dict[str, Any]:
    values = {name: row[name] for name in Prompt._fields if row.get(name) is not None}
    for name in filter(values.__contains__, ("prompt", "negative_prompt")):
        if not isinstance(text := values[name], str) or "\0" in text:
            raise _BadLine(line, f"`{name}` must be plain text, not {text!r:.60}.")
        values[name] = text.strip()
    if not values.get("prompt"):
        raise _BadLine(line, "There is no `prompt`. Fill it in, or remove the row.")
    if "seed" in values:
        digits = re.fullmatch(r"(\d{1,19})(\.0)?", str(values["seed"]).strip())  # pandas writes 7 as 7.0.
        if digits is None:
            raise _BadLine(line, f"`seed` must be a whole number in plain digits, not {values['seed']!r:.60}.")
        values["seed"] = int(digits[1])
    return values
