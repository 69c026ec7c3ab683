"""Run a stock diffusers pipeline on several GPUs, with the result of one."""

import importlib
from typing import TYPE_CHECKING, Any

from wrapper import _cpu_xfuser

if TYPE_CHECKING:
    from wrapper.distributed.world import World, initialize, shutdown
    from wrapper.families import parallelize, register_plan
    from wrapper.patching.pipeline import disable_fp8_transfers, enable_fp8_transfers, restore
    from wrapper.patching.plan import LOCAL, Attend, Batched, Gather, Plan, Residuals, Split, TwoCalls

__all__ = [
    "LOCAL",
    "Attend",
    "Batched",
    "Gather",
    "Plan",
    "Residuals",
    "Split",
    "TwoCalls",
    "World",
    "disable_fp8_transfers",
    "enable_fp8_transfers",
    "initialize",
    "parallelize",
    "register_plan",
    "restore",
    "shutdown",
]

# Searched in order, and only on first use: importing torch and diffusers takes seconds.
_HOMES = ("distributed.world", "patching.plan", "patching.pipeline", "families")

_cpu_xfuser.install()


def __getattr__(name: str) -> Any:
    if name in __all__:
        modules = (importlib.import_module(f"wrapper.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module 'wrapper' has no attribute {name!r}")
