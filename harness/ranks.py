"""Real rank processes that are started once and reused: importing xfuser takes seconds in each."""

import faulthandler
import functools
import hashlib
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock

_DEGREES = {"U": "ulysses_degree", "R": "ring_degree", "C": "cfg_degree", "D": "data_parallel_degree"}
KILLED = "killed"  # the result of a rank whose process has ended

world = None  # in a rank process, what wrapper.initialize returned
_references = None  # in a rank process, the folder in which `once` keeps its results
_store = None


def degrees(layout):
    """ "C2xU2" as arguments of wrapper.initialize."""
    given = {_DEGREES[letter]: int(degree) for letter, degree in re.findall(r"([URCD])(\d+)", layout)}
    return {**dict.fromkeys(_DEGREES.values(), 1), **given}


def world_size(layout):
    sizes = degrees(layout)
    return replica_size(layout) * sizes["data_parallel_degree"]


def replica_size(layout):
    sizes = degrees(layout)
    return sizes["ulysses_degree"] * sizes["ring_degree"] * sizes["cfg_degree"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def once(function):
    """For a reference that one process works out alone: the first rank to ask does, for all ranks and layouts."""

    @functools.wraps(function)
    def shared(*args, **kwargs):
        import torch

        key = pickle.dumps((function.__module__, function.__name__, world.replica, args, kwargs))
        path = Path(_references, hashlib.sha256(key).hexdigest())
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                with untraced():
                    torch.save(function(*args, **kwargs), path)
        return torch.load(path, world.device, weights_only=False)

    return shared


@contextmanager
def untraced():
    """Pause coverage, which slows all Python code, and not only the package's."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracer)


def die():
    """End this rank as `kill -9` does, but keep the lines that it has covered in all earlier tests."""
    if measuring := sys.modules.get("coverage") and sys.modules["coverage"].Coverage.current():
        measuring.save()
    os.kill(os.getpid(), signal.SIGKILL)


def insist_on(exchange, shares):
    """`shares` may be longer than a replica."""
    from wrapper.distributed.mesh import current_mesh

    mesh = current_mesh()
    mesh.choose_exchange(exchange)
    mesh.choose_shares(shares and shares[: mesh.size])


class Ranks:
    def __init__(self, variables=None, longest_job_seconds=600):
        """The processes start with these `variables`, such as those that give them simulated cards."""
        self.variables, self.longest_job_seconds = os.environ | (variables or {}), longest_job_seconds
        self.context = multiprocessing.get_context("spawn")
        self.references = tempfile.TemporaryDirectory()
        self.workers = []
        self.layout = None
        self.exchange = None  # the schedule that `run` insists on, or None for the link's choice
        self.shares = None  # likewise

    def run(self, layout, function, *args, **kwargs):
        """Each rank's result of `function`, in the given layout."""
        if layout != self.layout:
            self.run_uninitialised(world_size(layout), _initialize, layout)
            self.layout = layout
        return self._run(world_size(layout), function, args, kwargs, [(self.exchange, self.shares)])

    def run_uninitialised(self, count, function, *args, **kwargs):
        """The same on `count` ranks that have torchrun's variables, and no process group yet."""
        for rank in range(max(count, len(self.workers))):
            if rank == len(self.workers) or not self.workers[rank][0].is_alive():
                ours, theirs = self.context.Pipe()
                process = self.context.Process(target=_serve, args=(theirs, rank, self.references.name), daemon=True)
                with patch.dict(os.environ, self.variables, clear=True):
                    process.start()
                theirs.close()
                self.workers[rank : rank + 1] = [(process, ours)]
        self.layout = None
        self._run(len(self.workers), _reset, (count, free_port()), {})
        return self._run(count, function, args, kwargs)

    def run_again(self, count, function, *args):
        """On ranks that a function of `run_uninitialised` has set up for itself."""
        return self._run(count, function, args, {})

    def close(self, kill=False):
        for process, connection in self.workers:
            process.terminate() if kill or not process.is_alive() else connection.send(None)
        for process, _ in self.workers:
            process.join(30)
            process.kill()
        self.workers, self.layout = [], None

    def _run(self, count, function, args, kwargs, choices=()):
        connections = [connection for _, connection in self.workers[:count]]
        for connection in connections:
            connection.send((function, args, kwargs, choices))
        results, failures = {}, []
        while waiting := [connection for connection in connections if connection not in results]:
            ready = wait(waiting, 5 if failures else self.longest_job_seconds)
            if not ready:
                self._print_stacks([connections.index(connection) for connection in waiting])
                self.close(kill=True)
                raise AssertionError("Some ranks hang.\n" + "".join(failures[:1]))
            for connection in ready:
                try:
                    failure, results[connection] = connection.recv()
                except EOFError:
                    failure, results[connection], self.layout = None, KILLED, None
                failures += [f"On rank {connections.index(connection)}:\n{failure}"] if failure else []
        if failures:
            self.layout = None
            raise AssertionError(failures[0])
        return [results[connection] for connection in connections]

    def _print_stacks(self, ranks):
        for rank in ranks:
            print(f"Rank {rank} has not answered:", file=sys.stderr, flush=True)
            os.kill(self.workers[rank][0].pid, signal.SIGUSR1)
            time.sleep(0.2)


def _serve(connection, rank, references):
    global _references
    _references = references
    faulthandler.register(signal.SIGUSR1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    import torch

    torch.set_num_threads(1)
    seen = set()
    while True:
        try:
            job = connection.recv()
            if job is None:
                return _reset(1, 0)
            function, args, kwargs, choices = job
            for choice in choices:  # There is none where there is no mesh yet.
                insist_on(*choice)
            # Many ranks reach few lines that two do not, so they are traced only on the second, once for each function.
            count = int(os.environ.get("WORLD_SIZE", 1))
            with nullcontext() if count <= 2 or (rank == 1 and (function, count) not in seen) else untraced():
                seen.add((function, count))
                connection.send((None, function(*args, **kwargs)))
        except EOFError:
            return None
        except BaseException:
            connection.send((traceback.format_exc(), None))


def _reset(count, port):
    global _store
    from torch.distributed import TCPStore

    import wrapper

    wrapper.shutdown()
    if os.environ["RANK"] == "0":  # A rank that finds nobody listening sleeps before it tries again.
        listener = socket.create_server(("127.0.0.1", port)).detach()  # Its own would be on every interface.
        _store = TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
        )
    os.environ.update(WORLD_SIZE=str(count), MASTER_PORT=str(port))


def _initialize(layout):
    global world
    import torch

    import wrapper

    if 0 < torch.cuda.device_count() < world_size(layout):  # NCCL refuses ranks that share a card.
        torch.distributed.init_process_group("gloo")
    # fp32 parity needs real fp32.
    torch.backends.cudnn.allow_tf32 = False
    world = wrapper.initialize(**degrees(layout), timeout=300)
