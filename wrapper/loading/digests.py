"""Knowing weights by their content, and not by their name. Nothing here needs torch.

A file's SHA-256 is remembered in the user's cache folder, for as long as its size, times and inode stay the same.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..hub import WEIGHT_SUFFIXES, commit_of, is_hub_file
from ..screen import say

_INDEXES = ("model_index.json", "modular_model_index.json")
_SETTLED_SECONDS = 2  # Some file systems keep times no finer, so a newer file could change again unseen.
_WORTH_A_LINE_BYTES = 10**9
_READERS = 4
_known: dict[Path, tuple[list[int], str]] = {}  # each file that this process has read, with its stamp then


def content_of(source: str, commit: str | None = None) -> str:
    """What stands for a file, for the folder of a pipeline, a model or a LoRA, or for a hub id: then its commit."""
    if commit := commit or commit_of(source):
        return f"{commit}/{source.split('/', 4)[-1]}" if is_hub_file(source) else commit
    path = Path(source)
    if path.is_file():
        return _digests([path])[0]
    files, elsewhere = _parts_of(path)
    listing = dict(zip((file.relative_to(path).as_posix() for file in files), _digests(files), strict=True))
    listing |= {other: content_of(other) for other in elsewhere}
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()


def is_all_here(source: str) -> bool:
    """Whether it is a file or a folder, and loading it would fetch nothing from the hub."""
    path = Path(source)
    return path.is_file() or (path.is_dir() and all(map(os.path.exists, _parts_of(path)[1])))


def sha256_of(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    with file:
        while piece := file.read(1 << 22):
            digest.update(piece)
    return digest.hexdigest()


def _parts_of(folder: Path) -> tuple[list[Path], set[str]]:
    """The files that a loader may read, and a modular pipeline's components that are in other folders or on the hub.

    A README, a training run's logs, and results that are saved beside the weights do not count.
    """
    indexes = [folder / name for name in _INDEXES if (folder / name).is_file()]
    if not indexes:
        names = (*WEIGHT_SUFFIXES, "config.json", ".index.json")
        return _visible(file for file in folder.iterdir() if file.name.endswith(names)), set()
    files, elsewhere = indexes, set()
    for name, entry in [item for index in indexes for item in json.loads(index.read_bytes()).items()]:
        if not isinstance(entry, list):
            continue
        files += _visible((folder / name).glob("*"))
        spec = entry[2] if len(entry) > 2 and isinstance(entry[2], dict) else {}
        if home := spec.get("pretrained_model_name_or_path"):
            part = Path(home, spec.get("subfolder") or "")
            if not os.path.isdir(home):
                elsewhere.add(home)
            elif part.resolve() not in (folder.resolve(), (folder / name).resolve()):
                elsewhere.add(str(part))
    return sorted(set(files)), elsewhere


def _visible(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and not path.name.startswith(".")]


def _digests(files: list[Path]) -> list[str]:
    known = {file: _remembered(file) for file in files}
    unknown = [file for file in files if known[file] is None]
    if (size := sum(file.stat().st_size for file in unknown)) > _WORTH_A_LINE_BYTES:
        say(f"Reading {size / 1e9:.1f} GB of weights once, to know them by their content.")
    with ThreadPoolExecutor(_READERS) as threads:
        new = dict(zip(unknown, threads.map(_read_and_remember, unknown), strict=True))
    return [known[file] or new[file] for file in files]


def _remembered(file: Path) -> str | None:
    with suppress(OSError, ValueError):
        stamp, digest = _known.get(file) or json.loads(_note_for(file).read_bytes())
        if stamp == _stamp(file):
            return digest
    return None


def _read_and_remember(file: Path) -> str:
    stamp, is_settled = _stamp(file), time.time() - file.stat().st_ctime > _SETTLED_SECONDS
    digest, note = sha256_of(file.open("rb")), _note_for(file)
    if is_settled:
        _known[file] = stamp, digest
        with suppress(OSError):  # With no cache folder to write to, the next process reads the file again.
            note.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as draft:
                json.dump([stamp, digest], draft)
            os.replace(draft.name, note)
    return digest


def _stamp(file: Path) -> list[int]:
    """`cp -p` and rsync can set a file's time of modification back, but not its time of change."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _note_for(file: Path) -> Path:
    return cache_folder() / "digests" / hashlib.sha256(os.fsencode(file.resolve())).hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dit-wrapper")
