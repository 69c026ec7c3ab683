"""How users name weights: by a path, a hub id, or one file of a repository. Nothing here needs torch."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .errors import CheckpointError, UsageError

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
EXPERTS = ("transformer", "transformer_2")  # for high and for low noise, in a model that has two
_HUB_FILE = re.compile(r"hf://(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>[^/]+))?/(?P<path>[^/].*)")


def looks_like_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not source.endswith(WEIGHT_SUFFIXES)


def is_hub_file(source: str) -> bool:
    return bool(_HUB_FILE.fullmatch(source))


def is_file(source: str) -> bool:
    """Here or on the hub."""
    return is_hub_file(source) or os.path.isfile(source)


def local_file(source: str, commit: str | None = None) -> Path:
    """For one that `is_file`. One on the hub is downloaded, unless it is in the cache."""
    if not (found := _HUB_FILE.fullmatch(source)):
        return Path(source)
    from huggingface_hub import hf_hub_download

    revision = commit or commit_of(source)
    try:
        return Path(hf_hub_download(found["repository"], found["path"], revision=revision))
    except Exception as error:  # Each HTTP library has errors of its own for a missing connection.
        raise CheckpointError(
            f"{source} is not in the cache, and cannot be downloaded ({type(error).__name__}). Check its spelling, "
            "and the connection."
        ) from error


def commit_of(source: str, revision: str | None = None) -> str | None:
    """The commit that a name on the hub stands for, or None for a path. With no connection, it is the cache's.

    Raises:
        UsageError: It is neither.
    """
    if os.path.exists(source):
        return None
    if found := _HUB_FILE.fullmatch(source):
        hub_id, revision = found["repository"], found["revision"]
    else:
        hub_id = source if looks_like_hub_id(source) else ""
    try:
        return _resolve(hub_id, revision)
    except LookupError:
        where = "" if os.path.isabs(source) else f" in {os.getcwd()}"
        at = f" at the revision {revision}" if revision else ""
        raise UsageError(
            f"{source} is no file or folder{where}, and no model of that name{at} can be reached on the hub. "
            "Check its spelling or, for a private one, run `hf auth login`."
        ) from None


def split_expert(lora: str) -> tuple[str | None, str]:
    """The expert that a LoRA is for, or None if it is for the whole model, and its source."""
    expert, _, source = lora.partition(":")
    return (expert, source) if expert in EXPERTS and source and not os.path.exists(lora) else (None, lora)


def checked_loras(lora: Any, scale: float | Sequence[float] | None) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """From one or several of each, as a function's arguments give them."""
    loras = tuple(os.fspath(one) for one in ([lora] if isinstance(lora, str | os.PathLike) else lora))
    scales = () if scale is None else scale if isinstance(scale, Sequence) else [scale] * len(loras)
    if scale is not None and len(scales) != len(loras):
        raise UsageError("Give one lora_scale, or one for each lora.", setting="lora_scale")
    return loras, tuple(map(float, scales))


@functools.cache  # A process keeps to one commit, so that ranks which start again load the same weights.
def _resolve(hub_id: str, revision: str | None) -> str:
    """A failure raises, so that it is not kept."""
    if not hub_id:
        raise LookupError
    from huggingface_hub import resolve_revision

    try:
        return resolve_revision(hub_id, revision=revision).resolved
    except Exception as error:  # Each HTTP library has errors of its own for a missing connection.
        raise LookupError from error
