"""The future of a pool's call, which can be cancelled while it runs, and awaited."""

import asyncio
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


class CallFuture(Future[Any]):
    """It counts as pending to its end, since Python cancels no future that is running.

    The user's functions run on a thread of its own, in order, so that a slow one holds up no other call.
    """

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self._stop = stop
        self._steps: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._has_thread, self._starting = False, threading.Lock()
        self.add_done_callback(CallFuture._after_the_end)

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()

    def later(self, step: Callable[[], object]) -> None:
        """Run this on the future's thread, unless it has ended. An error in it ends the call."""
        with self._starting:
            if self.done():
                return
            self._steps.put(step)
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._run_steps, name="dit-wrapper call", daemon=True).start()

    def _run_steps(self) -> None:
        while not self.done():
            try:
                self._steps.get()()
            except BaseException as error:
                with suppress(InvalidStateError):  # It has just been cancelled.
                    self.set_exception(error)

    def _after_the_end(self: Any) -> None:
        stop, self._stop = self._stop, None  # It refers to the call's arguments and result.
        stop()
        self._steps.put(lambda: None)
        if self.cancelled():
            self.set_running_or_notify_cancel()  # For `concurrent.futures.wait`.
