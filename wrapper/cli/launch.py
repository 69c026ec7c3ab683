"""Starting this node's ranks through torchrun."""

import json
import logging
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

import psutil

from ..processes import PARENT_VARIABLE

# The ranks get their arguments here. On its command line, torchrun would expand "$$" and "${local_rank}" in a prompt.
ARGUMENTS_VARIABLE = "DIT_WRAPPER_ARGUMENTS"


def is_rank() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def start_ranks(options: Namespace, words: Sequence[str]) -> int:
    """Returns the exit status. A rank that fails has already said why."""
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    count = options.nproc_per_node or torch.cuda.device_count() or 1
    flags = {name: getattr(options, name) for name in ("nnodes", "node_rank", "master_addr", "master_port")}
    # Alone, take a free port, so that several commands can share a machine.
    is_alone = options.nnodes == 1 and options.master_port is None
    meeting = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    meeting = ["--standalone", "--local_addr=127.0.0.1"] if is_alone else meeting
    os.environ[ARGUMENTS_VARIABLE] = json.dumps(words)
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    threading.Thread(target=_wake_frozen_ranks, daemon=True).start()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    logging.disable(logging.ERROR)
    try:
        torchrun.run(torchrun.parse_args([*meeting, f"--nproc_per_node={count}", "-m", "dit_wrapper"]))
    except SignalException as stop:
        print("\ndit-wrapper: Stopped. Finished results are kept, and the same command goes on.", file=sys.stderr)
        return 128 + stop.sigval
    except ChildFailedError as error:
        for failure in error.failures.values():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # torchrun ends the others with that.
                name = signal.Signals(-failure.exitcode).name
                print(f"dit-wrapper: Local rank {failure.local_rank} was ended by {name}.", file=sys.stderr)
        return 1
    return 0


def _wake_frozen_ranks() -> None:
    """Once one rank has ended, torchrun ends the others. A frozen one could not, and would be waited for."""
    ranks: set[psutil.Process] = set()
    while ranks <= (running := set(psutil.Process().children())):
        ranks = {child for child in running if _is_rank_process(child)}
        time.sleep(0.5)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.resume()


def _is_rank_process(process: psutil.Process) -> bool:
    try:
        return "dit_wrapper" in process.cmdline()
    except psutil.NoSuchProcess:  # It has just ended.
        return True
