"""The page beside the results: each with its prompt, and the command that makes it again."""

import json
import os
import shlex
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import av

from .folder import RESULT, Folder, write_whole
from .records import flags_that_remake
from .result import read_record

MOST_SHOWN = 5000
_START = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="dit-wrapper">\n'
_HEAD = """<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>Results</title>
<style>
body { font: 15px system-ui; margin: 1.5rem }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 1.5rem }
figure { margin: 0; overflow-wrap: anywhere }
img, video { width: 100% }
p, code { white-space: pre-wrap }
code { user-select: all }
</style>
"""


def write_page(folder: Folder) -> Path:
    """It takes the place of our last page, but never of someone else's."""
    results = [entry for entry in os.scandir(folder.path) if RESULT.fullmatch(entry.name)]
    newest = sorted(results, key=lambda entry: entry.stat().st_mtime)[-MOST_SHOWN:]
    figures = [_figure(folder.path / name) for name in sorted(entry.name for entry in newest)]
    heading = f"The newest {len(newest):,} of {len(results):,} results" if len(newest) < len(results) else "Results"
    page = f"{_START}{_HEAD}<h1>{heading}</h1>\n<main>\n{''.join(figures)}</main>\n"
    path = next(path for path in folder.names("index", ".html") if not path.exists() or _is_ours(path))
    write_whole(path, page.encode(errors="replace"))
    return path


def command_for(flags: dict[str, Any]) -> str:
    """With `=`, a value may begin with a dash."""
    words = ["dit-wrapper"]
    for name, value in flags.items():
        for item in value if isinstance(value, list) else [value]:
            text = json.dumps(item) if isinstance(item, dict) else item
            words.append(f"--{name}" if item is True else f"--{name}={text}")
    return shlex.join(words)


def _figure(path: Path) -> str:
    address, caption = escape(quote(path.name)), ""
    if path.suffix == ".mp4":
        shown = f'<video src="{address}" controls loop preload="metadata"></video>'
    else:
        shown = f'<a href="{address}"><img src="{address}" loading="lazy" alt=""></a>'
    with suppress(OSError, ValueError, KeyError, av.FFmpegError):  # An editor may have dropped the record.
        flags = flags_that_remake(read_record(path))
        caption = (
            f"<p>{escape(flags['prompt'])}</p><details><summary>Seed {escape(str(flags['seed']))}</summary>"
            f"<code>{escape(command_for(flags))}</code></details>"
        )
    return f"<figure>{shown}<figcaption><small>{escape(path.name)}</small>{caption}</figcaption></figure>\n"


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START.encode()
