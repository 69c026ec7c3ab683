"""What the tests' processes have imported and built before they are forked."""

import importlib
import os
from contextlib import suppress

import torch

import wrapper  # noqa: F401  Before xfuser, which it lets run with no GPU.
from harness.ranks import untraced
from wrapper.processes import sparing_the_collector

# With cards, the compiler stays out, so that the package is seen to do without it.
_FOR_COMPILING = () if torch.cuda.is_available() else ("torch._dynamo.testing", "torch._inductor.compile_fx")
_FOR_SERVING = ("av", "fastapi", "uvicorn", "prometheus_client")

# gloo's thread spins on a lock whose holder it has just pushed off the core. Under this policy it pushes nobody.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
with untraced(), sparing_the_collector():  # Collections would also copy every page that the ranks share.
    for name in ("xfuser", "peft", "torch.distributed.fsdp", *_FOR_COMPILING, *_FOR_SERVING):
        importlib.import_module(name)
    for case in importlib.import_module("tests.tiny").CASES.values():
        with suppress(Exception):  # The case's own tests will say why. An older diffusers lacks some.
            case.build()
with sparing_the_collector():
    for name in ("families", "cli.main", "cli.generate", "pool.worker", "client.pool", "client.calls"):
        importlib.import_module(f"wrapper.{name}")


if torch.cuda.is_available():  # A simulated card needs no time to warm up, and has no cache to outgrow.
    vars(importlib.import_module("wrapper.distributed.measuring")).update(
        _SECONDS_TO_COMPARE=0.001, _LARGEST_BYTES=1 << 20, _COPIED_BYTES=2 << 20
    )
