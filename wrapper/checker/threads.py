"""Ranks that are threads of one process. Only one runs at a time, and they take turns at each transfer."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..costs import Exchange
from ..degrees import Degrees
from ..distributed.collectives import STAY, Group, Route, Transfer
from ..distributed.mesh import Grid, Mesh
from ..errors import PlanError

_Result = TypeVar("_Result")
_OUT_OF_STEP = "The ranks make different transfers, so a rule or the model decides from a rank's own tokens."


class _Mailroom:
    """Holds what each rank has sent to each other, in order."""

    def __init__(self, size: int) -> None:
        self.turn = threading.Condition()
        self._mail: dict[tuple[int, int], list[Tensor]] = {(i, j): [] for i in range(size) for j in range(size)}
        self._running, self._awaited = set(range(size)), dict[int, tuple[int, int]]()
        self.own = threading.local()

    def trade(self, tensor: Tensor, send: list[int], receive: list[int]) -> Tensor:
        rank = self.own.rank
        for peer, part in enumerate(tensor.split(send)):
            if len(part):
                self._mail[rank, peer].append(part.clone())
        parts = [self._take((peer, rank), (rows, *tensor.shape[1:])) for peer, rows in enumerate(receive) if rows]
        return torch.cat([tensor[:0], *parts])

    def leave(self) -> None:
        self._running.remove(self.own.rank)
        self.turn.notify_all()

    def _take(self, box: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
        self._awaited[self.own.rank] = box
        self.turn.notify_all()
        self.turn.wait_for(lambda: self._mail[box] or self._are_all_stuck())
        del self._awaited[self.own.rank]
        if not self._mail[box] or self._mail[box][0].shape != shape:
            raise _LeftWaitingError(_OUT_OF_STEP)
        return self._mail[box].pop(0)

    def _are_all_stuck(self) -> bool:
        return all(rank in self._awaited and not self._mail[self._awaited[rank]] for rank in self._running)


class _LeftWaitingError(PlanError):
    """Usually because another rank has raised."""


@dataclass(frozen=True)
class _ThreadRoute(Route):
    mailroom: _Mailroom

    def _launch(self, tensor: Tensor, options: Any) -> Transfer:
        return Transfer(self.mailroom.trade(tensor, self.send, self.receive))


@dataclass(frozen=True)
class _ThreadGroup(Group):
    mailroom: _Mailroom = field(compare=False)

    def route(self, send: Any, receive: Any) -> Route:
        route = super().route(send, receive)
        return STAY if route is STAY else _ThreadRoute(self.name, route.send, route.receive, self.mailroom)


def on_threads(degrees: Degrees, exchange: Exchange, function: Callable[[Mesh], _Result]) -> list[_Result]:
    """Each rank's result of `function`, which gets that rank's mesh."""
    size, mailroom = degrees.ranks, _Mailroom(degrees.ranks)

    def run(rank: int) -> _Result:
        ranks = _ThreadGroup("threads", size, tuple(range(size)), rank, mailroom)
        row = degrees.ulysses_degree
        grid = Grid(ranks, ranks.neighbours(row), ranks.every(row), exchange=exchange)
        mailroom.own.rank = rank
        with mailroom.turn, torch.no_grad():
            try:
                return function(Mesh(degrees, grid, grid, ranks.neighbours(1)))
            finally:
                mailroom.leave()

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run, rank) for rank in range(size)]
    causes_first = sorted(futures, key=lambda future: isinstance(future.exception(), _LeftWaitingError))
    for future in causes_first:
        future.result()
    return [future.result() for future in futures]
