"""A piece of work for a pool's ranks, and what can come of it."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import ArgumentTypeError, RankError, RankTraceback
from . import wire


class Progress(NamedTuple):
    done: int
    total: int


class Unsendable(NamedTuple):
    """In place of the result of a task that has ended well."""

    reason: str


class Failure(NamedTuple):
    rank: int
    error: Exception | None  # None if the task was cancelled
    traceback: str
    is_in_step: bool  # whether the rank can take another task


@dataclass(eq=False)
class Task:
    """Its future and `on_event` are called on the dispatcher's thread, and must not keep it waiting."""

    message: wire.Parts
    is_for_all: bool = False  # or for one replica
    is_lasting: bool = False  # One for all that changes the ranks is repeated after a restart.
    name: str = ""  # by which a lasting one of the user's can be forgotten
    topic: Hashable = None  # One that has a topic may pass others, to reach the replica that has just had the same.
    wants_result: bool = True
    on_event: Callable[[Any], None] = lambda _: None
    future: Future[Any] = field(default_factory=Future)
    is_cancelled: bool = False
    made_at: float = field(default_factory=time.monotonic)
    begun_at: float = 0
    ended_at: float = 0


def message_for(function: Callable[[Any], object]) -> wire.Parts:
    try:
        return wire.pack(function, copy=True)
    except Exception as error:
        raise ArgumentTypeError(
            f"An argument, or something that a function refers to, cannot be sent to the ranks: {error}. "
            "Leave out open files, locks and the pool itself."
        ) from error


def error_from(failures: list[Failure]) -> Exception:
    """The first cause. The other ranks' RankErrors only say that there was one."""
    first = min(failures, key=lambda failure: (failure.error is None, isinstance(failure.error, RankError)))
    if first.error is None:
        return CancelledError()
    if first.traceback:
        first.error.__cause__ = RankTraceback(f"On rank {first.rank}:\n{first.traceback}")
    return first.error
