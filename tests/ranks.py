"""Real rank processes that are started once and reused: importing xfuser takes seconds in each."""

import multiprocessing
import os
import re
import socket
import traceback
from multiprocessing.connection import wait

import pytest

LAYOUTS = ["U2", "U3", "R2", "R3", "U2xR2", "C2", "C2xU2", "D2xU2"]
_DEGREES = {"U": "ulysses_degree", "R": "ring_degree", "C": "cfg_degree", "D": "data_parallel_degree"}
_LONGEST_JOB_SECONDS = 600
KILLED = "killed"  # the result of a rank whose process has ended

world = None  # in a rank process, what wrapper.initialize returned


def some_of(layouts, *usual):
    """Parameters for `layouts`, of which all but the `usual` ones run only with --exhaustive."""
    return [layout if layout in usual else pytest.param(layout, marks=pytest.mark.exhaustive) for layout in layouts]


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


class Ranks:
    def __init__(self):
        self.workers = []
        self.layout = None

    def run(self, layout, function, *args, **kwargs):
        """Each rank's result of `function`, in the given layout."""
        if layout != self.layout:
            self.run_uninitialised(world_size(layout), _initialize, layout)
            self.layout = layout
        return self._run(world_size(layout), function, args, kwargs)

    def run_uninitialised(self, count, function, *args, **kwargs):
        """The same on `count` ranks that have torchrun's variables, and no process group yet."""
        context = multiprocessing.get_context("spawn")
        for rank in range(max(count, len(self.workers))):
            if rank == len(self.workers) or not self.workers[rank][0].is_alive():
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs, rank), daemon=True)
                process.start()
                theirs.close()
                self.workers[rank : rank + 1] = [(process, ours)]
        self.layout = None
        self._run(len(self.workers), _reset, (count, free_port()), {})
        return self._run(count, function, args, kwargs)

    def close(self, kill=False):
        for process, connection in self.workers:
            process.terminate() if kill or not process.is_alive() else connection.send(None)
        for process, _ in self.workers:
            process.join(30)
            process.kill()
        self.workers, self.layout = [], None

    def _run(self, count, function, args, kwargs):
        connections = [connection for _, connection in self.workers[:count]]
        for connection in connections:
            connection.send((function, args, kwargs))
        results, failures = {}, []
        while waiting := [connection for connection in connections if connection not in results]:
            ready = wait(waiting, 5 if failures else _LONGEST_JOB_SECONDS)
            if not ready:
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


def _serve(connection, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    import torch

    torch.set_num_threads(1)
    while True:
        try:
            job = connection.recv()
            if job is None:
                return _reset(1, 0)
            connection.send((None, job[0](*job[1], **job[2])))
        except EOFError:
            return None
        except BaseException:
            connection.send((traceback.format_exc(), None))


def _reset(count, port):
    import wrapper

    wrapper.shutdown()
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
