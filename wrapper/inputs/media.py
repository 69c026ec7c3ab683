"""A pipeline's picture and video arguments, from their files."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import av
from PIL import Image, ImageOps

from ..errors import UsageError
from .files import is_video, open_input
from .pictures import as_mask, on_white, read_picture, shown_size
from .videos import as_shown, frames_at_rate, frames_of


def read_inputs(
    inputs: Mapping[str, Sequence[str]],
    crop_to: tuple[int, int] | None,
    most_frames: int | None,
    with_alpha: bool,
    first_frame: int = 0,
) -> dict[str, Any]:
    """Each argument's picture or frames, or a list of them. `with_alpha` is for a model whose `image` is RGBA."""

    def read(name: str, file: str) -> Any:
        with _reading(name, file):
            if is_video(name, file):
                frames = itertools.islice(frames_of(file), first_frame, most_frames and first_frame + most_frames)
                return [cropped(as_shown(frame)) for frame in frames]
            with open_input(file) as opened:
                picture = read_picture(opened)
        if "mask" in name:
            return cropped(as_mask(picture))
        return cropped(picture.convert("RGBA") if with_alpha and name == "image" else on_white(picture))

    def cropped(picture: Image.Image) -> Image.Image:
        return ImageOps.fit(picture, crop_to) if crop_to else picture

    contents = {name: [read(name, file) for file in files] for name, files in inputs.items()}
    return {name: items if len(items) > 1 else items[0] for name, items in contents.items()}


def size_of(name: str, file: str) -> tuple[int, int]:
    """An input's width and height, for which it need not be read whole."""
    with _reading(name, file):
        if is_video(name, file):
            return as_shown(next(frames_of(file))).size
        with open_input(file) as opened:
            return shown_size(opened)


def length_of(name: str, file: str, fps: int | None = None) -> int:
    """A clip's frames or, with a rate, as many as take its time."""
    with _reading(name, file):
        return sum(times for _, times in frames_at_rate(file, fps)) if fps else sum(1 for _ in frames_of(file))


@contextmanager
def _reading(name: str, file: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, av.FFmpegError, IndexError, StopIteration, Image.DecompressionBombError) as error:
        kind = "a video" if is_video(name, file) else "a picture"
        raise UsageError(f"{file} cannot be read as {kind}: {error}") from None
