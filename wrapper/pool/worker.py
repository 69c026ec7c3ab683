"""A rank's side of the pool: it runs tasks, one at a time, and says how each has ended."""

import gc
import json
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch

from ..costs import Hardware
from ..devices.current import platform
from ..distributed.mesh import current_mesh, is_initialized
from ..distributed.world import World, initialize, measure_hardware, meet_in_file, meeting_store, shutdown
from ..errors import RankError
from ..runtime.watching import Step
from ..wrapping.repeating import repeating
from . import wire
from .tasks import Failure, Progress, Unsendable
from .wire import Channel, Kind

_INVITATION_KEY = "dit-wrapper/pool"


def work(invitation: dict[str, Any] | None = None) -> None:
    """Be a rank of a pool until it ends. Only the first rank needs the invitation, unless they meet in a folder.

    Raises:
        RankError: The pool has ended with an error.
    """
    rank = int(os.environ["RANK"])
    Worker(_connect(invitation, rank), rank).serve()


class _Cancelled(BaseException):
    """Like KeyboardInterrupt, it passes by the pipelines' own handlers."""


class Worker:
    """Each task is a function of this."""

    subject: Any  # what the first task has loaded, such as a pipeline

    def __init__(self, channel: Channel, rank: int) -> None:
        self._channel, self._rank = channel, rank
        self.world = World(rank, torch.device("cpu"), rank == 0, replica=0, replicas=1)  # until `initialize`
        self._tasks: queue.SimpleQueue[tuple[wire.Parts, threading.Event] | None] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._reason_to_stop = ""
        threading.Thread(target=self._listen, daemon=True).start()

    def measure_hardware(self, timeout: float) -> Hardware:
        return measure_hardware(timeout)

    def initialize(self, settings: dict[str, Any]) -> None:
        self.world = initialize(**settings)

    def tell(self, event: object) -> None:
        """Hand something to the task's caller while it runs. Only a replica's first rank is heard."""
        if self.world.should_save:
            self._send(Kind.EVENT, wire.pack(event))

    def after_step(self, step: Step) -> None:
        """A watcher. A cancellation reaches each rank at another moment, and all must stop at the same step."""
        if any(step.mesh.all_gather_number(self._cancelled.is_set())):
            raise _Cancelled
        self.tell(Progress(step.done, step.total))

    def serve(self) -> None:
        while task := self._tasks.get():
            parts, self._cancelled = task
            kind, answer = self._run(parts)
            if kind is Kind.FAILURE:  # Its frames held tensors. After running out of memory, that room is needed.
                gc.collect()
                platform().empty_cache()
            self._send(kind, answer)
            del task, parts, answer
        shutdown()
        self._channel.close()
        if self._reason_to_stop:
            raise RankError(self._reason_to_stop)

    def _send(self, kind: Kind, parts: wire.Parts) -> None:
        with suppress(ConnectionError):  # The pool has gone, and `_listen` knows what that means.
            self._channel.send(kind, parts)

    def _run(self, parts: wire.Parts) -> tuple[Kind, wire.Parts]:
        def attempt() -> object:
            with current_mesh().collective_call() if is_initialized() else nullcontext():
                function: Callable[[Worker], object] = wire.unpack(parts)
                return function(self)

        had_groups = is_initialized()
        try:
            result = repeating(attempt)
        except BaseException as error:
            mesh = current_mesh() if had_groups and is_initialized() else None
            is_in_step = mesh is not None and not (mesh.monitor and mesh.monitor.fault) and _card_works()
            kept = None if isinstance(error, _Cancelled) else _portable(error)
            return Kind.FAILURE, wire.pack(Failure(self._rank, kept, traceback.format_exc(), is_in_step))
        try:
            return Kind.RESULT, wire.pack(result if self.world.should_save else None)
        except Exception as error:
            return Kind.RESULT, wire.pack(Unsendable(str(error)))

    def _listen(self) -> None:
        cancelled = threading.Event()
        while True:
            try:
                kind, parts = self._channel.receive()
            except wire.LOST:
                os._exit(1)  # The pool has gone, and may be on another node.
            if kind is Kind.STOP:
                self._reason_to_stop = bytes(parts[0]).decode()
                return self._tasks.put(None)
            if kind is Kind.TASK:
                self._tasks.put((parts, cancelled := threading.Event()))
            else:
                cancelled.set()


def _connect(invitation: dict[str, Any] | None, rank: int) -> Channel:
    if invitation is not None and "folder" in invitation:
        meet_in_file(os.path.join(invitation["folder"], "store"))
    elif os.environ["WORLD_SIZE"] != "1":
        store = meeting_store()
        if rank == 0:
            store.set(_INVITATION_KEY, json.dumps(invitation))
        invitation = json.loads(store.get(_INVITATION_KEY))
    assert invitation is not None
    if isinstance(address := invitation["address"], str):
        connected = socket.socket(socket.AF_UNIX)
        connected.connect(address)
    else:
        connected = socket.create_connection(tuple(address))
    channel = Channel(connected, bytes.fromhex(invitation["key"]), is_host=False)
    channel.send(Kind.HELLO, wire.pack(rank))
    return channel


def _card_works() -> bool:
    """After a device-side assertion or an illegal access, every further call in this process would fail."""
    with suppress(RuntimeError):
        platform().synchronize()
        return True
    return False


def _portable(error: BaseException) -> Exception:
    """One that can be raised in the caller: some cannot be pickled, and SystemExit would end the caller too."""
    with suppress(Exception):
        if isinstance(error, Exception):
            return wire.unpack(wire.pack(error, copy=True))
    return RankError(f"{type(error).__name__}: {error}")
