"""One picture or video, and its file with the record inside."""

import io
import json
import os
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from ..errors import UsageError
from .records import Recipe
from .stages import Stages
from .videos import USUAL_FPS, encode_mp4

_EXIF_START = b"Exif\0\0"
_JPEG_SEGMENT_BYTES = 65_533 - len(_EXIF_START)


@dataclass(frozen=True)
class Result:
    """What came back for one request."""

    pixels: np.ndarray  # ([frames,] rows, columns, channels): from 0 to 1, or bytes
    fps: int = USUAL_FPS
    sound: np.ndarray | None = None  # (channels, samples)
    sampling_rate: int = 0
    crf: int | None = None
    skipped_steps: tuple[int, int] = (0, 0)  # in which a cache left blocks out, and all steps
    seconds: tuple[float, ...] = ()  # of the call that made it, each time that it was made
    stages: Stages = field(default_factory=dict)  # of the last of those calls
    recipe: Recipe | None = None  # with the weights and inputs as the ranks read them
    context: dict[str, Any] = field(default_factory=dict)  # the rest of its record: the layout and the versions

    def record(self, prompt: str, negative_prompt: str | None, seed: int) -> dict[str, Any]:
        assert self.recipe is not None
        return self.recipe.record(prompt, negative_prompt, seed) | self.context

    def as_bytes(self) -> "Result":
        if self.pixels.dtype == np.uint8:
            return self
        return replace(self, pixels=(self.pixels * 255).round().astype(np.uint8))


def encode(result: Result, record: dict[str, Any], kind: str = "png", quality: int = 100) -> tuple[bytes, str]:
    """A file's bytes and suffix. `record` goes into its comment, as JSON. `kind` and `quality` are for a picture."""
    levels, comment, file = result.as_bytes().pixels, json.dumps(record), io.BytesIO()
    if levels.ndim == 4:
        return encode_mp4(levels, result.fps, comment, result.sound, result.sampling_rate, result.crf), ".mp4"
    if kind == "png":
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Comment", comment)
        Image.fromarray(levels).save(file, kind, pnginfo=notes)
    elif kind == "jpeg":
        Image.fromarray(levels[..., :3]).save(file, kind, quality=quality, extra=_in_segments(_exif(comment)))
    else:
        Image.fromarray(levels).save(file, kind, quality=quality, exif=_exif(comment))
    return file.getvalue(), f".{kind}"


def read_record(path: Path) -> dict[str, Any]:
    return json.loads(read_header(path)[1])


def read_header(path: Path) -> tuple[tuple[int, int], str]:
    """A result's width and height, and its comment."""
    if path.suffix.lower() == ".png":
        with PngImagePlugin.PngImageFile(path) as picture:
            return picture.size, picture.info.get("Comment", "")
    with path.open("rb") as opened, av.open(opened, "r", "mp4") as video:
        frames = video.streams.video[0].codec_context
        return (frames.width, frames.height), video.metadata.get("comment", "")


def _exif(description: str) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = description
    return exif.tobytes()


def _in_segments(exif: bytes) -> bytes:
    """A JPEG's segment holds 64 KiB. Pillow and ExifTool join the EXIF of several, as Photoshop writes it."""
    body = exif.removeprefix(_EXIF_START)
    pieces = (
        _EXIF_START + body[start : start + _JPEG_SEGMENT_BYTES] for start in range(0, len(body), _JPEG_SEGMENT_BYTES)
    )
    return b"".join(b"\xff\xe1" + struct.pack(">H", 2 + len(piece)) + piece for piece in pieces)


def save_picture(image: Image.Image, path: str | os.PathLike[str]) -> None:
    """Write a PNG with the record that a pool has given the picture, as the command's results have theirs.

    Args:
        image: From a call of a `Pool`. Its record has the prompt and the settings, and `dit-wrapper --from` reads it.
        path: Of the PNG.

    Raises:
        UsageError: The picture has no record, as after most edits.

    Example:
        >>> wrapper.save_picture(pool("A fox in the snow").images[0], "fox.png")
    """
    if "Comment" not in image.info:
        raise UsageError("This picture has no record. Save one that a pool has made, or use its own save().")
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", image.info["Comment"])
    image.save(path, "png", pnginfo=notes)
