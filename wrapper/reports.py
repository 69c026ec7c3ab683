"""Telling the user how a call was divided, and where it took a slower way."""

import functools
import logging
from contextvars import ContextVar
from dataclasses import dataclass, field

_logger = logging.getLogger("wrapper")


@dataclass
class Report:
    """What one call did on this rank. `wrapper.describe` shows the last."""

    segments: dict[str, dict[str, tuple[int, int]]] = field(default_factory=dict)  # by model: all tokens, and ours
    exchanges: set[tuple[str, int]] = field(default_factory=set)  # each schedule, with the number of keys
    fallbacks: set[str] = field(default_factory=set)


current_report: ContextVar[Report | None] = ContextVar("current_report", default=None)


def note_segments(model: str, counts: dict[str, tuple[int, int]]) -> None:
    if (report := current_report.get()) is not None:
        report.segments[model] = counts


def note_exchange(exchange: str, keys: int) -> None:
    if (report := current_report.get()) is not None:
        report.exchanges.add((exchange, keys))


def note_fallback(message: str) -> None:
    """Say that something is still exact, but slower than it could be. A process logs each message once."""
    if (report := current_report.get()) is not None:
        report.fallbacks.add(message)
    _log_once(message)


@functools.cache
def _log_once(message: str) -> None:
    _logger.warning(message)
