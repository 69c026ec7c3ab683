"""Heartbeats: each rank posts its status to the rendezvous store, which works when the collectives are stuck.

One thread does all of the talking, and others read what it has heard. So a store that hangs stops nobody else.
"""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

Status = dict[str, Any]

BEAT_SECONDS = 0.25
_HURRIED_BEAT_SECONDS = 0.005
# A rank that holds Python's lock is silent too. On this host we can see that it runs; on another we can only wait.
_SILENCE_ON_THIS_HOST = 3.0
_SILENCE_ON_ANOTHER_HOST = 20.0


@dataclass
class _Peer:
    status: Status
    process: psutil.Process | None  # None if it is on another host
    heard_at: float


class _Files:
    """In place of a FileStore, which keeps every value that it was ever given, and would grow with each beat."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def set(self, key: str, value: str) -> None:
        (draft := self._folder / f"{key}.new").write_text(value)
        draft.replace(self._folder / key)

    def check(self, keys: list[str]) -> bool:
        return all((self._folder / key).exists() for key in keys)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [(self._folder / key).read_bytes() for key in keys]


def store_for_heartbeats(group: dist.ProcessGroup) -> dist.Store | _Files:
    store: Any = dist.PrefixStore("dit-wrapper", group.get_group_store())
    base: Any = store
    while isinstance(base, dist.PrefixStore):
        base = base.underlying_store
    if isinstance(base, dist.FileStore):  # The folder's name goes through the store, so that new groups get a new one.
        name = store.compare_set("folder", "", uuid.uuid4().hex).decode()
        return _Files(Path(f"{base.path}.{name}"))  # type: ignore[attr-defined]
    return store.clone()  # A connection of its own: a store's client is locked while anyone waits in it.


class Heartbeats:
    def __init__(self, store: dist.Store | _Files, ranks: Sequence[int], own_status: Callable[[], Status]) -> None:
        self._store, self._ranks, self._own_status = store, ranks, own_status
        self._key = str(dist.get_rank())
        self._identity = [os.getpid(), psutil.Process().create_time()]
        self._peers: dict[int, _Peer] = {}
        self._beats = 0
        self._read_at = time.monotonic()
        self._hurry_until = 0.0
        self._wake, self._is_stopped = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="dit-wrapper heartbeats", daemon=True)
        self._thread.start()

    def statuses(self) -> dict[int, Status]:
        """The last that each rank has posted, this one included."""
        return {rank: peer.status for rank, peer in list(self._peers.items())}

    @property
    def is_current(self) -> bool:
        """False once the store has stopped answering."""
        return time.monotonic() - self._read_at < _SILENCE_ON_THIS_HOST

    def dead_ranks(self, silence: float | None = None) -> list[int]:
        """Those that have ended, or are frozen. A caller who knows that something is amiss may ask for less silence."""
        return [rank for rank, peer in list(self._peers.items()) if self._is_dead(peer, silence)]

    def hurry(self, seconds: float) -> None:
        """Post and read at once, and often for a while."""
        self._hurry_until = time.monotonic() + seconds
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()
        self._thread.join(_SILENCE_ON_THIS_HOST)

    def _is_dead(self, peer: _Peer, silence: float | None) -> bool:
        if peer.process is None:  # Time in which the store could not be read says nothing about the rank.
            return self._read_at - peer.heard_at > (silence or _SILENCE_ON_ANOTHER_HOST)
        try:
            state = peer.process.status()
        except psutil.NoSuchProcess:
            return True
        is_silent = time.monotonic() - peer.heard_at > (silence or _SILENCE_ON_THIS_HOST)
        return state == psutil.STATUS_ZOMBIE or (state == psutil.STATUS_STOPPED and is_silent)

    def _run(self) -> None:
        with suppress(dist.DistError, OSError):  # The store's host has gone, which it may do when its own work is done.
            while not self._is_stopped:
                self._post()
                self._read()
                self._wake.wait(_HURRIED_BEAT_SECONDS if time.monotonic() < self._hurry_until else BEAT_SECONDS)
                self._wake.clear()
            self._post()

    def _post(self) -> None:
        self._beats += 1
        self._store.set(self._key, json.dumps({**self._own_status(), "beat": self._beats, "process": self._identity}))

    def _read(self) -> None:
        ranks = [rank for rank in self._ranks if rank in self._peers or self._store.check([str(rank)])]
        statuses = [json.loads(value) for value in self._store.multi_get([str(rank) for rank in ranks])]
        now = time.monotonic()
        for rank, status in zip(ranks, statuses, strict=True):
            if (peer := self._peers.get(rank)) is None:
                self._peers[rank] = _Peer(status, _process_on_this_host(*status["process"]), now)
            elif status["beat"] != peer.status["beat"]:
                peer.status, peer.heard_at = status, now
        self._read_at = now


def _process_on_this_host(pid: int, started_at: float) -> psutil.Process | None:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == started_at:
            return process
    return None
