"""NCCL's settings, and what to do when its first transfer fails. Nothing here needs torch."""

import os
import re
import shutil
from collections.abc import Iterator

# For the ranks of one machine. Otherwise both backends would listen on the network, and take anyone's bytes.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Without peer access, each of a communicator's two channels takes 9.6 MB of /dev/shm for each rank that sends to
# another. That holds for all-to-alls, which are all that we send. A ring collective would take as much again.
_SHARED_MEMORY_FOR_A_PEER = 2 * 9_633_792


def prepare() -> None:
    # Transfers in several communicators overlap, and could deadlock if NCCL launched them in any order.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def shared_memory_for(ranks: int) -> int:
    """The bytes of /dev/shm that one communicator may need."""
    return ranks * (ranks - 1) * _SHARED_MEMORY_FOR_A_PEER


def free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


def advice_for(error: str) -> str:
    """`error` is empty for a transfer that has stalled or arrived damaged."""
    return " ".join([*_causes(error), "NCCL_DEBUG=INFO shows which way NCCL took."])


def _causes(error: str) -> Iterator[str]:
    if re.search("/dev/shm|shared memory|No space left", error):
        yield (
            f"Without peer access NCCL needs /dev/shm, which has {free_shared_memory() >> 20} MB free: start the "
            "container with --shm-size=1g, or set NCCL_SHM_DISABLE=1, which is slower."
        )
    elif "peer access is not supported" in error and os.environ.get("NCCL_CUMEM_HOST_ENABLE") != "0":
        yield "This driver cannot share host memory in the way that NCCL tries first: set NCCL_CUMEM_HOST_ENABLE=0."
    elif "out of memory" in error:
        yield "A card has no room for NCCL's buffers: end what else runs on it."
    else:
        if os.environ.get("NCCL_P2P_DISABLE") != "1" and not re.search("socket|Connection", error):
            yield "Most often the IOMMU or PCIe's ACS blocks the peer access that cards claim: set NCCL_P2P_DISABLE=1."
        yield "Between nodes, name the same network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on each."
