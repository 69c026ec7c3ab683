"""A folder of results, which several commands may share. Its files are whole or not there."""

import itertools
import json
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ..errors import UsageError

RESULT = re.compile(r"(?P<name>[^.]+)-(?P<fingerprint>[0-9a-f]{16})(?P<further>\.\d+)?\.(png|mp4)")
_PARTIAL = re.compile(r"\.(?P<name>(.*[0-9a-f]{16}|timings|verify|index).*?)(\.claim)?\.partial")
_ADOPTED = ".adopted.json"
_LISTING_SHARE = 0.02  # of a run's time, at most

Content = bytes | Callable[[Path], object]  # or a function that writes it there, for what is too large to hold


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise UsageError(f"{self.path} cannot be written to. Give another --output_directory.")
        self._descriptor = os.open(self.path, os.O_PATH)  # It follows the folder, wherever that is moved.
        weakref.finalize(self, os.close, self._descriptor)
        self._finished: set[str] = set()
        self._next_listing = 0.0
        self._adopted: dict[str, str] = {}

    def check_is_in_place(self) -> None:
        with suppress(OSError):
            if os.path.samestat(os.stat(self.path), os.fstat(self._descriptor)):
                return
        now = os.readlink(f"/proc/self/fd/{self._descriptor}")
        fate = f"moved to {now}, with the results so far" if os.fstat(self._descriptor).st_nlink else "deleted"
        raise UsageError(f"{self.path} has been {fate}. Run the command again, with the folder that you want.")

    def finished(self) -> set[str]:
        """The `key` of each result. A very large folder is not listed again at once."""
        if (start := time.monotonic()) >= self._next_listing:
            found = [match for name in os.listdir(self.path) if (match := RESULT.fullmatch(name))]
            pairs = [(match["name"], match["fingerprint"]) for match in found if not match["further"]]
            self._finished = {key(*pair) for pair in pairs} | {fingerprint for _, fingerprint in pairs}
            self._next_listing = start + (time.monotonic() - start) / _LISTING_SHARE * (len(found) > 1000)
        return self._finished

    def has(self, stem: str) -> bool:
        return any((self.path / f"{stem}{suffix}").exists() for suffix in (".png", ".mp4"))

    def adopts(self, contents: Mapping[str, str]) -> bool:
        """Whether results that knew these weights only by name count as made with them.

        Nothing says what they were made with. So they are taken to be of the weights that first resume them, and a
        later change is noticed.
        """
        contents, path = {os.path.normpath(name): item for name, item in contents.items()}, self.path / _ADOPTED
        if not contents.keys() <= self._adopted.keys():
            with claiming(self.path, "adopting", wait=True):
                self._adopted = contents | (json.loads(path.read_bytes()) if path.exists() else {})
                write_whole(path, json.dumps(self._adopted, indent=1).encode())
        return contents.items() <= self._adopted.items()

    def remove_leftovers(self) -> None:
        """Those of runs that were killed. A living run has claimed its own."""
        for found in filter(None, map(_PARTIAL.fullmatch, os.listdir(self.path))):
            with suppress(OSError), claiming(self.path, found["name"]) as is_ours:
                if is_ours:
                    (self.path / f".{found['name']}.partial").unlink(missing_ok=True)

    def write_new(self, stem: str, content: Content, suffix: str) -> Path:
        """Write under `stem`, with a number added if that name is taken."""
        with _drafted(self.path / (stem + suffix), content) as draft:
            return draft.rename(next(path for path in self.names(stem, suffix) if not path.exists()))

    def names(self, stem: str, suffix: str) -> Iterator[Path]:
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        return (self.path / (name + suffix) for name in itertools.chain([stem], numbered))


def key(name: str, fingerprint: str) -> str:
    """A result with a name of its own is wanted under that name. One with only a number may have had another."""
    return f"{name}-{fingerprint}" if name else fingerprint


def write_whole(path: Path, content: Content) -> None:
    with _drafted(path, content) as draft:
        draft.replace(path)


@contextmanager
def claiming(folder: Path, name: str, wait: bool = False) -> Iterator[bool]:
    """Whether `name` is ours to work on, and nobody else's. The kernel ends the claim of a process that dies."""
    path = folder / f".{name}.claim.partial"
    lock = filelock.FileLock(path, thread_local=False)
    with suppress(filelock.Timeout):
        lock.acquire(blocking=wait)
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            path.unlink(missing_ok=True)  # First, so that whoever has opened it meanwhile finds it gone.
            lock.release()


@contextmanager
def _drafted(path: Path, content: Content) -> Iterator[Path]:
    """A hidden file with `content`, on the disk. Those who write the same name take turns."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with claiming(path.parent, path.name, wait=True):
            try:
                if isinstance(content, bytes):
                    draft.write_bytes(content)
                else:
                    content(draft)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                yield draft
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error.strerror or error}. Make room or raise the limit (`ulimit -f`), "
            "or give another --output_directory. Finished results are kept."
        ) from error
