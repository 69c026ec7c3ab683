"""Giving each rank a card of its own."""

import os

import torch
import torch.distributed as dist

from ..errors import StateError, UsageError


def claim_device() -> torch.device:
    """This rank's card, which becomes torch's current one, or the CPU if there is none."""
    cards = torch.cuda.device_count()
    if not torch.cuda.is_available():
        if cards:
            raise StateError(
                f"torch sees {cards} GPUs but cannot use them, most often because the driver is too old for its CUDA "
                f"{torch.version.cuda}. Upgrade the driver, or install a torch that is built for an older CUDA. "
                "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
            )
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % cards)
    torch.cuda.set_device(device)
    return device


def refuse_shared_cards(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    """NCCL cannot run two ranks on one card. Counting would not do: a launcher may show each rank only its own."""
    store.set(f"card/{rank}", str(torch.cuda.get_device_properties(device).uuid))
    cards = len(set(store.multi_get([f"card/{other}" for other in range(size)])))
    if cards < size:
        raise UsageError(f"{size} ranks were started on only {cards} GPUs. Lower --nproc_per_node.")


def own_device() -> torch.device:
    """The card that `initialize` or xfuser has given this rank."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
