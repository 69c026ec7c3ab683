"""Trying a group's first transfer, which on cards without working peer access may stall or arrive damaged."""

import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..compat import process_group_named
from ..devices.current import platform
from ..devices.host import Platform
from ..errors import StateError
from .aborts import abort_groups
from .collectives import Group
from .measuring import Gather

_LONGEST_SECONDS, _ABORT_SECONDS = 45.0, 10.0
_NUMBERS = 1 << 18  # for each rank. NCCL sends small messages another way.


class _Problem(NamedTuple):
    text: str
    advice: str = ""  # for an error, from the machine that had it
    is_stall: bool = False


def try_first_transfer(group: Group, gather: Gather) -> None:
    """Raises StateError on every rank that `gather` reaches, if the transfer goes wrong on any."""
    own, outcomes = platform(), list[_Problem | None]()

    def trade() -> None:
        try:
            with own.selected():
                outcomes.append(None if _arrives_whole(group, own) else _Problem("arrived damaged"))
        except RuntimeError as error:
            outcomes.append(_Problem(f"failed with {str(error).rstrip('.')}", own.advice_for_transfers(str(error))))

    gather(None)  # A rank that is merely late must not count as a stall.
    _run_for(_LONGEST_SECONDS, trade)
    outcome = outcomes[0] if outcomes else _Problem(f"did not end within {_LONGEST_SECONDS:g} s", is_stall=True)
    problems = {rank: problem for rank, problem in enumerate(gather(outcome)) if problem}
    if not problems:
        return
    rank = min(problems, key=lambda each: problems[each].is_stall)  # The others only wait for the rank that has failed.
    advice = problems[rank].advice or own.advice_for_transfers("")
    message = f"The first transfer between the ranks {problems[rank].text} (on the replica's rank {rank}). {advice}"
    process_group = process_group_named(group.name)  # type: ignore[arg-type]
    backend = dist.get_backend(process_group)
    if not _run_for(_ABORT_SECONDS, lambda: abort_groups([process_group], [backend])):
        print(message, file=sys.stderr, flush=True)
        os._exit(1)  # Any orderly end would wait for the card.
    raise StateError(message)


def _arrives_whole(group: Group, own: Platform) -> bool:
    def numbers(sender: int, receiver: int) -> torch.Tensor:
        first = (1 + sender * group.size + receiver) * 7919
        return torch.arange(first, first + _NUMBERS, dtype=torch.int32, device=own.device)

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
