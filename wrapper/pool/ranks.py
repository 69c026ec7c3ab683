"""One start of a pool's ranks: where they come from, and a channel to each."""

import atexit
import fcntl
import os
import secrets
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import AuthenticationError
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from ..errors import RankError, UsageError
from ..processes import import_quietly, is_loopback
from ..screen import say
from . import launch, wire
from .wire import Channel, Kind

_FOLDER_PREFIX = "dit-wrapper-ranks-"
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 10  # with a rank that is frozen, or that takes or sends no more of a message
_STOP_SECONDS = 5.0
_LEAVING_SECONDS = 120  # with a rank that has done its work, and waits for the others to end their groups
_MEETING_SECONDS = 900  # for the ranks of other nodes to come, as torchrun allows


class Ranks:
    """Whoever calls `start` must call `close`, on the same thread."""

    are_all_ours = True  # If not, some have a process above them that must hear how the pool has ended.

    def __init__(self, count: int) -> None:
        self.count = count
        self._channels: dict[int, Channel] = {}
        self._key = secrets.token_bytes(32)
        self._resources = ExitStack()
        self._selector = self._resources.enter_context(selectors.DefaultSelector())

    def start(self, is_wanted: Callable[[], bool]) -> None:
        """Returns when all have come, or when they are no longer wanted."""
        deadline = time.monotonic() + _MEETING_SECONDS
        with self._invite() as listener:
            listener.settimeout(_POLL_SECONDS)
            while len(self._channels) < self.count and is_wanted():
                self._check_starting()
                if time.monotonic() > deadline and not self.are_all_ours:
                    missing = min(set(range(self.count)) - self._channels.keys())
                    raise RankError(f"Rank {missing} has not come. Run the same command on each node.")
                with suppress(TimeoutError):
                    self._admit(listener.accept()[0])

    def send(self, rank: int, kind: Kind, parts: wire.Parts = ()) -> None:
        try:
            self._channels[rank].send(kind, parts)
        except wire.LOST:  # `receive` will find it gone.
            self._channels[rank].hang_up()

    def wake_on(self, alarm: socket.socket) -> None:
        """Have `receive` return as soon as a byte comes here."""
        self._selector.register(alarm, selectors.EVENT_READ)

    def receive(self) -> Iterator[tuple[int, Kind | None, Any]]:
        """Wait a moment for messages. A rank that is lost comes once, with no kind and with the reason."""
        for key, _ in self._selector.select(_POLL_SECONDS):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.recv(4096)
                continue
            try:
                kind, parts = self._channels[key.data].receive()
            except wire.LOST:
                self._selector.unregister(key.fileobj)
                yield key.data, None, self._ending(key.data)
            else:
                yield key.data, kind, parts

    def dismiss(self, reason: str) -> None:
        """Tell the ranks that there is no more work. A `reason` makes that an error."""
        for rank in self._channels:
            self.send(rank, Kind.CANCEL)
            self.send(rank, Kind.STOP, [reason.encode(errors="replace")])

    def close(self, are_leaving: bool) -> None:
        """`are_leaving` says that they have been dismissed, and can be expected to end by themselves."""
        self._resources.close()

    def _invite(self) -> socket.socket:
        """Have the ranks connect to the listener that is returned."""
        raise NotImplementedError

    def _check_starting(self) -> None:
        """Raise if one will never come."""

    def _ending(self, rank: int) -> str:
        return f"Rank {rank} has ended, or can no longer be reached."

    def _listen_in_a_folder(self) -> tuple[socket.socket, str, str]:
        """Which only this user can enter. With the listener, its address and the folder."""
        folder = self._resources.enter_context(_claimed_folder())
        # By way of a descriptor, since a socket's path may have only 107 bytes.
        self._resources.callback(os.close, descriptor := os.open(folder, os.O_PATH))
        address = f"/proc/{os.getpid()}/fd/{descriptor}/pool"
        return socket.create_server(address, family=socket.AF_UNIX), address, folder

    def _admit(self, connected: socket.socket) -> None:
        with suppress(
            *wire.LOST, AuthenticationError, AssertionError
        ):  # Python before 3.12 asserts a challenge's form.
            channel = Channel(connected, self._key, is_host=True, patience=_PATIENCE_SECONDS)
            rank = wire.unpack(channel.receive()[1])
            self._channels[rank] = channel
            self._resources.callback(channel.close)
            self._selector.register(channel, selectors.EVENT_READ, rank)


class StartedRanks(Ranks):
    """Processes of ours. With `nodes`, those of the other nodes come from `launch.follow`."""

    def __init__(self, count: int, nodes: launch.Nodes | None = None) -> None:
        super().__init__(count)
        self.are_all_ours, self._nodes = nodes is None, nodes
        self._processes: list[subprocess.Popen] = []
        self._frozen_since: dict[int, float] = {}
        self._store: dist.Store | None = None

    def receive(self) -> Iterator[tuple[int, Kind | None, Any]]:
        yield from super().receive()
        self._end_frozen_processes()

    def close(self, are_leaving: bool) -> None:
        launch.end(self._processes, _STOP_SECONDS * (are_leaving and len(self._channels) == self.count))
        super().close(are_leaving)
        self._store = None

    def _invite(self) -> socket.socket:
        invitation: dict[str, Any] = {"key": self._key.hex()}
        if (nodes := self._nodes) is None:
            listener, invitation["address"], invitation["folder"] = self._listen_in_a_folder()
        else:
            descriptor = _listen_for_nodes(nodes.master_addr, nodes.master_port).detach()
            self._store = dist.TCPStore(
                nodes.master_addr,
                nodes.master_port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=descriptor,
            )
            listener = _listen_for_nodes(nodes.master_addr)
            invitation["address"] = nodes.master_addr, listener.getsockname()[1]
        self._processes = launch.start(self.count // (nodes.nnodes if nodes else 1), invitation, nodes)
        return listener

    def _check_starting(self) -> None:
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                raise RankError(f"{self._ending(rank)} It had not started yet: see its output for the cause.")

    def _end_frozen_processes(self) -> None:
        """Its partners would notice a frozen rank, but it may have none."""
        now = time.monotonic()
        for rank, process in enumerate(self._processes):
            if process.poll() is not None or psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                self._frozen_since.pop(rank, None)
            elif now - self._frozen_since.setdefault(rank, now) > _PATIENCE_SECONDS:
                process.kill()

    def _ending(self, rank: int) -> str:
        if time.monotonic() - self._frozen_since.get(rank, time.monotonic()) > _PATIENCE_SECONDS:
            return f"Rank {rank} stopped answering: it was frozen, and has been killed."
        with suppress(subprocess.TimeoutExpired):
            if rank < len(self._processes):
                status = self._processes[rank].wait(1)
                how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
                return f"Rank {rank} {how}."
        return super()._ending(rank)


class JoinedRanks(Ranks):
    """Those that torchrun has started. This process is the first, and does that rank's work on a thread."""

    are_all_ours = False

    def __init__(self) -> None:
        super().__init__(int(os.environ["WORLD_SIZE"]))
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def close(self, are_leaving: bool) -> None:
        if self._thread is not None:
            self._thread.join(patience := _LEAVING_SECONDS if are_leaving else _PATIENCE_SECONDS)
            if self._thread.is_alive():  # Python cannot end in order around a thread that is within torch.
                say(f"Rank 0 has not ended within {patience} s, so its process is stopped.", sys.stderr)
                atexit.register(os._exit, 1)
                return
        super().close(are_leaving)

    def _invite(self) -> socket.socket:
        invitation: dict[str, Any] = {"key": self._key.hex()}
        if str(self.count) in ("1", os.environ.get("LOCAL_WORLD_SIZE")):
            listener, invitation["address"], _ = self._listen_in_a_folder()
        else:
            listener = _listen_for_nodes(os.environ["MASTER_ADDR"])
            invitation["address"] = os.environ["MASTER_ADDR"], listener.getsockname()[1]
        self._thread = threading.Thread(target=self._work, args=(invitation,), name="dit-wrapper rank", daemon=True)
        self._thread.start()
        return listener

    def _work(self, invitation: dict[str, Any]) -> None:
        try:
            import_quietly("pool.worker").work(invitation)
        except Exception as error:
            self._error = error

    def _check_starting(self) -> None:
        if self._error is not None:
            raise self._error


@contextmanager
def _claimed_folder() -> Iterator[str]:
    """A temporary one. Those that killed processes have left are no longer locked, and are removed."""
    for other in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError), _locking(other):
            shutil.rmtree(other)
    unclaimed = Path(tempfile.mkdtemp(prefix=f".{_FOLDER_PREFIX}"))
    with _locking(unclaimed):
        folder = unclaimed.rename(unclaimed.with_name(unclaimed.name[1:]))
        try:
            yield str(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locking(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _listen_for_nodes(master_addr: str, port: int = 0) -> socket.socket:
    """A host's own name often leads to loopback on that host, so only an address that says loopback is kept to."""
    family = socket.AF_INET6 if ":" in master_addr else socket.AF_INET
    try:
        return socket.create_server((master_addr if is_loopback(master_addr) else "", port), family=family)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Give another --master_port.") from None
