"""Ending a call on every rank of a replica when it fails on one.

A rank that fails reports to the rendezvous store, which works when the collectives are stuck. If all ranks fail at
the same point, the groups are still in step and the next call works. Otherwise the groups are cut, which frees the
ranks that wait in them, and every rank raises the first report.
"""

import json
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypedDict

import torch
import torch.distributed as dist

from wrapper.compat import collectives_started
from wrapper.errors import RankError

GRACE_SECONDS = 3.0  # how long a rank that has failed waits to hear from the others
_POLL_SECONDS = 0.5
_REMEDY = "Restart the ranks, or call wrapper.shutdown() and wrapper.initialize() on all of them."


class _Failure(TypedDict):
    error: str  # empty if the rank only lost a peer
    progress: dict[str, int]  # how many collectives it has started in each group during this call


class FaultMonitor:
    """Watches the calls of one mesh. Its caller lets in one thread at a time."""

    def __init__(self, cpu_group: dist.ProcessGroup, device_groups: Sequence[dist.ProcessGroup]) -> None:
        self.store = dist.PrefixStore("dit-wrapper", cpu_group.get_group_store())
        self.ranks = dist.get_process_group_ranks(cpu_group)
        self.groups = (cpu_group, *device_groups)  # every one in which this rank may wait for another
        self.calls = 0
        self.is_watching = False
        self.fault = ""  # why the groups were cut, once they have been

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self.is_watching:  # A call within a call.
            yield
            return
        if self.fault:
            raise RankError(f"The ranks are out of step since an earlier call. {self.fault} {_REMEDY}")
        self.calls += 1
        self.is_watching = True
        before = self._collective_counts()
        done = threading.Event()
        threading.Thread(target=self._listen, args=(done,), daemon=True).start()
        try:
            yield
            if self.fault:  # On NCCL, a collective that was cut short returns garbage.
                raise dist.DistError("The process groups were closed.")
        except BaseException as error:
            done.set()
            progress = {name: count - before[name] for name, count in self._collective_counts().items()}
            if self._settle(error, progress):
                raise
            raise RankError(f"{self.fault} {_REMEDY}") from error
        finally:
            done.set()
            self.is_watching = False

    def _listen(self, done: threading.Event) -> None:
        """NCCL does not notice that the other side has closed, so each rank has to cut its own groups."""
        with suppress(dist.DistError):  # The store's host has gone, and the collectives will find that out too.
            while not done.wait(_POLL_SECONDS):
                if self.store.check(["fault"]):
                    self.fault = self.store.get("fault").decode()
                    self._cut()
                    return

    def _settle(self, error: BaseException, progress: dict[str, int]) -> bool:
        """Report `error` and learn what went wrong. Returns whether it is this rank's own."""
        # gloo raises a plain RuntimeError when a peer is gone or late.
        is_lost_peer = isinstance(error, dist.DistError) or re.search("gloo/transport|pair closure", str(error))
        is_own = not (self.fault or is_lost_peer)
        if not is_own:
            self._cut()  # Ranks that wait for this one must be able to report too.
        try:
            failures = self._exchange(
                {"error": f"{type(error).__name__}: {error}" if is_own else "", "progress": progress}
            )
            if len(failures) == len(self.ranks) and _are_in_step(list(failures.values())):
                return True
            self.fault = self.store.compare_set("fault", "", self._explain(failures)).decode()
        except dist.DistError:
            self.fault = "A rank stopped answering, and the rendezvous store went with it: it was killed or stalled."
        self._cut()
        return is_own

    def _exchange(self, failure: _Failure) -> dict[int, _Failure]:
        keys = {rank: f"{self.calls}/{rank}" for rank in self.ranks}
        self.store.set(keys[dist.get_rank()], json.dumps(failure))
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and not (self.store.check([*keys.values()]) or self.store.check(["fault"])):
            time.sleep(0.01)
        return {rank: json.loads(self.store.get(key)) for rank, key in keys.items() if self.store.check([key])}

    def _explain(self, failures: dict[int, _Failure]) -> str:
        for rank, failure in failures.items():
            if failure["error"]:
                return f"Rank {rank} failed with {failure['error'].rstrip('.')}."
        if silent := [str(rank) for rank in self.ranks if rank not in failures]:
            return f"Rank {', '.join(silent)} stopped answering: it was killed, stalled, or did not make this call."
        return "The ranks timed out waiting for each other."

    def _collective_counts(self) -> dict[str, int]:
        return {group.group_name: collectives_started(group) for group in self.groups}

    def _cut(self) -> None:
        for group in self.groups:
            if dist.get_backend(group) != "gloo":
                group.abort()
                continue
            # gloo cannot abort, but closes all of a group's connections when a wait times out.
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, 1 << 30).wait(timedelta(milliseconds=1))


def _are_in_step(failures: list[_Failure]) -> bool:
    counts = {item for failure in failures for item in failure["progress"].items()}
    return all(failure["error"] for failure in failures) and len(counts) == len(dict(counts))
