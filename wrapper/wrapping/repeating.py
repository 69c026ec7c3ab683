"""Repeating a call that has run out of memory, on all ranks, once a feature has made room."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from ..devices.current import platform
from ..devices.out_of_memory import is_out_of_memory
from ..distributed.mesh import ALONE, Mesh
from ..distributed.world import can_restart, restart
from ..reports import note_fallback
from ..runtime.features import Feature

_Result = TypeVar("_Result")


@dataclass
class _Attempt:
    """Of the pipeline's call that is under way. What fails outside one is never repeated."""

    features: Sequence[Feature] = ()
    mesh: Mesh = ALONE


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def repeating(run: Callable[[], _Result]) -> _Result:
    """`run` must hold the outermost collective call, where the ranks learn of each other's errors."""
    if _attempt.get() is not None:
        return run()
    while True:
        with only_once() as attempt:
            try:
                return run()
            except Exception as error:
                if not (_all_ranks_ran_out(error, attempt.mesh) and any(item.make_room() for item in attempt.features)):
                    raise
        gc.collect()  # The error's frames held tensors.
        platform().empty_cache()
        if attempt.mesh.monitor is not None and attempt.mesh.monitor.fault:
            restart()
        note_fallback("A call ran out of memory, so the ranks keep less on their cards and make it again.")


@contextmanager
def only_once() -> Iterator[_Attempt]:
    """For code that does more than call a pipeline, and must not run twice."""
    token = _attempt.set(attempt := _Attempt())
    try:
        yield attempt
    finally:
        _attempt.reset(token)


@contextmanager
def noting_call(features: Sequence[Feature], mesh: Mesh) -> Iterator[None]:
    attempt = _attempt.get() or _Attempt()
    outer, attempt.features, attempt.mesh = (attempt.features, attempt.mesh), features, mesh
    yield  # An error leaves them for `repeating`.
    attempt.features, attempt.mesh = outer


def _all_ranks_ran_out(error: Exception, mesh: Mesh) -> bool:
    """Or one did, and the others were stopped for it. Every rank comes to the same answer."""
    if mesh.monitor is None:
        return is_out_of_memory(error)
    return mesh.monitor.ran_out_of_memory and (not mesh.monitor.fault or can_restart())
