"""Reading a video's frames as a player shows them."""

from collections.abc import Iterator

import av
from PIL import Image

from .files import Upload, open_input

_UNTAGGED = 2  # ffmpeg's number for a colour space that the file does not state


def frames_of(file: str) -> Iterator[av.VideoFrame]:
    # ffmpeg would take some names for addresses, and an upload that is a playlist would name more.
    container = "mp4" if isinstance(file, Upload) and not file.is_trusted else None
    with open_input(file) as opened, av.open(opened, "r", container) as video:
        yield from video.decode(video=0)


def as_shown(frame: av.VideoFrame) -> Image.Image:
    """Phones store an upright video on its side. Players take one in HD for BT.709, unless it says otherwise."""
    is_hd = frame.width >= 1280 or frame.height >= 720
    assumed = "ITU709" if frame.colorspace == _UNTAGGED and is_hd else None
    picture = Image.fromarray(frame.to_ndarray(format="rgb24", src_colorspace=assumed))
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
