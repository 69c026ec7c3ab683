"""Following a call step by step, in any pipeline. Many take no callback, and modular ones never do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..distributed.mesh import Mesh


class Step(NamedTuple):
    """One that the scheduler has just made, on every rank of `mesh`."""

    done: int
    total: int
    mesh: Mesh
    scheduler: Any
    prediction: Any  # what the scheduler was given
    output: Any  # and what it returned, with the new latents first


Watcher = Callable[[Step], None]
current_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("current_watchers", default=())


@contextmanager
def watching_steps(*watchers: Watcher) -> Iterator[None]:
    """They take the place of any others, in the pipelines whose calls we have taken over."""
    token = current_watchers.set(watchers)
    try:
        yield
    finally:
        current_watchers.reset(token)
