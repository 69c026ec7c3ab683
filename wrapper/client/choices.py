"""What one call of a pool may choose beside the pipeline's own arguments. They are checked in the caller."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..cache.settings import Cache
from ..engine.request import split_expert
from ..errors import ArgumentTypeError, UsageError
from ..hub import commit_of

LoraNames = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Lora(NamedTuple):
    as_given: str
    name: str  # with a whole path, and perhaps its expert before that
    scale: float
    commit: str | None
    stamp: object  # An app may write each upload to the same path.


class Choices(NamedTuple):
    """None leaves the pipeline as it is."""

    loras: tuple[Lora, ...] | None
    scheduler: Any  # one, its class, or the name of one of diffusers'
    cache: Cache | bool | None  # False for none

    @staticmethod
    def taken_from(arguments: dict[str, Any], usual_loras: tuple[Lora, ...] | None) -> "Choices":
        lora, scale, scheduler, cache = (
            arguments.pop(name, None) for name in ("lora", "lora_scale", "scheduler", "cache")
        )
        if lora is None and scale is not None:
            raise UsageError("lora_scale needs a lora in the same call.")
        if not (cache is None or cache is False or isinstance(cache, Cache)):
            raise ArgumentTypeError(
                f"cache must be one such as wrapper.FirstBlockCache(), or False, not {cache!r:.60}."
            )
        return Choices(usual_loras if lora is None else checked_loras(lora, scale), scheduler, cache)


def checked_loras(lora: LoraNames, scale: float | Sequence[float] | None) -> tuple[Lora, ...]:
    given = [os.fspath(lora)] if isinstance(lora, str | os.PathLike) else [os.fspath(item) for item in lora]
    scales = scale if isinstance(scale, Sequence) else [1.0 if scale is None else scale] * len(given)
    if len(scales) != len(given):
        raise UsageError("Give one lora_scale, or one for each lora.")
    return tuple(map(_checked, given, map(float, scales)))


def _checked(given: str, scale: float) -> Lora:
    expert, source = split_expert(given)
    if commit := commit_of(source):
        return Lora(given, given, scale, commit, commit)
    status, path = os.stat(source), os.path.abspath(source)
    return Lora(given, f"{expert}:{path}" if expert else path, scale, None, (status.st_size, status.st_ctime_ns))
