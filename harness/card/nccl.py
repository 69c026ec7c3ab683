"""NCCL for the simulated cards: a gloo backend that is registered for `cuda` alone. `collectives.h` has the rest."""

from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_extension = torch.ops.simulated_card


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def install():
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    dist.ProcessGroup.abort = _abort


def take_connections():
    """Each group's name and way of sending, "pairs" or "ring", that this process has used since it last asked. Each has
    buffers of its own, which lie in /dev/shm where the cards have no peer access."""
    return {tuple(connection.split()) for connection in _extension.take_connections()}


def _abort(group):
    """This rank's waits end. The others learn nothing."""
    if group.name() != "nccl":
        return
    _extension.abort(group.boxed())
    gloo = group._get_backend(torch.device("cuda"))
    for peer in set(range(group.size())) - {group.rank()}:  # A wait that runs out closes gloo's connections.
        with suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, 1 << 30).wait(timedelta(milliseconds=1))
