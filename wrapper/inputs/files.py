"""The files that go into a call: on the disk, or uploaded. Nothing here needs torch."""

import glob
import hashlib
import io
import mimetypes
import os
from pathlib import Path
from typing import IO

from ..errors import UsageError
from ..loading.digests import sha256_of

INPUT_ENDINGS = ("image", "images", "video", "mask")  # of the names of arguments that take files
CONTINUED = "continue_video"  # the input that a result begins with, and goes on from. No pipeline takes it.
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
_VIDEOS = (".mp4", ".mov", ".mkv", ".webm", ".avi")


class Upload(str):
    """A file that came with a request. The string is only its name in a record, and is never opened."""

    content: bytes
    is_trusted = False

    @staticmethod
    def from_disk(file: str) -> "Upload":
        """So that a file is hashed and decoded from the same bytes."""
        if isinstance(file, Upload):
            return file
        upload = _FromDisk(file)
        try:
            upload.content = Path(file).read_bytes()
        except OSError as error:
            raise UsageError(f"The input {file} cannot be read: {error.strerror}.") from None
        return upload

    @staticmethod
    def of(content: bytes, suffix: str) -> "Upload":
        upload = Upload(f"upload-{hashlib.sha256(content).hexdigest()[:12]}{suffix}")
        upload.content = content
        return upload


class _FromDisk(Upload):
    is_trusted = True


def open_input(file: str) -> IO[bytes]:
    return io.BytesIO(file.content) if isinstance(file, Upload) else open(file, "rb")


def digest_of(file: str) -> str:
    return sha256_of(open_input(file))


def is_video(argument: str, file: str) -> bool:
    return "video" in argument or (mimetypes.guess_type(file)[0] or "").startswith("video")


def is_still(file: str) -> bool:
    """Other kinds of picture may be animated."""
    return mimetypes.guess_type(file)[0] in ("image/png", "image/jpeg", "image/bmp", "image/tiff")


def files_in(argument: str, pattern: str) -> list[str]:
    """The pictures of a folder, or its videos, or the files that a glob matches. Hidden ones are left out."""
    if Path(pattern).is_dir():
        suffixes = _VIDEOS if "video" in argument else _PICTURES
        names = [name for name in os.listdir(pattern) if name[0] != "." and name.lower().endswith(suffixes)]
        files = [os.path.join(os.path.normpath(pattern), name) for name in names]
    else:
        files = glob.glob(os.path.expanduser(pattern), recursive=True)
    if not (files := sorted(filter(os.path.isfile, files))):
        raise UsageError(f"The input `{argument}` needs a file, and there is none at {pattern!r}.")
    return files
