"""The pictures and videos that come with a request, checked against the server's limits."""

import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import av
from PIL import Image

from ..errors import UsageError
from ..inputs.files import Upload
from ..inputs.pictures import clear_part, read_picture
from ..inputs.videos import frames_of
from .config import ServerConfig
from .refusals import Refusal, invalid

MOST_PIXELS = 50_000_000  # in all pictures of a request
_FORMATS = ("PNG", "JPEG", "WEBP")


class Uploads:
    def __init__(self, contents: Mapping[str, Sequence[bytes]], config: ServerConfig) -> None:
        self.inputs: dict[str, tuple[str, ...]] = {}
        self.clear_part: Upload | None = None  # of a single picture, as a mask
        self._config, self._pixels = config, [0]
        for name, files in contents.items():
            try:
                self.inputs[name] = tuple(
                    self._video(name, file) if name.endswith("video") else self._picture(name, file, len(files) == 1)
                    for file in files
                )
            except Image.DecompressionBombError:
                raise _too_many_pixels() from None
            except (OSError, SyntaxError, ValueError, IndexError, av.FFmpegError):
                raise invalid(f"The {name} is not a whole PNG, JPEG, WebP or, for a video, MP4 file.", name) from None

    @property
    def most_pixels(self) -> int:
        """Of the largest picture or frame."""
        return max(self._pixels)

    def _picture(self, name: str, content: bytes, is_alone: bool) -> Upload:
        header = Image.open(io.BytesIO(content), formats=_FORMATS)
        self._pixels.append(header.width * header.height)
        if sum(self._pixels) > MOST_PIXELS:
            raise _too_many_pixels()
        mask = None
        if clear := clear_part(
            read_picture(io.BytesIO(content))
        ):  # OpenAI's masks are clear where diffusers' are white.
            clear.save(file := io.BytesIO(), "png")
            mask = Upload.of(file.getvalue(), ".png")
        if name == "image" and is_alone:
            self.clear_part = mask
        return mask if mask and name == "mask_image" else Upload.of(content, f".{(header.format or '').lower()}")

    def _video(self, name: str, content: bytes) -> Upload:
        upload, count, config = Upload.of(content, ".mp4"), 0, self._config
        with av.open(io.BytesIO(content), "r", "mp4") as video:
            # What it says, and then what it has.
            sizes: Iterable[Any] = itertools.chain([video.streams.video[0].codec_context], frames_of(upload))
            for count, size in enumerate(sizes):
                if size.width * size.height > config.max_pixels or count > config.max_frames:
                    limits = f"{config.max_frames:,} frames of {config.max_pixels:,} pixels"
                    field = "input_reference" if name == "video" else name
                    raise Refusal(413, f"A video may have {limits}. Send a smaller one.", "too_large", field)
                self._pixels.append(size.width * size.height)
        if not count:
            raise UsageError("It has no frames.")
        return upload


def _too_many_pixels() -> Refusal:
    return Refusal(413, f"A request's pictures may have {MOST_PIXELS:,} pixels in all.", "too_large", "image")
