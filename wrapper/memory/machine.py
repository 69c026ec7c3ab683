"""Measuring the room on the ranks' cards, and on the host."""

import math

import psutil
import torch

from ..distributed.cards import own_device
from ..distributed.mesh import Mesh
from ..errors import UsageError
from .choice import in_words


def limits_for(mesh: Mesh, asked: float | None, held: int = 0) -> list[float]:
    """Each rank's. With none asked for, it is what a card has free, and what we have `held` there."""
    card, own = own_device(), asked or math.inf
    if card.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(card)
        own = asked or free + held
        if asked:  # torch then raises at the limit, and the call steps down.
            torch.cuda.set_per_process_memory_fraction(min(1.0, (asked + torch.cuda.memory_reserved() - held) / total))
    return mesh.all_gather_object(own)


def check_host_has_room(size: int) -> None:
    """For weights that are cast or quantised. Those that are mapped from their files can always be read again."""
    if size > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise UsageError(
            f"This model's weights are not stored in the dtype in which they run, and once cast they need "
            f"{in_words(size)} of the host's memory, which has {in_words(total)}. Quantise the denoisers, or take a "
            "checkpoint that is stored in that dtype."
        )
