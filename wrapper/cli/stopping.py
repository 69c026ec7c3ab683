"""Ctrl-C, SIGTERM and SIGHUP, as an exception that lets a run say what it has finished."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ..processes import stop_signals


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    def stop(number: int, _: object) -> None:
        ignore_stops()
        raise Stopped(number)

    handlers = {number: signal.signal(number, stop) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def ignore_stops() -> None:
    """For a run that is ending already. torchrun signals every rank as soon as one has ended."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
