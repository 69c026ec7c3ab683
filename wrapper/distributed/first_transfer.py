"""Trying a group's first transfer, which on cards without working peer access may stall or arrive damaged."""

import os
import shutil
import sys
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..compat import process_group_named
from ..errors import StateError
from .aborts import abort_groups
from .collectives import Group
from .measuring import Gather

_LONGEST_SECONDS, _ABORT_SECONDS = 45.0, 10.0
_NUMBERS = 1 << 18  # for each rank. NCCL sends small messages another way.
_ENOUGH_SHARED_MEMORY = 1 << 30


def try_first_transfer(group: Group, device: torch.device, gather: Gather) -> None:
    """Raises StateError on every rank that `gather` reaches, if the transfer goes wrong on any."""
    outcomes: list[str] = []

    def trade() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            outcomes.append("" if _arrives_whole(group, device) else "arrived damaged")
        except RuntimeError as error:
            outcomes.append(f"failed with {str(error).rstrip('.')}")

    gather(None)  # A rank that is merely late must not count as a stall.
    _run_for(_LONGEST_SECONDS, trade)
    problems = gather(outcomes[0] if outcomes else f"did not end within {_LONGEST_SECONDS:g} s")
    if not any(problems):
        return
    rank, problem = min(enumerate(problems), key=lambda item: (not item[1], item[1].startswith("did not")))
    message = f"The first transfer between the ranks {problem} (on the replica's rank {rank}). {_advice(device)}"
    process_group = process_group_named(group.name)  # type: ignore[arg-type]
    backend = dist.get_backend(process_group)
    if not _run_for(_ABORT_SECONDS, lambda: abort_groups([process_group], [backend])):
        print(message, file=sys.stderr, flush=True)
        os._exit(1)  # Any orderly end would wait for the card.
    raise StateError(message)


def _arrives_whole(group: Group, device: torch.device) -> bool:
    def numbers(sender: int, receiver: int) -> torch.Tensor:
        return torch.arange(_NUMBERS, dtype=torch.int32, device=device) + (1 + sender * group.size + receiver) * 7919

    peers = range(group.size)
    arrived = group.route([1] * group.size, [1] * group.size).run(
        torch.stack([numbers(group.rank, to) for to in peers])
    )
    return torch.equal(arrived, torch.stack([numbers(sender, group.rank) for sender in peers]))


def _run_for(seconds: float, function: Callable[[], None]) -> bool:
    """Whether it has ended by then. Nothing can stop it."""
    thread = threading.Thread(target=function, name="dit-wrapper first transfer", daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def _advice(device: torch.device) -> str:
    network = "Between nodes, name the same network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on each."
    if device.type != "cuda":
        return network
    causes = []
    if os.environ.get("NCCL_P2P_DISABLE") != "1":
        causes.append(
            "Most often the cards claim peer access, and the IOMMU or PCIe's ACS blocks it: set NCCL_P2P_DISABLE=1."
        )
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    if free < _ENOUGH_SHARED_MEMORY and os.environ.get("NCCL_SHM_DISABLE") != "1":
        causes.append(
            f"Without peer access NCCL may need /dev/shm, which has {free >> 20} MB free: start the container with "
            "--shm-size=1g, or set NCCL_SHM_DISABLE=1, which is slower."
        )
    return " ".join([*causes, network, "NCCL_DEBUG=INFO shows which way NCCL took."])
