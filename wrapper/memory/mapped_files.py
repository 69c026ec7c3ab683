"""Noticing that a file from which a model maps its weights has been written over. The mapping would follow it."""

from collections.abc import Iterable
from pathlib import Path

from torch import nn

from ..errors import FileChangedError

_FILES = "_mapped_files"  # of a model: each file, with its stamp


def stamp_of(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def note_files(model: nn.Module, stamps: dict[Path, tuple[int, int, int]]) -> None:
    vars(model)[_FILES] = {file.resolve(): stamp for file, stamp in stamps.items()}


def written_files(models: Iterable[nn.Module]) -> list[Path]:
    """One that was deleted, or replaced by another, stays mapped as it was."""
    return [
        file
        for model in models
        for file, then in vars(model).get(_FILES, {}).items()
        if file.exists() and (now := stamp_of(file)) != then and now[0] == then[0]
    ]


def check_files_are_unchanged(models: Iterable[nn.Module]) -> None:
    for file in written_files(models):
        raise FileChangedError(f"{file} has been written over, and the model reads from it. Load the model again.")


def vouch_for(file: Path, stamp: tuple[int, int, int], models: Iterable[nn.Module]) -> None:
    """With this stamp, the file has the bytes that it had."""
    for stamps in (vars(model).get(_FILES, {}) for model in models):
        if file in stamps and stamps[file][0] == stamp[0]:
            stamps[file] = stamp
