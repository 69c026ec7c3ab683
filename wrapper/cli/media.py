"""Reading pictures and videos, and writing them whole or not at all."""

import io
import itertools
import json
import mimetypes
import os
import signal
from argparse import Namespace
from pathlib import Path
from typing import Any

import av
import numpy as np
from diffusers.utils import load_image
from PIL import Image, ImageOps, PngImagePlugin

from ..errors import UsageError

CRF = "17"  # x264's measure of loss: this much is hard to see, and 0 is none


def read_inputs(options: Namespace) -> dict[str, Any]:
    def read(name: str, file: str) -> Any:
        is_video = "video" in name or (mimetypes.guess_type(file)[0] or "").startswith("video")
        try:
            frames = _frames(file, options.num_frames) if is_video else [load_image(Image.open(file))]
        except (OSError, av.FFmpegError) as error:
            raise UsageError(f"{file} cannot be read as {'a video' if is_video else 'a picture'}: {error}") from None
        if options.resize_input_images:
            frames = [ImageOps.fit(frame, (options.width, options.height)) for frame in frames]
        return frames if is_video else frames[0]

    inputs = {name: [read(name, file) for file in files] for name, files in options.inputs.items()}
    return {name: items if len(items) > 1 else items[0] for name, items in inputs.items()}


def _frames(file: str, most: int | None) -> list[Image.Image]:
    with open(file, "rb") as opened, av.open(opened, "r") as video:  # ffmpeg would take some names for addresses.
        return [frame.to_image() for frame in itertools.islice(video.decode(video=0), most)]


def encode(pixels: np.ndarray, record: dict[str, Any], fps: int | None) -> tuple[bytes, str]:
    """A picture or a video as a file's bytes and suffix. `record` goes into the file's comment, as JSON."""
    levels, comment, file = (pixels * 255).round().astype(np.uint8), json.dumps(record), io.BytesIO()
    if levels.ndim == 3:
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Comment", comment)
        Image.fromarray(levels).save(file, "png", pnginfo=notes)
        return file.getvalue(), ".png"
    with av.open(file, "w", format="mp4") as video:
        video.metadata["comment"] = comment
        stream = video.add_stream("libx264", fps or 16, {"crf": CRF}, width=levels.shape[2], height=levels.shape[1])
        for frame in levels:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame[..., :3]), "rgb24")))
        video.mux(stream.encode())
    return file.getvalue(), ".mp4"


def write_new(folder: Path, stem: str, content: bytes, suffix: str) -> Path:
    """Write under `stem`, with a number added if that name is taken. Ctrl-C and SIGTERM wait until it is done."""
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    pending: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM)
    handlers = {stop: signal.signal(stop, lambda number, _: pending.append(number)) for stop in stops}
    partial = folder / f".{stem}.{os.getpid()}.partial"
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return partial.rename(next(path for name in names if not (path := folder / (name + suffix)).exists()))
    finally:
        partial.unlink(missing_ok=True)
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        for number in pending:
            signal.raise_signal(number)
