"""Reading pictures and videos, and turning results into files' bytes."""

import io
import itertools
import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import av
import numpy as np
from diffusers.utils import load_image
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from ..errors import UsageError
from .sources import Upload, is_video, open_input

CRF = "17"  # x264's measure of loss: this much is hard to see, and 0 is none
USUAL_FPS = 16
_LARGEST_EXIF = 65_000
_TURNED = (5, 6, 7, 8)  # the orientations in which a camera has swapped the sides


@dataclass(frozen=True)
class Result:
    pixels: np.ndarray  # ([frames,] rows, columns, channels): from 0 to 1, or bytes
    fps: int = USUAL_FPS
    sound: np.ndarray | None = None  # (channels, samples)
    sampling_rate: int = 0

    def as_bytes(self) -> "Result":
        if self.pixels.dtype == np.uint8:
            return self
        return replace(self, pixels=(self.pixels * 255).round().astype(np.uint8))


def read_inputs(options: Namespace) -> dict[str, Any]:
    def read(name: str, file: str) -> Any:
        with _reading(name, file), open_input(file) as opened:
            if is_video(name, file):
                frames = [frame.to_image() for frame in itertools.islice(frames_of(file), options.num_frames)]
            else:
                frames = [load_image(Image.open(opened))]
        if options.resize_input_images:
            frames = [ImageOps.fit(frame, (options.width, options.height)) for frame in frames]
        return frames if is_video(name, file) else frames[0]

    inputs = {name: [read(name, file) for file in files] for name, files in options.inputs.items()}
    return {name: items if len(items) > 1 else items[0] for name, items in inputs.items()}


def size_of(name: str, file: str) -> tuple[int, int]:
    """An input's width and height, for which it need not be read whole."""
    with _reading(name, file), open_input(file) as opened:
        if is_video(name, file):
            frame = next(frames_of(file))
            return frame.width, frame.height
        picture = Image.open(opened)
        is_turned = picture.getexif().get(ExifTags.Base.Orientation) in _TURNED
        return (picture.height, picture.width) if is_turned else picture.size


def frames_of(file: str) -> Iterator[av.VideoFrame]:
    # ffmpeg would take some names for addresses, and an upload that is a playlist would name more.
    with open_input(file) as opened, av.open(opened, "r", "mp4" if isinstance(file, Upload) else None) as video:
        yield from video.decode(video=0)


def first_frame(file: str) -> Result:
    return Result(next(frames_of(file)).to_ndarray(format="rgb24"))


@contextmanager
def _reading(name: str, file: str) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError, IndexError, StopIteration, Image.DecompressionBombError) as error:
        kind = "a video" if is_video(name, file) else "a picture"
        raise UsageError(f"{file} cannot be read as {kind}: {error}") from None


def encode(result: Result, record: dict[str, Any], kind: str = "png", quality: int = 100) -> tuple[bytes, str]:
    """A file's bytes and suffix. `record` goes into its comment, as JSON. `kind` and `quality` are for a picture."""
    levels, comment, file = result.as_bytes().pixels, json.dumps(record), io.BytesIO()
    if levels.ndim == 4:
        _write_video(file, replace(result, pixels=levels), comment)
        return file.getvalue(), ".mp4"
    if kind == "png":
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Comment", comment)
        Image.fromarray(levels).save(file, "png", pnginfo=notes)
    else:
        exif = Image.Exif()
        if len(comment) < _LARGEST_EXIF:
            exif[ExifTags.Base.ImageDescription] = comment
        Image.fromarray(levels[..., :3]).save(file, kind, quality=quality, exif=exif)
    return file.getvalue(), f".{kind}"


def _write_video(file: io.BytesIO, result: Result, comment: str) -> None:
    with av.open(file, "w", format="mp4") as video:
        video.metadata["comment"] = comment
        height, width = result.pixels.shape[1:3]
        stream = video.add_stream("libx264", result.fps, {"crf": CRF}, width=width, height=height)
        if result.sound is not None:
            layout = "mono" if len(result.sound) == 1 else "stereo"
            audio = video.add_stream("aac", result.sampling_rate, layout=layout)
            sound = av.AudioFrame.from_ndarray(np.ascontiguousarray(result.sound.clip(-1, 1)), "fltp", layout)
            sound.sample_rate, sound.pts = result.sampling_rate, 0
            video.mux([*audio.encode(sound), *audio.encode()])
        for frame in result.pixels:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame[..., :3]), "rgb24")))
        video.mux(stream.encode())


def read_record(path: Path) -> dict[str, Any]:
    if path.suffix == ".png":
        with Image.open(path) as picture:
            return json.loads(picture.info["Comment"])
    with path.open("rb") as opened, av.open(opened, "r", "mp4") as video:
        return json.loads(video.metadata["comment"])
