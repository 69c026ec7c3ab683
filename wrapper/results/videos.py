"""Writing an MP4 whose colours every player shows alike."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

CRF = "17"  # x264's measure of loss: this much is hard to see, and 0 is none
USUAL_FPS = 16
_BT709 = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}


def save_video(frames: np.ndarray | Sequence[Image.Image], path: str | os.PathLike[str], fps: int) -> None:
    """Write a pipeline's frames as the command does: H.264 in BT.709, tagged so, with the index at the front.

    Args:
        frames: Pictures, or an array (frames, rows, columns, 3) of bytes or of numbers from 0 to 1.
        path: Of the MP4.
        fps: The frames a second that the model was trained on.

    Example:
        >>> wrapper.save_video(pipe("A fox in the snow").frames[0], "fox.mp4", fps=16)
    """
    levels = np.asarray(frames)
    Path(path).write_bytes(
        encode_mp4(levels if levels.dtype == np.uint8 else (levels * 255).round().astype(np.uint8), fps)
    )


def encode_mp4(frames: np.ndarray, fps: int, *more: Any) -> bytes:
    """With the arguments of `write_mp4`."""
    with tempfile.NamedTemporaryFile() as file:
        write_mp4(Path(file.name), frames, fps, *more)
        return Path(file.name).read_bytes()


def write_mp4(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: int,
    comment: str = "",
    sound: np.ndarray | None = None,
    sampling_rate: int = 0,
    crf: int | None = None,
) -> None:
    """Each frame is bytes (rows, columns, channels), and `sound` is (channels, samples)."""
    first = next(frames := iter(frames))
    # To move the index, ffmpeg opens the file again by its name. It takes no whole path for an address.
    with av.open(os.path.abspath(path), "w", "mp4", options={"movflags": "+faststart"}) as video:
        video.metadata["comment"] = comment
        options = {"crf": CRF if crf is None else str(crf), **_BT709}
        stream = video.add_stream("libx264", fps, options, width=first.shape[1], height=first.shape[0])
        if sound is not None:
            layout = "mono" if len(sound) == 1 else "stereo"
            audio = video.add_stream("aac", sampling_rate, layout=layout)
            samples = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.clip(-1, 1)), "fltp", layout)
            samples.sample_rate, samples.pts = sampling_rate, 0
            video.mux([*audio.encode(samples), *audio.encode()])
        for levels in itertools.chain([first], frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(levels[..., :3]), "rgb24")
            video.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")))
        video.mux(stream.encode())
