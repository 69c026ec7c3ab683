"""Starting the processes of a pool's ranks, and how they find the pool.

On one machine they meet in a folder that only the user can enter. torchrun's own rendezvous would listen on every
interface, and it reads pickles. Across nodes there is no other way, so each node runs one of torchrun's agents.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from typing import Any

from ..processes import PARENT_VARIABLE, end_with_the_parent, threads_for_each

INVITATION_VARIABLE = "DIT_WRAPPER_POOL"  # JSON: the pool's address, and the token that it asks for
_PATH_VARIABLE = "DIT_WRAPPER_PATH"
# Not multiprocessing's way, which would run the user's script again. What the user can import, the ranks can.
_PROGRAM = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ[{variable!r}]); "
    "from dit_wrapper.pool.{module} import {function}; {function}(*sys.argv[1:])"
)


@dataclass(frozen=True)
class Nodes:
    """torchrun's flags of the same names."""

    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int


def start(count: int, folder: str, invitation: dict[str, Any] | None, nodes: Nodes | None) -> list[subprocess.Popen]:
    """This node's `count` ranks, or their agent. They end when the calling thread does."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    shared = {
        _PATH_VARIABLE: json.dumps([os.path.abspath(entry) for entry in sys.path]),
        PARENT_VARIABLE: str(os.getpid()),
        INVITATION_VARIABLE: json.dumps(invitation),
        "OMP_NUM_THREADS": threads_for_each(count),
        "LOG_LEVEL": os.environ.get("LOG_LEVEL", "error"),  # xfuser's
    }
    if nodes is None:
        shared |= {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        variables = [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        words = _words("rank", "main")
    else:
        flags = [f"--{name}={value}" for name, value in asdict(nodes).items()]
        variables, words = [shared], _words("launch", "run_agent", *flags, f"--nproc_per_node={count}")
    # It would warn that it cannot take over the signals, which are the caller's to keep.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    arguments, logs = dict.fromkeys(range(len(variables)), words), DefaultLogsSpecs(log_dir=folder)
    context: Any = start_processes("dit-wrapper", sys.executable, arguments, dict(enumerate(variables)), logs)
    return [handler.proc for handler in context.subprocess_handlers.values()]


def follow(count: int, nodes: Nodes) -> None:
    """On a node that has no pool: keep ranks ready for the first node's, until that ends them."""
    while True:
        with tempfile.TemporaryDirectory() as folder:
            (agent,) = start(count, folder, None, nodes)
            if agent.wait() == 0:
                return
        time.sleep(1)


def run_agent(*flags: str) -> None:
    end_with_the_parent()
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ[PARENT_VARIABLE] = str(os.getpid())
    logging.disable(logging.ERROR)  # The pool says what has happened.
    try:
        torchrun.run(torchrun.parse_args([*flags, "--no-python", sys.executable, *_words("rank", "main")]))
    except ChildFailedError:
        sys.exit(1)


def _words(module: str, function: str, *arguments: str) -> tuple[str, ...]:
    return "-c", _PROGRAM.format(variable=_PATH_VARIABLE, module=module, function=function), *arguments
