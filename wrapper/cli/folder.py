"""A folder of results, which several commands may share. Its files are whole or not there."""

import fcntl
import itertools
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import UsageError

RESULT = re.compile(r"(?P<name>[^.]+)-(?P<fingerprint>[0-9a-f]{16})(?P<further>\.\d+)?\.(png|mp4)")
_PARTIAL = re.compile(r"\.(.*[0-9a-f]{16}|timings|verify|index).*\.partial")
_LISTING_SHARE = 0.02  # of a run's time, at most

writing = threading.RLock()  # A process that is told to stop takes this first.


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise UsageError(f"{self.path} cannot be written to. Give another --output_directory.")
        self._finished: set[str] = set()
        self._next_listing = 0.0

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

    @contextmanager
    def claiming(self, key: str) -> Iterator[bool]:
        """Whether this process is the one that makes the result. The kernel ends the claim of one that dies."""
        with _locked(self.path / f".{key}.claim.partial", wait=False) as file:
            yield file is not None

    def remove_leftovers(self) -> None:
        """Those of runs that were killed. A living run has locked its own."""
        for name in filter(_PARTIAL.fullmatch, os.listdir(self.path)):
            with suppress(OSError), _locked(self.path / name, wait=False):
                pass

    def write_new(self, stem: str, content: bytes, suffix: str) -> Path:
        """Write under `stem`, with a number added if that name is taken."""
        with _drafted(self.path / (stem + suffix), content) as draft:
            return draft.rename(next(path for path in self.names(stem, suffix) if not path.exists()))

    def names(self, stem: str, suffix: str) -> Iterator[Path]:
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        return (self.path / (name + suffix) for name in itertools.chain([stem], numbered))


def key(name: str, fingerprint: str) -> str:
    """A result with a name of its own is wanted under that name. One with only a number may have had another."""
    return f"{name}-{fingerprint}" if name else fingerprint


def write_whole(path: Path, content: bytes) -> None:
    with _drafted(path, content) as draft:
        draft.replace(path)


@contextmanager
def _drafted(path: Path, content: bytes) -> Iterator[Path]:
    """A hidden file with `content`, on the disk. Those who write the same name take turns."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with writing, _locked(draft, wait=True) as file:
            assert file is not None
            file.truncate(0)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            yield draft
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error.strerror or error}. Make room or raise the limit (`ulimit -f`), "
            "or give another --output_directory. Finished results are kept."
        ) from error


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[IO[bytes] | None]:
    """The file, which is removed afterwards, or None if another process has it."""
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield None
                return
            except OSError:  # Some network file systems have no locks. One command at a time still works there.
                pass
            if _is_at(file, path):  # Otherwise its last owner has removed or renamed it meanwhile.
                try:
                    yield file
                finally:
                    if _is_at(file, path):
                        path.unlink()
                return


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
