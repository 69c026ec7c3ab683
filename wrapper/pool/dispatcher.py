"""The thread that deals a pool's tasks to its ranks, and starts the ranks again when they are lost or out of step."""

import itertools
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from operator import methodcaller
from typing import Any

from ..costs import Hardware
from ..degrees import Degrees
from ..errors import ArgumentTypeError, FileChangedError, RankError, StateError
from . import wire
from .ranks import Ranks
from .tasks import Failure, Task, Unsendable, error_from, message_for
from .wire import Kind

_logger = logging.getLogger("wrapper")
_LAST_ANSWER_SECONDS = 10.0  # how long a failed task's other ranks are waited for, once they cannot be used again
_FAREWELL_SECONDS = 60.0  # how long other nodes are waited for, only to be told that there is no work


@dataclass(eq=False)
class _Run:
    task: Task
    ranks: range
    waiting: set[int]
    result: wire.Parts = ()
    failures: list[Failure] = field(default_factory=list)
    deadline: float = float("inf")
    knows_of_cancellation: bool = False


class Dispatcher:
    """Any thread may call its public methods. Tasks with no topic start in the order in which they came."""

    def __init__(self, new_ranks: Callable[[], Ranks], may_restart: bool = True) -> None:
        """The ranks start at once, and wait for `set_up`. Unless `may_restart`, their first fault is the end."""
        self.is_ready = False
        self.restarts = 0
        self._new_ranks, self.may_restart = new_ranks, may_restart
        self._replicas: list[range] = []  # from the fastest
        self._topics: dict[range, Hashable] = {}  # of each replica's last task
        self._is_set_up = False
        self._history: list[tuple[str, wire.Parts]] = []  # the lasting tasks, with their names
        self._process = os.getpid()
        self._queue: deque[Task] = deque()
        self._runs: list[_Run] = []
        self._fault: Exception | None = None  # for which the present ranks take no more tasks
        self._refusal: Exception | None = None  # what every task gets from now on
        self._is_closed, self._farewell, self._farewell_deadline = False, "", 0.0
        self._lock = threading.Condition()
        self._alarm, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread = threading.Thread(target=self._keep_ranks, name="dit-wrapper pool", daemon=True)
        self._thread.start()

    def measure_hardware(self, timeout: float) -> Hardware:
        """For before `set_up`."""
        return self.run_on_all(methodcaller("measure_hardware", timeout))

    def set_up(
        self, degrees: Degrees, settings: dict[str, Any], load: Callable[[Any], object], speeds: Sequence[float] = ()
    ) -> Any:
        """Form the groups and `load`, and return what that does. `settings` are `initialize`'s other arguments."""
        replicas = [
            range(first, first + degrees.replica_ranks) for first in range(0, degrees.ranks, degrees.replica_ranks)
        ]
        self._replicas = sorted(replicas, key=lambda ranks: -sum(speeds[ranks.start : ranks.stop]))
        for function in (methodcaller("initialize", asdict(degrees) | settings), load):
            result = self.submit(Task(message_for(function), is_for_all=True, is_lasting=True)).future.result()
        self._is_set_up = True
        return result

    def run_on_all(self, function: Callable[[Any], Any]) -> Any:
        """The first rank's result. It is not repeated after a restart."""
        return self.submit(Task(message_for(function), is_for_all=True)).future.result()

    def repeat_after_restarts(self, task: Task) -> None:
        """One for all that has ended well."""
        message = wire.on_disk(task.message)
        with self._lock:
            self._history = [item for item in self._history if not task.name or item[0] != task.name]
            self._history.append((task.name, message))

    @property
    def lasting_names(self) -> list[str]:
        return [name for name, _ in self._history if name]

    def forget(self, name: str) -> None:
        with self._lock:
            self._history = [item for item in self._history if item[0] != name]

    def submit(self, task: Task) -> Task:
        if os.getpid() != self._process:  # The lock may have been held as the process forked.
            raise StateError(
                "This pool belongs to the process from which this one was forked. Make the pool after the fork, "
                "and leave out gunicorn's --preload."
            )
        with self._lock:
            if self._is_closed:
                raise StateError("This pool is closed. Make another.")
            if self._refusal is not None:
                raise self._refusal
            self._queue.append(task)
            self._wake()
        return task

    def when_ready(self) -> Task:
        """Its future fails with the reason if the ranks cannot start."""
        return self.submit(Task(message_for(_nothing)))

    def cancel(self, task: Task) -> None:
        """A call that has begun stops after its present step."""
        if os.getpid() != self._process:
            return
        with self._lock:
            task.is_cancelled = True
            if task in self._queue:
                self._queue.remove(task)
                if task.future.running():  # It was waiting for the model to be loaded again.
                    task.future.set_exception(CancelledError())
            self._wake()
        task.future.cancel()

    def close(self, reason: str = "", hurry: bool = False) -> None:
        """Ranks that are not ours raise with `reason`, if there is one. Unless in a `hurry`, late ones hear it too."""
        if os.getpid() != self._process:
            return
        with self._lock:
            if not self._is_closed:
                self._farewell_deadline = 0 if hurry or self.may_restart else time.monotonic() + _FAREWELL_SECONDS
                self._is_closed, self._farewell = True, reason
            self._wake()
        if threading.current_thread() is not self._thread:  # The garbage collector may call this anywhere.
            self._thread.join()

    def _wake(self) -> None:
        self._lock.notify()
        with suppress(OSError):
            self._waker.send(b"!")

    def _keep_ranks(self) -> None:
        while not self._is_closed:
            ranks, self._fault, start_error = self._new_ranks(), None, None
            try:
                self._start(ranks)
                self._serve(ranks)
            except Exception as error:
                self._fault = start_error = error
            self.is_ready = False
            if self._fault is not None and not self._will_restart:
                self._refuse_until_closed(self._fault)
            if self._is_closed:
                ranks.dismiss(self._farewell)
            ranks.close(are_leaving=self._is_closed and self._fault is None and not self._runs)
            if start_error is not None:
                self._fail_all(start_error)
                with self._lock:  # Trying again at once would fail again. The next task may have more luck.
                    self._lock.wait_for(lambda: self._queue or self._is_closed)
            self.restarts += not self._is_closed
        self._fail_all(StateError("The pool was closed before this call had ended."))
        self._alarm.close()
        self._waker.close()

    @property
    def _will_restart(self) -> bool:
        return self.may_restart and self._is_set_up

    def _refuse_until_closed(self, error: Exception) -> None:
        with self._lock:
            self._refusal = error
        self._fail_all(error)
        with self._lock:
            self._lock.wait_for(lambda: self._is_closed)

    def _start(self, ranks: Ranks) -> None:
        ranks.wake_on(self._alarm)
        ranks.start(
            lambda: not self._is_closed or (not ranks.are_all_ours and time.monotonic() < self._farewell_deadline)
        )
        for name, message in list(self._history):
            task = Task(message, wants_result=False)
            if not self._is_closed:
                self._begin(task, range(ranks.count), ranks)
            while self._runs and not self._is_closed:
                self._listen(ranks)
            if task.future.done() and (error := task.future.exception()):
                if not name:
                    raise error
                raise StateError(
                    f"The ranks have started again, and could not repeat the apply {name!r}: {type(error).__name__}: "
                    f"{error}. Mend its cause, or call pool.forget({name!r}). The next call then tries again."
                ) from error
        self.is_ready = True

    def _serve(self, ranks: Ranks) -> None:
        """Once ranks are lost, the other replicas may still finish what they have."""
        while not self._is_closed and (self._runs or self._fault is None):
            if self._fault is None:
                self._deal(ranks)
            self._listen(ranks)

    def _deal(self, ranks: Ranks) -> None:
        while True:
            busy = {rank for run in self._runs for rank in run.ranks}
            free = [replica for replica in self._replicas or [range(ranks.count)] if replica.start not in busy]
            with self._lock:
                if not (self._queue and free) or (self._queue[0].is_for_all and busy):
                    return
                self._queue.remove(task := self._next_for(free[0]))
                self._topics[free[0]] = task.topic
            if _may_begin(task):
                self._begin(task, range(ranks.count) if task.is_for_all else free[0], ranks)

    def _next_for(self, replica: range) -> Task:
        """The first of its own topic, or else of one that no other replica has."""
        own, taken = self._topics.get(replica), self._topics.values()
        choices = itertools.takewhile(lambda task: task.topic is not None, self._queue)
        return min(choices, key=lambda task: (task.topic != own, task.topic in taken), default=self._queue[0])

    def _begin(self, task: Task, members: range, ranks: Ranks) -> None:
        task.begun_at = time.monotonic()
        self._runs.append(_Run(task, members, set(members)))
        for rank in members:
            ranks.send(rank, Kind.TASK, task.message)

    def _listen(self, ranks: Ranks) -> None:
        for rank, kind, content in ranks.receive():
            if kind is None:
                self._break(RankError(content), content)
            for run in (run for run in self._runs if rank in run.waiting or (kind is None and rank in run.ranks)):
                self._note(run, rank, kind, content)
        for run in self._runs[:]:
            if not run.waiting or time.monotonic() > run.deadline:
                self._finish(run)
            elif run.task.is_cancelled and not run.knows_of_cancellation:
                run.knows_of_cancellation = True
                for rank in run.waiting:
                    ranks.send(rank, Kind.CANCEL)

    def _note(self, run: _Run, rank: int, kind: Kind | None, content: Any) -> None:
        if kind is Kind.EVENT:
            return run.task.on_event(wire.unpack(content))
        run.waiting.discard(rank)
        if kind is None:
            outlook = " The pool starts the ranks again, and the next call will work." * self._will_restart
            error = RankError(content + outlook)
            run.failures.insert(0, Failure(rank, error, "", is_in_step=False))
            run.deadline = 0
        elif kind is Kind.FAILURE:
            run.failures.append(failure := wire.unpack(content))
            if not failure.is_in_step:
                run.deadline = min(run.deadline, time.monotonic() + _LAST_ANSWER_SECONDS)
        elif rank == run.ranks.start:
            run.result = content

    def _finish(self, run: _Run) -> None:
        self._runs.remove(run)
        task = run.task
        task.ended_at = time.monotonic()
        if run.failures:
            error = error_from(run.failures)
            name = type(error).__name__
            if isinstance(error, FileChangedError):
                self._break(error, str(error))
                if error.is_before_the_call and self._will_restart and task.wants_result:
                    with self._lock:
                        return self._queue.appendleft(task)
            elif not all(failure.is_in_step for failure in run.failures):
                self._break(error, f"The ranks are out of step after {name}.")
            elif task.is_lasting:  # Only new ranks are sure to have none of it, as those of a later restart will.
                self._break(error, f"A function has raised {name}, and what it had changed must be undone.")
            return task.future.set_exception(error)
        if task.is_lasting:
            self.repeat_after_restarts(task)
        try:
            result = wire.unpack(run.result)
        except Exception as error:
            result = Unsendable(str(error))
        if isinstance(result, Unsendable) and task.wants_result:
            message = f"It has run, but its result cannot be sent from the ranks: {result.reason}. Return plain data."
            return task.future.set_exception(ArgumentTypeError(message))
        task.future.set_result(result)

    def _break(self, error: Exception, reason: str) -> None:
        if self.is_ready and self._will_restart:
            _logger.warning("%s Starting the ranks again.", reason)
        self._fault, self.is_ready = self._fault or error, False

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            running, waiting = [run.task for run in self._runs], list(self._queue)
            self._runs, self._queue = [], deque()
        for task in running + [task for task in waiting if _may_begin(task)]:
            task.future.set_exception(error)


def _may_begin(task: Task) -> bool:
    return task.future.running() or task.future.set_running_or_notify_cancel()


def _nothing(worker: object) -> None:
    pass
