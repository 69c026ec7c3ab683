"""Reading a prompt file into rows, as people and their programs save them."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from ..errors import UsageError

OWN_COLUMNS = ("prompt", "negative_prompt", "seed")
MOST_BYTES = 256 * 2**20
MOST_CHARACTERS = 131_072  # in a cell
Rows = Iterator[tuple[int, dict[str, Any]]]  # each row's line number, and its values by column

_MARK = "\ufeff"  # A file may begin with it, so `cat` leaves one wherever it has joined two.
_MARKDOWN_RULE = re.compile(r"[\s|:]*-[\s|:-]*")
_NO_HEADER = "No column is named `prompt`. Add a header, or use a .txt file with a prompt on each line."


class BadLine(Exception):
    """Takes the line's number, and what is wrong with it."""


def read_rows(path: Path, encoding: str) -> Rows:
    readers = {".txt": _text, ".csv": _table, ".tsv": _table, ".md": _table, ".jsonl": _json, ".ndjson": _json}
    if not path.is_file() or path.suffix.lower() not in readers:
        raise UsageError(f"{path} must be a file whose name ends in one of {', '.join(readers)}.")
    if path.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB. Split it.")
    # A byte that does not decode becomes a lone surrogate, for which its row is refused.
    return readers[path.suffix.lower()](_lines(webencodings.decode(path.read_bytes(), encoding, "surrogateescape")[0]))


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"*`').strip().lower())


def _lines(text: str) -> list[str]:
    """Without what pasting from a web page or a chat leaves behind, or the mark with which some tools end a file."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").removesuffix("\x1a")
    if "```" in text:
        text = re.sub(r"(?m)^```\w*$", "", text)
    if _MARK in text and (found := re.search(f"[^\n]{_MARK}", text)):
        line = text.count("\n", 0, found.start()) + 1
        raise BadLine(line, "A second file begins within this line. Put a line break between the two.")
    return text.split("\n")


def _text(lines: list[str]) -> Rows:
    if any(_is_rule(line) for line in lines[:100]):
        return _table(lines)
    return ((number, {"prompt": line}) for number, line in _filled(lines))


def _filled(lines: list[str]) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.removeprefix(_MARK).strip()))


def _json(lines: list[str]) -> Rows:
    names: dict[str, str] = {}
    for number, line in _filled(lines):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BadLine(number, f'Each line must be JSON, such as {{"prompt": "a cat"}} ({error}).') from None
        if type(value) is not dict:
            value = {"prompt": value}
        yield number, {names.get(key) or names.setdefault(key, column_name(key)): item for key, item in value.items()}


def _table(lines: list[str]) -> Rows:
    """The header is the first line with a `prompt` column. It also shows the delimiter."""
    index, header = 0, None
    while index < len(lines):
        line, number = lines[index], index + 1
        if line[:1] == _MARK:  # Another sheet, which may have a title and other columns.
            line = lines[index] = line[1:]
            if any(_Header.of(lines, later, None) for later in range(index, min(index + 5, len(lines)))):
                header = None
        if ("rompt" in line or "ROMPT" in line) and (found := _Header.of(lines, index, header)):
            index, header = index + 1 + found.is_markdown, found
        elif header is None:
            index += 1
        else:
            cells, index = header.cells(lines, index)
            if row := header.row(cells, number):
                yield number, row
    if header is None:
        raise BadLine(1, _NO_HEADER)


def _numbered(names: list[str]) -> list[str]:
    """A second column of the same name must not take the first one's place unseen."""
    return [f"{name}_{place + 1}" if name and name in names[:place] else name for place, name in enumerate(names)]


def _is_rule(line: str) -> bool:
    return "|" in line and bool(_MARKDOWN_RULE.fullmatch(line))


class _Header:
    def __init__(self, names: list[str], delimiter: str, is_markdown: bool) -> None:
        self.names, self.is_markdown = names, is_markdown
        self.delimiter = delimiter if len(names) > 1 else "\x1f"  # With one column, a comma is part of the prompt.

    @staticmethod
    def of(lines: list[str], index: int, earlier: "_Header | None") -> "_Header | None":
        """Two sheets may have been joined, with their columns in any order."""
        for delimiter in ",;\t|":
            names = [column_name(cell) for cell in lines[index].split(delimiter)]
            if "prompt" not in names:
                continue
            if earlier is not None and not set(names) <= {*earlier.names, *OWN_COLUMNS, ""}:
                return None  # It is a row, one of whose cells happens to say "prompt".
            if any(names.count(name) > 1 for name in OWN_COLUMNS):
                raise BadLine(index + 1, "Two columns have the same name. Remove one.")
            return _Header(
                _numbered(names), delimiter, delimiter == "|" and any(map(_is_rule, lines[index + 1 : index + 2]))
            )
        return None

    def cells(self, lines: list[str], index: int) -> tuple[list[str], int]:
        """Those of the row that begins at `index`, and where the next begins."""
        line = lines[index]
        if self.is_markdown:
            return [cell.replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)], index + 1
        if '"' not in line:
            return line.split(self.delimiter), index + 1
        rest = (lines[later] + "\n" for later in range(index, len(lines)))
        reader = csv.reader(rest, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        # Tabs need no quotes around them, so many programs write a prompt's own quotation marks as they are.
        may_be_unquoted = self.delimiter == "\t" or len(self.names) == 1
        try:
            cells = next(reader)
        except csv.Error as error:
            if reader.line_num == 1 and "limit" in str(error):
                raise BadLine(index + 1, f"A cell is over the limit of {MOST_CHARACTERS:,} characters.") from None
            if not may_be_unquoted:
                raise BadLine(index + 1, 'The quotes do not pair up. Write a quote within quotes as "".') from None
            return line.split(self.delimiter), index + 1
        if may_be_unquoted and any("\n" in cell and "\t" in cell for cell in cells):  # It has swallowed other rows.
            return line.split(self.delimiter), index + 1
        return cells, index + reader.line_num

    def row(self, cells: list[str], number: int) -> dict[str, str]:
        row = dict(zip(self.names, cells, strict=False))
        if not all(map(str.strip, cells)) or "" in row:
            row = {name: cell for name, cell in zip(self.names, cells, strict=False) if cell.strip()}
        if "" in row or len(cells) > len(self.names):
            # A column with no name before the prompt's is an index, as pandas writes it.
            after = range(self.names.index("prompt"), len(cells))
            if any(cells[place].strip() for place in after if place >= len(self.names) or not self.names[place]):
                remedy = "Write a bar as \\|" if self.is_markdown else f"Put quotes around text with {self.delimiter!r}"
                raise BadLine(number, f"There are more cells than named columns. {remedy}, or name the column.")
            if row.pop("", None) and not row:
                raise BadLine(number, "There is no `prompt`. Fill it in, or remove the row.")
        return row
