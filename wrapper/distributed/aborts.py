"""Aborting process groups, so that every wait in them ends.

gloo forgets a message that is on the wire when its connection closes, and its thread then waits out the group's whole
timeout. So we neither wait for that thread without looking up, nor destroy its group, which would join it.
"""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

_LOOK_UP_EVERY = timedelta(seconds=0.25)

_aborted_gloo_groups: list[dist.ProcessGroup] = []


def abort_groups(groups: Sequence[dist.ProcessGroup], backends: Sequence[str]) -> None:
    """gloo's first, which cannot block. Then all others at once, since one's abort may wait for another's."""
    others = [group for group, backend in zip(groups, backends, strict=True) if backend != "gloo"]
    for group in groups:
        if group not in others:
            _abort_gloo(group)
    aborts = [threading.Thread(target=group.abort) for group in others]
    for thread in aborts:
        thread.start()
    for thread in aborts:
        thread.join()


def wait_on_host(work: dist.Work, group: dist.ProcessGroup) -> None:
    """`work.wait()` for tensors on the CPU, which also ends if `group` is aborted."""
    while True:
        try:
            work.wait(_LOOK_UP_EVERY)
            return
        except RuntimeError:
            if work.is_completed():
                break
        if group in _aborted_gloo_groups:
            raise dist.DistError("The process groups were closed.")
    work.wait()  # It raises the work's own error, unless the work was done just as the time ran out.


def _abort_gloo(group: dist.ProcessGroup) -> None:
    _aborted_gloo_groups.append(group)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))  # Python empties the list when it ends.
    # gloo cannot abort, but closes all of a group's connections when a wait times out.
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, 1 << 30).wait(timedelta(milliseconds=1))
