"""Reading a video's frames as a player shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import av
import numpy as np
from PIL import Image, ImageOps

from .files import Upload, open_input

_SAMPLING_RATE = 48_000
_UNTAGGED = 2  # ffmpeg's number for a colour space that the file does not state


def frames_of(file: str) -> Iterator[av.VideoFrame]:
    with _opened(file) as video:
        yield from video.decode(video=0)


def frames_at_rate(file: str, fps: int) -> Iterator[tuple[av.VideoFrame, int]]:
    """Each frame, with how often it is shown if the clip keeps its speed at this rate. The last is shown once."""
    last, start, shown = None, 0.0, 0
    for number, frame in enumerate(frames_of(file)):
        time = number / fps if frame.time is None else frame.time
        if last is None:
            start = time
        elif (times := round((time - start) * fps) - shown) > 0:
            yield last, times
            shown += times
        last = frame
    if last is not None:
        yield last, 1


def sound_of(file: str) -> tuple[np.ndarray | None, int]:
    """(channels, samples) in stereo, if it has any, and its sampling rate."""
    with _opened(file) as video:
        if not video.streams.audio:
            return None, 0
        stereo = av.AudioResampler("fltp", "stereo", _SAMPLING_RATE)
        pieces = [
            piece.to_ndarray() for frame in chain(video.decode(audio=0), [None]) for piece in stereo.resample(frame)
        ]
    return np.concatenate(pieces, 1) if pieces else None, _SAMPLING_RATE


def as_shown(frame: av.VideoFrame) -> Image.Image:
    """Phones store an upright video on its side. Players take one in HD for BT.709, unless it says otherwise."""
    is_hd = frame.width >= 1280 or frame.height >= 720
    assumed = "ITU709" if frame.colorspace == _UNTAGGED and is_hd else None
    picture = Image.fromarray(frame.to_ndarray(format="rgb24", src_colorspace=assumed))
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


def fitted(frame: av.VideoFrame, size: tuple[int, int]) -> np.ndarray:
    """Bytes (rows, columns, 3), scaled and cropped to this width and height."""
    return np.asarray(ImageOps.fit(as_shown(frame), size))


@contextmanager
def _opened(file: str) -> Iterator[av.container.InputContainer]:
    # ffmpeg would take some names for addresses, and an upload that is a playlist would name more.
    container = "mp4" if isinstance(file, Upload) and not file.is_trusted else None
    with open_input(file) as opened, av.open(opened, "r", container) as video:
        yield video
