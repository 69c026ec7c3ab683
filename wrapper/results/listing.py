"""A folder's results, with what their files and their runs say of them."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import av

from .folder import RESULT
from .records import NAMING_WEIGHTS, flags_that_remake
from .result import read_header

_TIMINGS = re.compile(r"timings(-\d+)?\.json")


class _Origin(NamedTuple):
    began_at: float  # of the run that made a result
    place: int  # among that run's results
    working_directory: str


@dataclass(frozen=True)
class Entry:
    name: str
    size: tuple[int, int]  # its width and its height
    flags: dict[str, Any]  # that make it again, from any folder. None are left if an editor has dropped the record.
    unrecorded: str  # what else has decided it, if anything
    division: Any  # its layout and its shares, as its record has them
    order: tuple[float, int]  # The newest run comes first, with its results as they were asked for.


class Listing(NamedTuple):
    entries: list[Entry]
    damaged: list[str]  # the names of files that cannot be read
    total: int  # of all results, with those that are left out


def newest_in(folder: Path, most: int) -> Listing:
    times = {}
    for file in filter(lambda file: RESULT.fullmatch(file.name), os.scandir(folder)):
        with suppress(OSError):  # Someone may be sorting them out.
            times[file.name] = file.stat().st_mtime
    return read_entries(folder, sorted(times, key=times.__getitem__)[-most:])._replace(total=len(times))


def read_entries(folder: Path, names: Sequence[str]) -> Listing:
    origins, entries, damaged = dict(_origins(folder)), [], []
    for name in names:
        try:
            size, comment = read_header(folder / name)
            origin = origins.get(name.partition(".")[0]) or _Origin((folder / name).stat().st_mtime, 0, "")
        except (OSError, ValueError, SyntaxError, IndexError, av.FFmpegError):
            damaged.append(name)
            continue
        flags, unrecorded, division = dict[str, Any](), "", None
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            flags = _from_anywhere(flags_that_remake(json.loads(comment)), origin.working_directory, folder)
            unrecorded = ", ".join(json.loads(comment).get("unrecorded", ()))
            division = json.loads(comment)["layout"], json.loads(comment).get("shares")
        entries.append(Entry(name, size, flags, unrecorded, division, (-origin.began_at, origin.place)))
    return Listing(entries, damaged, len(names))


def _origins(folder: Path) -> Iterator[tuple[str, _Origin]]:
    """For each result's stem. A later run's come later, and a run that was killed has left none."""
    runs = []
    for file in filter(lambda file: _TIMINGS.fullmatch(file.name), os.scandir(folder)):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            run = json.loads(Path(file).read_bytes())
            began_at = float(run.get("began_at", file.stat().st_mtime))
            runs.append((began_at, str(run.get("working_directory", "")), list(run["seconds"].keys())))
    for began_at, working_directory, stems in sorted(runs):
        yield from ((stem, _Origin(began_at, place, working_directory)) for place, stem in enumerate(stems))


def _from_anywhere(flags: dict[str, Any], working_directory: str, folder: Path) -> dict[str, Any]:
    """A record has paths as they were typed, so that a picture which is shared says no more than that.

    If no run says where that was, they are looked for from here, and from the results' folder and those above it.
    """
    starts = [working_directory] if working_directory else [Path.cwd(), folder.resolve(), *folder.resolve().parents]

    def absolute(value: str, prefix: str) -> str:
        found = re.fullmatch(f"({prefix})?(.+)", value, re.DOTALL)
        paths = (os.path.abspath(os.path.join(start, found[2])) for start in starts if found)
        return next(((found[1] or "") + path for path in paths if found and os.path.exists(path)), value)

    prefixes = dict.fromkeys(NAMING_WEIGHTS, "") | {"lora": "transformer(?:_2)?:", "input": "[^=]*="}
    changed = {
        name: [absolute(item, prefix) for item in value] if isinstance(value, list) else absolute(value, prefix)
        for name, prefix in prefixes.items()
        if (value := flags.get(name))
    }
    return flags | changed
