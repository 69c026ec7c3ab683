"""Starting the processes of a pool's ranks. torchrun is not used: its rendezvous listens on every interface."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..devices.transport import ON_LOOPBACK
from ..processes import PARENT_VARIABLE, threads_for_each

INVITATION_VARIABLE = "DIT_WRAPPER_POOL"  # JSON: the pool's address, and the key that it asks for
DISMISSED = 3  # the exit status of a rank whose pool has ended with an error
_PATH_VARIABLE = "DIT_WRAPPER_PATH"
# Not multiprocessing's way, which would run the user's script again. What the user can import, the ranks can.
_PROGRAM = (
    f"import json, os, sys; sys.path[:] = json.loads(os.environ[{_PATH_VARIABLE!r}]); "
    "from dit_wrapper.pool.rank import main; main()"
)


@dataclass(frozen=True)
class Nodes:
    """torchrun's flags of the same names."""

    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int


def start(count: int, invitation: dict[str, Any] | None, nodes: Nodes | None) -> list[subprocess.Popen]:
    """This node's `count` ranks. They end when the calling thread does."""
    variables = {
        _PATH_VARIABLE: json.dumps([os.path.abspath(entry) for entry in sys.path]),
        PARENT_VARIABLE: os.getpid(),
        INVITATION_VARIABLE: json.dumps(invitation),
        "OMP_NUM_THREADS": threads_for_each(count),
        "LOG_LEVEL": os.environ.get("LOG_LEVEL", "error"),  # xfuser's
        "LOCAL_WORLD_SIZE": count,
    }
    if nodes is None:
        variables |= {"WORLD_SIZE": count, **ON_LOOPBACK}
    else:  # The pool hosts the store, as torchrun's agent would.
        meeting = {"MASTER_ADDR": nodes.master_addr, "MASTER_PORT": nodes.master_port}
        variables |= {"WORLD_SIZE": count * nodes.nnodes, "TORCHELASTIC_USE_AGENT_STORE": True, **meeting}

    def start_one(local_rank: int) -> subprocess.Popen:
        own = {**variables, "LOCAL_RANK": local_rank, "RANK": local_rank + (nodes.node_rank * count if nodes else 0)}
        environment = os.environ | {name: str(value) for name, value in own.items()}
        return subprocess.Popen([sys.executable, "-c", _PROGRAM], env=environment, start_new_session=True)

    return [start_one(local_rank) for local_rank in range(count)]


def end(processes: Sequence[subprocess.Popen], patience: float) -> None:
    """Wait `patience` seconds for them to end by themselves, and then kill them."""
    deadline = time.monotonic() + patience
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With what it has started, such as compilers.
    for process in processes:
        process.wait()  # New ranks need the cards' memory.


def follow(count: int, nodes: Nodes, may_restart: Callable[[], bool]) -> bool:
    """On a node that has no pool: keep ranks for the first node's. Returns whether that ended them without an error."""
    while True:
        processes = start(count, None, nodes)
        try:
            while all(process.poll() is None for process in processes):
                time.sleep(0.1)
        except BaseException:
            end(processes, 0)
            raise
        end(processes, 5)
        statuses = {process.returncode for process in processes}
        if 0 in statuses or DISMISSED in statuses or not may_restart():
            return 0 in statuses
        time.sleep(1)
