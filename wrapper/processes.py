"""What every process that we start needs. Nothing here needs torch."""

import ctypes
import os
import signal
import sys

PARENT_VARIABLE = "DIT_WRAPPER_PARENT_PID"
_PR_SET_PDEATHSIG = 1


def end_with_the_parent() -> None:
    """In a process that we have started: have the kernel end it when its parent ends, however that happens."""
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(parent):  # It has ended already.
            sys.exit(1)


def threads_for_each(ranks: int) -> str:
    """A value for OMP_NUM_THREADS."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, len(os.sched_getaffinity(0)) // ranks))
