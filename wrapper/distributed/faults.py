"""Ending a call on every rank of a replica when one fails, dies or does not come.

If all ranks fail at the same point, the groups are still in step and the next call works. Otherwise the groups are
aborted, which frees the ranks that wait in them, and every rank raises with the cause.
"""

import atexit
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypedDict

import torch.distributed as dist

from ..compat import collectives_started
from ..devices.out_of_memory import is_out_of_memory
from ..errors import RankError
from .aborts import abort_groups
from .heartbeats import BEAT_SECONDS, Heartbeats, Status, store_for_heartbeats

GRACE_SECONDS = 3.0  # how long a rank that has failed waits to hear from the others
_REMEDY = "Restart the ranks, or call wrapper.shutdown() and wrapper.initialize() on all of them."

_Progress = dict[str, int]  # how many collectives a rank has started in each group during a call


class _Failure(TypedDict):
    call: int
    error: str
    is_out_of_memory: bool
    progress: _Progress


class FaultMonitor:
    """Watches the calls of one mesh. Its caller lets in one thread at a time."""

    def __init__(
        self, cpu_group: dist.ProcessGroup, device_groups: Sequence[dist.ProcessGroup], timeout: float
    ) -> None:
        self.timeout = timeout  # for a rank that is alive. It must be shorter than NCCL's, which ends the process.
        self.fault = ""  # why the groups were aborted, once they have been
        # Whether that is what ended the last call: on every rank at the same point, or on the one that caused `fault`.
        self.ran_out_of_memory = False
        self._rank, self._ranks = dist.get_rank(), dist.get_process_group_ranks(cpu_group)
        self._groups = (cpu_group, *device_groups)  # every one in which this rank may wait for another
        self._backends = [dist.get_backend(group) for group in self._groups]
        self._calls = 0
        self._counts_before: _Progress | None = None  # None between calls
        self._last_progress: _Progress = {}
        self._failures: list[_Failure] = []
        self._is_aborted = False
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._heartbeats = Heartbeats(store_for_heartbeats(cpu_group), self._ranks, self._status)
        self._watchdog = threading.Thread(target=self._watch, name="dit-wrapper watchdog", daemon=True)
        self._watchdog.start()
        atexit.register(self.close)  # A thread that is within torch when Python ends would abort the process.

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        self._watchdog.join()
        self._heartbeats.stop()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._counts_before is not None:  # A call within a call.
            yield
            return
        if self.fault:
            raise RankError(f"The ranks are out of step since an earlier call. {self.fault} {_REMEDY}")
        with self._lock:
            self._calls, self._counts_before, self.ran_out_of_memory = self._calls + 1, self._counts(), False
        try:
            yield
            if self.fault:  # On NCCL, a collective that was cut short returns garbage.
                raise dist.DistError("The process groups were closed.")
        except BaseException as error:
            if not (self.fault or _is_lost_peer(error)):
                self._report(error)
                raise
            self._give_up(self.fault or self._explain(error))
            raise RankError(f"{self.fault} {_REMEDY}") from error
        finally:
            with self._lock:
                self._last_progress, self._counts_before = self._progress(), None

    def abort(self) -> None:
        """Close the groups, so that every wait in them ends, here and on the other ranks."""
        with self._lock:
            if self._is_aborted:
                return
            self._last_progress, self._is_aborted = self._progress(), True
            abort_groups(self._groups, self._backends)

    def _give_up(self, reason: str) -> None:
        self.fault = self.fault or reason
        causes = {rank: item for rank, item in self._reported_failures().items() if item["is_out_of_memory"]}
        self.ran_out_of_memory = any(_failure_text(*cause) == self.fault for cause in causes.items())
        self._heartbeats.hurry(0)
        self.abort()

    def _report(self, error: BaseException) -> None:
        """Tell the others of this rank's own error, and abort the groups unless all have failed at the same point."""
        text, ran_out = f"{type(error).__name__}: {error}", is_out_of_memory(error)
        own = _Failure(call=self._calls, error=text, is_out_of_memory=ran_out, progress=self._progress())
        self._failures = [*self._failures[-1:], own]  # A slow rank may still have to read the one before.
        for _ in self._listening():
            if len(self._reported_failures()) == len(self._ranks) or self._adopted_fault():
                break
        failures = list(self._reported_failures().values())
        counts = {item for failure in failures for item in failure["progress"].items()}
        is_in_step = len(failures) == len(self._ranks) and len(counts) == len(dict(counts))
        if not is_in_step or isinstance(error, dist.DistBackendError):  # That leaves its communicator broken.
            self._give_up(self._adopted_fault() or _failure_text(self._rank, own))
        else:
            self.ran_out_of_memory = all(failure["is_out_of_memory"] for failure in failures)

    def _explain(self, error: BaseException) -> str:
        """Why a wait in a collective has ended in `error`."""
        for _ in self._listening():
            if reason := self._adopted_fault() or self._dead_text(self._heartbeats.dead_ranks(GRACE_SECONDS / 2)):
                return reason
        for rank, failure in self._reported_failures().items():
            return _failure_text(rank, failure)
        if not self._heartbeats.is_current:
            return "A rank stopped answering, and the rendezvous store went with it: it was killed or frozen."
        if "Timed out" in str(error) and (reason := self._late_text(self._late_ranks())):
            return reason
        return f"The connection between the ranks was lost: {str(error).rstrip('.')}."

    def _listening(self) -> Iterator[None]:
        self._heartbeats.hurry(GRACE_SECONDS)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            yield
            time.sleep(0.002)

    def _watch(self) -> None:
        """NCCL notices neither a dead rank nor a closed group, so each rank has to find out and abort its own."""
        waiting_for: object = None
        waiting_since = time.monotonic()
        while not self._closed.wait(BEAT_SECONDS) and not self.fault:
            if self._counts_before is None:
                waiting_for = None
                continue
            statuses, late = self._heartbeats.statuses(), self._late_ranks()
            places = [(status["calls"], status["progress"]) for status in statuses.values()]
            situation = late, self._place(), places
            if situation != waiting_for or not self._heartbeats.is_current:
                waiting_for, waiting_since = situation, time.monotonic()
            is_overdue = time.monotonic() - waiting_since > self.timeout
            # A rank may well end once it has done its part.
            dead = [rank for rank in self._heartbeats.dead_ranks() if self._is_needed(statuses.get(rank))]
            if reason := self._adopted_fault() or self._dead_text(dead) or self._late_text(late if is_overdue else []):
                self._give_up(reason)

    def _status(self) -> Status:
        calls, progress = self._place()
        is_in_call = self._counts_before is not None
        return {
            "calls": calls,
            "progress": progress,
            "in call": is_in_call,
            "failures": self._failures,
            "fault": self.fault,
        }

    def _place(self) -> tuple[int, _Progress]:
        with self._lock:
            return self._calls, self._progress()

    def _progress(self) -> _Progress:
        before = self._counts_before
        if before is None or self._is_aborted:
            return self._last_progress
        return {name: count - before[name] for name, count in self._counts().items()}

    def _counts(self) -> _Progress:
        return {group.group_name: collectives_started(group) for group in self._groups}

    def _late_ranks(self) -> list[int]:
        """Those that have not yet started a collective that this rank has."""
        (calls, progress), statuses = self._place(), self._heartbeats.statuses()

        def is_late(status: Status | None) -> bool:
            if status is None or status["calls"] != calls:
                return status is None or status["calls"] < calls
            return any(count < progress.get(name, 0) for name, count in status["progress"].items())

        return [rank for rank in self._ranks if rank != self._rank and is_late(statuses.get(rank))]

    def _is_needed(self, status: Status | None) -> bool:
        return status is not None and (status["in call"] or status["calls"] < self._calls)

    def _adopted_fault(self) -> str:
        return next(filter(None, (status["fault"] for status in self._heartbeats.statuses().values())), "")

    def _reported_failures(self) -> dict[int, _Failure]:
        statuses = sorted(self._heartbeats.statuses().items())
        return {rank: item for rank, status in statuses for item in status["failures"] if item["call"] == self._calls}

    def _dead_text(self, ranks: list[int]) -> str:
        return f"Rank {', '.join(map(str, ranks))} stopped answering: it has ended, or is frozen." if ranks else ""

    def _late_text(self, ranks: list[int]) -> str:
        if not ranks:
            return ""
        status, within = self._heartbeats.statuses().get(ranks[0]), f"within the timeout of {self.timeout:g} s"
        if status is None or status["calls"] < self._calls:
            return f"Rank {ranks[0]} is alive, but has not made this call {within}."
        return f"Rank {ranks[0]} is alive and in this call, but has not gone on {within}."


def _is_lost_peer(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError when a peer is gone or late. NCCL's errors are this rank's own."""
    return isinstance(error, RuntimeError) and bool(re.search("gloo/transport|pair closure", str(error)))


def _failure_text(rank: int, failure: _Failure) -> str:
    return f"Rank {rank} failed with {failure['error'].rstrip('.')}."
