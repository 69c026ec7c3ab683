"""Each setting is declared once, as a frozen class's field. Flags, columns, HTTP fields and records follow from it."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import UsageError


class Range(NamedTuple):
    kind: type[int] | type[float]
    least: float
    most: float = math.inf

    def read(self, word: str) -> float:
        """Raises UsageError with what is expected."""
        if word.isdecimal() and len(word) < 19 and self.least <= (plain := self.kind(word)) <= self.most:
            return plain  # A sheet may have a million of these.
        text = word.strip()
        if self.kind is int:
            text = text.removesuffix(".0")  # pandas writes 7 as 7.0.
        elif re.fullmatch(r"\d+,\d\d?", text):  # So few digits can only follow a decimal comma.
            text = text.replace(",", ".")
        try:
            value = self.kind(text)
        except ValueError:
            kind = "whole number in plain digits" if self.kind is int else "number"
            raise UsageError(f"must be a {kind}, not {word!r:.60}") from None
        if not self.least <= value < math.inf:
            raise UsageError(f"must be at least {self.least}, not {word:.60}")
        if value > self.most:
            raise UsageError(f"must be at most {self.most:,}, not {word:.60}")
        return value


COUNT, NATURAL, SECONDS, PORT = Range(int, 1), Range(int, 0), Range(float, 1, 10**9), Range(int, 1, 65535)


@dataclass(frozen=True)
class Declaration:
    """With a default of False the flag is a switch, and with one of () it takes several values."""

    default: Any
    help: str
    group: str  # its heading in --help
    limit: Range | None = None
    choices: tuple[str, ...] | None = None
    read: Callable[[str], Any] = str  # for a word that is no number. It raises UsageError with what is expected.
    metavar: str | None = None
    flag: str | None = None  # where the field cannot have the flag's name
    also: tuple[str, ...] = ()  # other names for the flag
    shortcuts: Mapping[str, Any] = field(default_factory=dict)  # switches, each of which gives it a value
    has_own_flag: bool = True
    is_decisive: bool = False  # whether it changes a result by more than rounding, and so belongs in the record
    is_argument: bool = False  # whether the pipeline takes it under this name
    is_part: bool = False  # whether it replaces the checkpoint's component of this name
    is_for_videos: bool = False


def declaring(group: str, **shared: Any) -> Callable[..., Any]:
    """Returns the function that declares a field of this group, from its default, its help and the rest."""

    def declare(default: Any, help: str, **details: Any) -> Any:
        return field(default=default, metadata={"declared": Declaration(default, help, group, **shared | details)})

    return declare


@functools.cache
def declarations_of(holder: type) -> dict[str, Declaration]:
    return {item.name: item.metadata["declared"] for item in dataclasses.fields(holder) if item.metadata}


def decisive_values(holder: Any) -> dict[str, Any]:
    declarations = declarations_of(holder.__class__).items()
    return {name: getattr(holder, name) for name, declared in declarations if declared.is_decisive}


def json_object(word: str) -> dict[str, Any]:
    try:
        return {**json.loads(word)}
    except (ValueError, TypeError):
        raise UsageError(f'must be a JSON object such as {{"name": 1}}, not {word}') from None
