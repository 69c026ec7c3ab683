"""The page beside the results, for choosing among them. `page.html` has its style and its script."""

import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

from .folder import Folder, write_whole
from .listing import Entry, Listing, newest_in
from .records import NAMING_WEIGHTS, listed, words_for

MOST_SHOWN = 5000
PREVIEW = ".preview.webp"  # of the result that is being made
_LONGEST_VALUE = 48  # in a caption
_START = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="dit-wrapper">\n'


def write_page(folder: Folder, is_running: bool = False) -> Path:
    """It takes the place of our last page, but never of someone else's."""
    listing = newest_in(folder.path, MOST_SHOWN)
    page = Template(files(__package__).joinpath("page.html").read_text()).substitute(
        title=escape(folder.path.resolve().name),
        notes="".join(f"<p>{escape(note)}</p>" for note in _notes(listing)),
        preview=PREVIEW if is_running else "",
        groups="".join(_section(prompt, group) for prompt, group in _by_prompt(listing.entries).items()),
    )
    path = next(path for path in folder.names("index", ".html") if not path.exists() or _is_ours(path))
    write_whole(path, (_START + page).encode(errors="replace"))
    return path


def command_for(flags: dict[str, Any]) -> str:
    return shlex.join(["dit-wrapper", *words_for(flags)])


def _notes(listing: Listing) -> Iterator[str]:
    if listing.total > MOST_SHOWN:
        yield f"These are the newest {MOST_SHOWN:,} of {listing.total:,} results."
    if listing.damaged:
        yield f"Left out as damaged: {', '.join(listing.damaged[:5])}{' and more' * (len(listing.damaged) > 5)}"


def _by_prompt(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Each prompt stands where the newest run has it. Its results with the same settings follow their seeds."""
    groups: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in sorted(entries, key=lambda entry: (entry.order, entry.name)):
        groups[str(entry.flags.get("prompt", "No record"))][json.dumps(_settings(entry), sort_keys=True)].append(entry)
    return {
        prompt: [entry for alike in group.values() for entry in sorted(alike, key=_seed)]
        for prompt, group in groups.items()
    }


def _seed(entry: Entry) -> int:
    return seed if isinstance(seed := entry.flags.get("seed"), int) else 0


def _settings(entry: Entry) -> dict[str, str]:
    """Each in short, for people."""
    settings = {}
    for name, value in entry.flags.items():
        if name in (*NAMING_WEIGHTS, "input"):
            settings[name] = ", ".join(map(os.path.basename, listed(value)))
        elif name not in ("prompt", "seed"):
            settings[name] = value if isinstance(value, str) else json.dumps(value)
    return settings


def _section(prompt: str, group: Sequence[Entry]) -> str:
    each = [_settings(entry) for entry in group]
    names = dict.fromkeys(name for settings in each for name in settings)
    columns = {name: [settings.get(name, "not set") for settings in each] for name in names}
    differing = {name: _where_they_differ(values) for name, values in columns.items() if len(set(values)) > 1}
    figures = "".join(
        _figure(
            entry, prompt, own, [f"{name} {values[own.get(name, 'not set')]}" for name, values in differing.items()]
        )
        for entry, own in zip(group, each, strict=True)
    )
    return f'<section><h2 dir="auto">{escape(prompt)}</h2><div>\n{figures}</div></section>\n'


def _where_they_differ(values: Sequence[str]) -> dict[str, str]:
    """Each value or, if it is long, its part from where it first differs from another."""
    ordered, parts = sorted(set(values)), {}
    for place, value in enumerate(ordered):
        neighbours = (other for other in ordered[max(0, place - 1) : place + 2] if other != value)
        same = max(len(os.path.commonprefix([value, other])) for other in neighbours)  # noqa: RUF071
        start = max(0, min(same - _LONGEST_VALUE // 3, len(value) - _LONGEST_VALUE))
        end = start + _LONGEST_VALUE
        parts[value] = ("…" if start else "") + value[start:end] + ("…" if end < len(value) else "")
    return parts


def _figure(entry: Entry, prompt: str, settings: dict[str, str], differences: Sequence[str]) -> str:
    address, (width, height) = escape(quote(os.fsencode(entry.name))), entry.size
    own_name = entry.name.rpartition("-")[0]
    names = (
        [] if re.fullmatch(r"\d{6,7}", own_name) else [own_name]
    )  # A row's id, or its input's, in place of a number.
    caption = ", ".join([*names, f"seed {_seed(entry)}", *differences]) if entry.flags else entry.name
    label, size = escape(f"{prompt[:120]} ({caption[:120]})"), f'width="{width}" height="{height}"'
    if entry.name.endswith(".mp4"):  # The script gives it its file as it comes near: a browser has few players.
        shown = f'<video {size} muted loop playsinline aria-label="{label}"></video>'
    else:
        shown = f'<img src="{address}" {size} loading="lazy" alt="{label}">'
    facts = {"file": entry.name, **({"seed": _seed(entry)} if entry.flags else {}), **settings}
    details = "\n".join(f"{name}: {value}" for name, value in facts.items())
    command = f"<button>Copy command</button><code>{escape(command_for(entry.flags))}</code>" if entry.flags else ""
    return (
        f'<figure data-details="{escape(details)}"><a href="{address}">{shown}</a>'
        f"<figcaption><span>{escape(caption)}</span>{command}</figcaption></figure>\n"
    )


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START.encode()
