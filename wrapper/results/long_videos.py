"""A long video's windows, which wait on the disk until they are joined. So a run can resume, and its memory is flat."""

import itertools
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..inputs.files import CONTINUED, Upload, digest_of
from ..inputs.videos import fitted, frames_at_rate, sound_of
from .folder import write_whole
from .result import Result
from .videos import write_mp4


class Handover(NamedTuple):
    """All that a window needs of those before it."""

    windows: int  # that are finished
    length: int  # of the video so far, in frames
    frames: np.ndarray  # its last ones: bytes (frames, rows, columns, channels)
    noise: np.ndarray  # the generator's state, if it has been drawn from


class Window(NamedTuple):
    result: Result  # with only the frames that are new
    handover: Handover


class LongVideo:
    """Whoever makes one must have the only claim on its folder."""

    def __init__(self, folder: Path, count: int, clip: str | None) -> None:
        """Of `count` windows, after the `clip` that they continue."""
        self._folder, self._count, self._clip = folder, count, clip
        folder.mkdir(exist_ok=True)

    def handover(self) -> Handover | None:
        """After the windows that an earlier run has left."""
        found = None
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # That one is made again.
            for number in range(1, self._count):
                with np.load(self._file(number)) as saved:
                    _ = saved["pixels"]  # For its checksum.
                    found = Handover(number, int(saved["length"]), saved["frames"], saved["noise"])
        return found

    def add(self, window: Window) -> None:
        def write(draft: Path) -> None:
            with draft.open("wb") as file:  # Given a path, numpy would add a suffix.
                np.savez(file, pixels=window.result.pixels, **window.handover._asdict())

        write_whole(self._file(window.handover.windows), write)

    def frames(self, last: Result) -> Iterator[np.ndarray]:
        """All of them. The last window is never stored."""
        if self._clip is not None:
            yield from frames_of_the_clip(self._clip, last)
        for number in range(1, self._count):
            with np.load(self._file(number)) as saved:
                yield from saved["pixels"]
        yield from last.pixels

    def write(self, last: Result, comment: str, path: Path) -> None:
        """A continued clip keeps its sound."""
        sound = (None, 0) if self._clip is None else sound_of(self._clip)
        write_mp4(path, self.frames(last), last.fps, comment, *sound, last.crf)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()

    def _file(self, number: int) -> Path:
        return self._folder / f"{number:04}.npz"


def frames_of_the_clip(file: str, continuation: Result) -> Iterator[np.ndarray]:
    """At the size and the rate of what follows it."""
    assert continuation.recipe is not None
    if digest_of(clip := Upload.from_disk(file)) != continuation.recipe.files[file]:
        raise UsageError(f"{file} has changed while it was being continued. Run it again.", setting=CONTINUED)
    height, width = continuation.pixels.shape[1:3]
    for frame, times in frames_at_rate(clip, continuation.fps):
        yield from itertools.repeat(fitted(frame, (width, height)), times)
