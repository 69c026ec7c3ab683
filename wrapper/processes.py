"""What every process that we start needs. Nothing here needs torch."""

import atexit
import ctypes
import gc
import importlib
import ipaddress
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType

PARENT_VARIABLE = "DIT_WRAPPER_PARENT_PID"
_PR_SET_PDEATHSIG = 1


def end_with_the_parent() -> None:
    """In a process that we have started: have the kernel end it when its parent ends, however that happens."""
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(parent):  # It has ended already.
            sys.exit(1)


def stop_signals() -> list[signal.Signals]:
    """Closing the terminal counts as one, unless the process was started under nohup."""
    is_kept = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_kept else [signal.SIGHUP])]


def is_rank() -> bool:
    """Whether torchrun, or a launcher like it, has started this process."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def is_on_one_machine() -> bool:
    """Whether all ranks are. Of those that meet at a loopback address, none can be elsewhere."""
    ranks = os.environ.get("WORLD_SIZE", "1")
    return ranks in ("1", os.environ.get("LOCAL_WORLD_SIZE")) or is_loopback(os.environ.get("MASTER_ADDR", ""))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


def threads_for_each(ranks: int) -> str:
    """A value for OMP_NUM_THREADS."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, len(os.sched_getaffinity(0)) // ranks))


def import_quietly(module: str, verbose: bool = False) -> ModuleType:
    """One of this package's. Several libraries warn, as they are imported, of parts that we do not use."""
    name = f"{__package__}.{module}"
    logging.disable(logging.NOTSET if verbose else logging.WARNING)
    try:
        with nullcontext() if name in sys.modules else sparing_the_collector():
            return importlib.import_module(name)
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def sparing_the_collector() -> Iterator[None]:
    """Around imports. What they make lives for ever, and the garbage collector would search it again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Extensions report as leaked what is not freed at the end.
