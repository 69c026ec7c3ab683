"""Ending a call on every rank of a replica when it fails on one.

A rank that fails reports to the rendezvous store, which works when the collectives are stuck. If all ranks fail at
the same point, the groups are still in step and the next call works. Otherwise the groups are cut, which frees the
ranks that wait in them, and every rank raises the first report.
"""

import json
import re
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wrapper.distributed.groups import Replica

GRACE_SECONDS = 3.0  # how long a rank that has failed waits to hear from the others
_POLL_SECONDS = 0.5
_REMEDY = "Restart the ranks, or call wrapper.shutdown() and wrapper.initialize() on all of them."


@contextmanager
def together(replica: Replica) -> Iterator[None]:
    """Run code that all ranks of `replica` run, so that none is left waiting for one that has raised."""
    group = replica.cpu_group
    watch = None if group is None else _watches.get(group) or _watches.setdefault(group, _Watch(group))
    if watch is None or watch.is_on:
        yield
        return
    if watch.fault:
        raise RuntimeError(f"The ranks are out of step since an earlier call. {watch.fault} {_REMEDY}")
    watch.calls, watch.is_on = watch.calls + 1, True
    before = _collective_counts(replica)
    done = threading.Event()
    threading.Thread(target=watch.listen, args=(replica, done), daemon=True).start()
    try:
        yield
        if watch.fault:  # On NCCL, a collective that was cut short returns garbage.
            raise dist.DistError("The process groups were closed.")
    except BaseException as error:
        done.set()
        progress = {name: count - before[name] for name, count in _collective_counts(replica).items()}
        if watch.settle(replica, error, progress):
            raise
        raise RuntimeError(f"{watch.fault} {_REMEDY}") from error
    finally:
        done.set()
        watch.is_on = False


class _Watch:
    def __init__(self, cpu_group: dist.ProcessGroup) -> None:
        self.store = dist.PrefixStore("dit-wrapper", cpu_group.get_group_store())
        self.ranks = dist.get_process_group_ranks(cpu_group)
        self.calls, self.is_on, self.fault = 0, False, ""

    def listen(self, replica: Replica, done: threading.Event) -> None:
        """NCCL does not notice that the other side has closed, so each rank has to cut its own groups."""
        with suppress(dist.DistError):  # The store's host has gone, and the collectives will find that out too.
            while not done.wait(_POLL_SECONDS):
                if self.store.check(["fault"]):
                    self.fault = self.store.get("fault").decode()
                    return _cut(replica)

    def settle(self, replica: Replica, error: BaseException, progress: dict[str, int]) -> bool:
        """Report `error` and learn what went wrong. Returns whether it is this rank's own."""
        # gloo raises a plain RuntimeError when a peer is gone or late.
        is_lost_peer = isinstance(error, dist.DistError) or re.search("gloo/transport|pair closure", str(error))
        is_own = not (self.fault or is_lost_peer)
        if not is_own:
            _cut(replica)  # Ranks that wait for this one must be able to report too.
        report = {"error": f"{type(error).__name__}: {error}" if is_own else "", "progress": progress}
        try:
            reports = self._exchange(report)
            if len(reports) == len(self.ranks) and _are_in_step(list(reports.values())):
                return True
            self.fault = self.store.compare_set("fault", "", self._explain(reports)).decode()
        except dist.DistError:
            self.fault = "A rank stopped answering, and the rendezvous store went with it: it was killed or stalled."
        _cut(replica)
        return is_own

    def _exchange(self, report: dict[str, Any]) -> dict[int, Any]:
        keys = {rank: f"{self.calls}/{rank}" for rank in self.ranks}
        self.store.set(keys[dist.get_rank()], json.dumps(report))
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and not (self.store.check([*keys.values()]) or self.store.check(["fault"])):
            time.sleep(0.01)
        return {rank: json.loads(self.store.get(key)) for rank, key in keys.items() if self.store.check([key])}

    def _explain(self, reports: dict[int, Any]) -> str:
        for rank, report in reports.items():
            if report["error"]:
                return f"Rank {rank} failed with {report['error'].rstrip('.')}."
        if silent := [str(rank) for rank in self.ranks if rank not in reports]:
            return f"Rank {', '.join(silent)} stopped answering: it was killed, stalled, or did not make this call."
        return "The ranks timed out waiting for each other."


_watches: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Watch]" = weakref.WeakKeyDictionary()


def _collective_counts(replica: Replica) -> dict[str, int]:
    groups: tuple[Any, ...] = replica.process_groups
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}


def _are_in_step(reports: list[Any]) -> bool:
    counts = {item for report in reports for item in report["progress"].items()}
    return all(report["error"] for report in reports) and len(counts) == len(dict(counts))


def _cut(replica: Replica) -> None:
    for group in replica.process_groups:
        if dist.get_backend(group) != "gloo":
            group.abort()
            continue
        # gloo cannot abort, but closes all of a group's connections when a wait times out.
        for peer in set(range(group.size())) - {group.rank()}:
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, 1 << 30).wait(timedelta(milliseconds=1))
