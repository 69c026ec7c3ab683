"""Starting this node's ranks through torchrun."""

import json
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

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
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    logging.disable(logging.ERROR)
    try:
        torchrun.run(torchrun.parse_args([*meeting, f"--nproc_per_node={count}", "-m", "wrapper.cli"]))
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
