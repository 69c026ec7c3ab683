"""Simulated CUDA cards for a CPU build of torch, on which torch.cuda, diffusers and the package run unchanged.

A process has them if it starts with the variables that `environment` gives. They have real numbers, and fail where a
card would. They say nothing about kernels, about the order in which NCCL launches its transfers, or about speed.
"""

import hashlib
import importlib.metadata
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

VARIABLE = "SIMULATED_CARDS"
_FOLDER = Path(__file__).parent
_ROOT = _FOLDER.parents[1]


class Cards(NamedTuple):
    count: int = 2
    size: int = 4 << 30  # of each, in bytes
    flops: float = 5e10  # what events measure, around nothing but products of matrices
    pageable_rate: float = 0  # bytes a second between the host and a card, or 0 for no delay
    locked_rate: float = 0  # the same, from page-locked memory
    capability: int = 8  # 9 is Hopper
    can_lock: bool = True  # whether the driver grants page-locking of memory that is there
    is_usable: bool = True  # If not, the driver is too old.


def can_simulate():
    """The library of a CUDA build has registered the device already."""
    return not (_torch_folder() / "lib/libtorch_cuda.so").exists()


def environment(**settings):
    """The variables that give a new process, and all that it starts, such `Cards`."""
    paths = [str(_FOLDER / "site"), str(_ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        VARIABLE: json.dumps(Cards(**settings)._asdict()),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
    }


def settings():
    """This process's, or None if its cards are not simulated."""
    return Cards(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def library():
    """The extension, which is built once for each state of its sources and each torch."""
    sources = sorted([*_FOLDER.glob("*.h"), *_FOLDER.glob("*.cpp")])
    state = importlib.metadata.version("torch").encode() + b"".join(map(Path.read_bytes, sources))
    built = _ROOT / "build/card" / f"{hashlib.sha256(state).hexdigest()[:16]}.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            torch, unfinished = _torch_folder(), built.with_suffix(".part")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-DUSE_DISTRIBUTED", "-isystem", torch / "include"]
            libraries = [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, _FOLDER / "card.cpp", *libraries, "-o", unfinished], check=True)
            unfinished.rename(built)
    return built


def _torch_folder():
    return Path(importlib.metadata.distribution("torch").locate_file("torch"))
