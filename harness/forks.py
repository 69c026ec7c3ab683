"""Starting Python processes by forking one that has imported the libraries, which takes a hundredth of the time.

After `install`, this holds for every Python program that `subprocess` or `multiprocessing` starts, here and in those
programs. Each becomes a true child of the process that asked for it. With `COLD` in its variables it starts as usual.
"""

import _posixsubprocess
import atexit
import ctypes
import fcntl
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import psutil

from harness import card

COLD = {"COLD_START": "1"}
# The libraries read these as they are imported, so a process is forked only from one that has the same.
_READ_AT_IMPORT = ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT", "PYTHONPATH", "COVERAGE_PROCESS_CONFIG")
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NAME = "forker"
_LARGEST_MESSAGE = 1 << 20

_fork_exec = _posixsubprocess.fork_exec
_prctl = ctypes.CDLL(None).prctl
_lock = threading.Lock()
_forkers = {}  # a socket to each, by the variables with which it has imported
_preloaded = None  # the module that a new forker imports. It is None where none may be started.


class _Request(NamedTuple):
    arguments: list
    variables: dict
    folder: str
    descriptors: list  # the number in the new process of each that is sent along
    has_own_session: bool
    ignored_signals: list
    parent: int


def install(preloaded):
    """`preloaded` names the module that imports the libraries."""
    global _preloaded
    _preloaded = preloaded
    _intercept()


def children_of(pid):
    """All processes beneath this one, but for those that only fork."""
    return [child for child in psutil.Process(pid).children(recursive=True) if child.name() != _NAME]


def _intercept():
    _posixsubprocess.fork_exec = subprocess._fork_exec = _start


def _start(*given):
    """In place of the function with which both modules start a process."""
    arguments, _, _, kept, folder, variables = given[:6]
    stdin, _, _, stdout, _, stderr, _, failures, _, has_own_session = given[6:16]
    arguments = _as_python_arguments([os.fsdecode(word) for word in arguments])
    variables = dict(os.environ if variables is None else (os.fsdecode(item).split("=", 1) for item in variables))
    if arguments is None or COLD.keys() & variables or (forker := _forker_for(variables)) is None:
        return _fork_exec(*given)
    descriptors = {number: number if ours == -1 else ours for number, ours in enumerate((stdin, stdout, stderr))}
    descriptors |= {number: number for number in kept if number != failures}
    ignored = [stop for stop in _STOPS if signal.getsignal(stop) == signal.SIG_IGN]
    folder = os.path.abspath(os.fsdecode(folder or "."))
    request = _Request(arguments, variables, folder, list(descriptors), has_own_session, ignored, os.getpid())
    with _lock:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            socket.send_fds(forker, [pickle.dumps(tuple(request))], list(descriptors.values()))
            return int(forker.recv(64))
        finally:
            _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _as_python_arguments(words):
    """What follows the interpreter, or None for another program, and for Python's own helpers."""
    program = Path(words[0])
    if program == Path(sys.executable):
        words = words[1:]
        while words[0] in ("-u", "-B"):
            words = words[1:]
        is_helper = "resource_tracker" in " ".join(words[:2]) or words[:2] in (["-m", "pip"], ["-m", __name__])
        return None if is_helper or (words[0].startswith("-") and words[0] not in ("-c", "-m")) else words
    return words if program == Path(sys.executable).with_name("dit-wrapper") else None


def _kind_of(variables):
    return card.VARIABLE in variables, *map(variables.get, _READ_AT_IMPORT)


def _forker_for(variables):
    """Only the usual variables, with or without simulated cards, are worth a forker of their own."""
    kind = _kind_of(variables)
    usual = _kind_of(os.environ), _kind_of(os.environ | card.environment())
    if kind not in _forkers and _preloaded and kind in usual:
        _forkers[kind], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        own = os.environ | (card.environment() if card.VARIABLE in variables else {})
        command = [sys.executable, "-m", __name__, _preloaded, str(theirs.fileno())]
        with theirs:
            process = subprocess.Popen(command, env=own, pass_fds=[theirs.fileno()], start_new_session=True)
        atexit.register(process.wait)
        atexit.register(_forkers[kind].close)
    return _forkers.get(kind)


def _serve(connection):
    """Fork for each request. It returns only in the new process, with its request."""
    _prctl(_PR_SET_NAME, _NAME.encode())
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, _LARGEST_MESSAGE, 64)
        if not message:
            _end()
        request, (reader, writer) = _Request(*pickle.loads(message)), os.pipe()
        if not (middle := os.fork()):  # When it ends, the process that has asked adopts its child.
            if not (pid := os.fork()):
                connection.close()
                _become(request, descriptors, ready=writer)
                return request
            os.write(writer, str(pid).encode())
            _end()
        os.close(writer)
        os.waitpid(middle, 0)
        with open(reader, "rb") as ready:
            connection.send(ready.read())
        for descriptor in descriptors:
            os.close(descriptor)


def _end():
    os.kill(os.getpid(), signal.SIGKILL)  # Even `os._exit` would have coverage write a file.


def _become(request, received, ready):
    _prctl(_PR_SET_NAME, b"python")
    if request.has_own_session:
        os.setsid()
    while os.getppid() != request.parent:
        time.sleep(0.001)
    os.close(ready)
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 512) for descriptor in received]  # out of each other's way
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, request.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.variables)
    tempfile.tempdir = None  # It has been read from the variables.
    if os.environ.get("PYTHONWARNINGS") == "ignore":
        warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stop in request.ignored_signals:
        signal.signal(stop, signal.SIG_IGN)
    if card.settings():
        sys.modules["harness.card.driver"].read_settings()


def _keep_a_forker(request):
    """For a process that may start others: only a forker beneath it can give it children. Returns what to run."""
    while "RANK" not in os.environ and "--multiprocessing-fork" not in request.arguments:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            _forkers[_kind_of(os.environ)] = ours
            _intercept()
            break
        ours.close()
        os.setsid()  # Signals for its parent's group are not for it.
        for descriptor in request.descriptors:  # Readers wait until nobody has these open.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        request = _serve(theirs)
    return request.arguments


def _run(arguments):
    first, *rest = arguments
    if first == "-c":
        sys.argv, sys.path[0] = ["-c", *rest[1:]], ""
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv, sys.path[0] = rest, os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _, preloaded, descriptor = sys.argv
    importlib.import_module(preloaded)
    from harness import forks  # Its state, and not that of `__main__`, is what the new process's imports find.

    forks._run(forks._keep_a_forker(forks._serve(socket.socket(fileno=int(descriptor)))))
