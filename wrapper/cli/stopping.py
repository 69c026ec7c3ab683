"""Last words of a rank that is told to stop."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .folder import writing

_STOPS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def before_stopping(farewell: Callable[[], object]) -> Iterator[None]:
    """Ctrl-C and SIGTERM wait for a file that is being written, and for `farewell`. Then they end the process.

    That takes a thread, because Python's own handlers would wait for a collective to return.
    """
    listening, ringing = socket.socketpair()
    ringing.setblocking(False)

    def listen() -> None:
        while numbers := listening.recv(1):
            if numbers[0] in _STOPS:
                try:
                    writing.acquire()
                    farewell()
                finally:
                    os._exit(128 + numbers[0])

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    earlier = signal.set_wakeup_fd(ringing.fileno())
    handlers = {stop: signal.signal(stop, lambda *_: None) for stop in _STOPS}
    try:
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        signal.set_wakeup_fd(earlier)
        ringing.close()
        thread.join()
        listening.close()
