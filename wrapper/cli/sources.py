"""The files, folders and hub ids that the command is given. Nothing here needs torch."""

import glob
import hashlib
import io
import mimetypes
import os
import re
from pathlib import Path
from typing import IO

from ..errors import UsageError

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif")
_VIDEOS = (".mp4", ".mov", ".mkv", ".webm", ".avi")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".ckpt", ".gguf")


class Upload(str):
    """A file that came with a request. The string is only its name in a record, and is never opened."""

    content: bytes

    @staticmethod
    def of(content: bytes, suffix: str) -> "Upload":
        upload = Upload(f"upload-{hashlib.sha256(content).hexdigest()[:12]}{suffix}")
        upload.content = content
        return upload


def open_input(file: str) -> IO[bytes]:
    return io.BytesIO(file.content) if isinstance(file, Upload) else open(file, "rb")


def is_video(argument: str, file: str) -> bool:
    return "video" in argument or (mimetypes.guess_type(file)[0] or "").startswith("video")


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


def looks_like_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not source.endswith(_WEIGHTS)


def check_weights_exist(what: str, source: str) -> None:
    """Loading would find out only after the model has loaded."""
    if os.path.exists(source) or (looks_like_hub_id(source) and _is_on_the_hub(source)):
        return
    raise UsageError(
        f"{what} {source} is no file or folder, and no model of that name can be reached on the hub. "
        "Check its spelling or, for a private one, run `hf auth login`."
    )


def _is_on_the_hub(name: str) -> bool:
    from huggingface_hub import constants, repo_exists

    if Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").is_dir():
        return True
    try:
        return repo_exists(name)
    except Exception:  # No connection, or offline by choice. Each HTTP library has errors of its own for that.
        return False
