"""One start of a pool's ranks: their processes, and a connection to each."""

import os
import secrets
import selectors
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from ..errors import RankError
from . import launch, loans, wire
from .wire import Kind

POLL_SECONDS = 0.25
_TOKEN_BYTES = 32
_PATIENCE_SECONDS = 10.0  # with a rank that is frozen, or that takes or sends no more of a message
_STOP_SECONDS = 5.0


class Ranks:
    """Whoever creates it must `close` it, on the same thread."""

    def __init__(self, count: int, nodes: launch.Nodes | None, bell: socket.socket) -> None:
        self.count, self._nodes, self._bell = count, nodes, bell
        self._connections: dict[int, socket.socket] = {}
        self._processes: list[subprocess.Popen] = []
        self._frozen_since: dict[int, float] = {}
        self._resources = ExitStack()
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._selector.register(bell, selectors.EVENT_READ)

    def start(self, is_wanted: Callable[[], bool]) -> None:
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="dit-wrapper-"))  # Mode 0700.
        token, nodes = secrets.token_bytes(_TOKEN_BYTES), self._nodes
        invitation: dict[str, Any] = {"token": token.hex()}
        if nodes is None:
            # By way of a descriptor, since a socket's path may have only 107 bytes.
            self._resources.callback(os.close, descriptor := os.open(folder, os.O_PATH))
            address = f"/proc/{os.getpid()}/fd/{descriptor}/pool"
            listener = socket.create_server(address, family=socket.AF_UNIX)
            invitation |= {"folder": folder, "address": address}
        else:
            listener = socket.create_server((nodes.master_addr, 0))
            invitation["address"] = listener.getsockname()
        with listener:
            self._processes = launch.start(self.count // (nodes.nnodes if nodes else 1), folder, invitation, nodes)
            listener.settimeout(POLL_SECONDS)
            while len(self._connections) < self.count and is_wanted():
                if ended := [index for index, process in enumerate(self._processes) if process.poll() is not None]:
                    raise RankError(f"{self._ending(ended[0])} It had not started yet: see its output for the cause.")
                with suppress(TimeoutError):
                    self._admit(listener.accept()[0], token)

    def send(self, rank: int, kind: Kind, parts: wire.Parts = ()) -> None:
        try:
            wire.send(self._connections[rank], kind, parts)
        except OSError:  # `receive` will find it gone.
            with suppress(OSError):
                self._connections[rank].shutdown(socket.SHUT_RDWR)

    def receive(self) -> Iterator[tuple[int, Kind | None, Any]]:
        """Wait a moment for messages or the bell. A rank that is lost comes once, with no kind and with the reason."""
        for key, _ in self._selector.select(POLL_SECONDS):
            if key.fileobj is self._bell:
                self._bell.recv(4096)
                continue
            try:
                kind, parts = wire.receive(self._connections[key.data])
            except OSError:
                self._selector.unregister(key.fileobj)
                yield key.data, None, self._ending(key.data)
                continue
            if kind is not Kind.LOAN:
                yield key.data, kind, parts
            elif (result := self._borrow(key.data, parts)) is not None:
                yield key.data, Kind.RESULT, result
        self._end_frozen_processes()

    def close(self, gently: bool) -> None:
        if gently:
            for rank in self._connections:
                self.send(rank, Kind.STOP)
        deadline = time.monotonic() + _STOP_SECONDS * gently
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With what it has started, such as compilers.
        for process in self._processes:
            process.wait()  # New ranks need the cards' memory.
        self._resources.close()

    def _admit(self, connection: socket.socket, token: bytes) -> None:
        """Nothing that a stranger sends is unpickled."""
        connection.settimeout(_PATIENCE_SECONDS)
        with suppress(OSError):
            greeting = bytes(wire.read(connection, _TOKEN_BYTES + 4))
            if secrets.compare_digest(greeting[:_TOKEN_BYTES], token):
                rank = int.from_bytes(greeting[_TOKEN_BYTES:], "big")
                self._connections[rank] = self._resources.enter_context(connection)
                self._selector.register(connection, selectors.EVENT_READ, rank)
                return
        connection.close()

    def _borrow(self, rank: int, loan: wire.Parts) -> wire.Parts | None:
        result = None if self._nodes else loans.borrow(self._processes[rank].pid, loan)
        self.send(rank, Kind.SEND if result is None else Kind.FREE)
        return result

    def _end_frozen_processes(self) -> None:
        """Its partners would notice a frozen rank, but it may have none."""
        now = time.monotonic()
        for index, process in enumerate(self._processes):
            if process.poll() is not None or psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                self._frozen_since.pop(index, None)
            elif now - self._frozen_since.setdefault(index, now) > _PATIENCE_SECONDS:
                process.kill()

    def _ending(self, rank: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            if self._nodes is None:
                status = self._processes[rank].wait(1)
                how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
                return f"Rank {rank} {how}."
        return f"Rank {rank} has ended, or can no longer be reached."
