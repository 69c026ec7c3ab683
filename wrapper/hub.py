"""Telling a hub id from a path, and finding what it stands for now. Nothing here needs torch."""

import functools
import os
import re

from .errors import UsageError

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")


def looks_like_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not source.endswith(WEIGHT_SUFFIXES)


def commit_of(source: str, revision: str | None = None) -> str | None:
    """The commit that a hub id names, or None for a path. With no connection, it is the one in the hub's cache.

    Raises:
        UsageError: It is neither.
    """
    if os.path.exists(source):
        return None
    if looks_like_hub_id(source) and (commit := _resolve(source, revision)):
        return commit
    where = "" if os.path.isabs(source) else f" in {os.getcwd()}"
    at = f" at the revision {revision}" if revision else ""
    raise UsageError(
        f"{source} is no file or folder{where}, and no model of that name{at} can be reached on the hub. "
        "Check its spelling or, for a private one, run `hf auth login`."
    )


@functools.cache  # A process keeps to one commit, so that ranks which start again load the same weights.
def _resolve(hub_id: str, revision: str | None) -> str | None:
    from huggingface_hub import resolve_revision

    try:
        return resolve_revision(hub_id, revision=revision).resolved
    except Exception:  # Each HTTP library has errors of its own for a missing connection.
        return None
