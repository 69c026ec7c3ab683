"""Run a stock diffusers pipeline on several GPUs, with the result of one."""

import importlib
from typing import TYPE_CHECKING, Any

from wrapper import _cpu_xfuser

if TYPE_CHECKING:
    from wrapper.cache.feature import cache_summary, disable_cache, enable_cache
    from wrapper.cache.settings import BlockPrune, DBCache, FirstBlockCache, TaylorSeer
    from wrapper.checker.check import check_plan
    from wrapper.degrees import Workload
    from wrapper.distributed.world import World, initialize, shutdown
    from wrapper.errors import (
        ArgumentTypeError,
        CheckpointError,
        DisagreementError,
        PlanError,
        RankError,
        RankTimeoutError,
        StateError,
        UnsupportedError,
        UsageError,
        WrapperError,
    )
    from wrapper.families import parallelize, parallelize_model, register_plan
    from wrapper.memory.loading import load_pipeline
    from wrapper.memory.sharding import shard_weights
    from wrapper.memory.vae import parallelize_vae
    from wrapper.plans.language import LOCAL, Attend, Batched, Blocks, Gather, Plan, Residuals, Split, TwoCalls
    from wrapper.pool.pool import Pool
    from wrapper.runtime.description import describe
    from wrapper.runtime.division import disable_fp8_transfers, enable_fp8_transfers
    from wrapper.runtime.pipeline import restore

__all__ = [
    "LOCAL", "ArgumentTypeError", "Attend", "Batched", "BlockPrune", "Blocks", "CheckpointError", "DBCache",
    "DisagreementError", "FirstBlockCache", "Gather", "Plan", "PlanError", "Pool", "RankError", "RankTimeoutError",
    "Residuals", "Split", "StateError", "TaylorSeer", "TwoCalls", "UnsupportedError", "UsageError", "Workload", "World",
    "WrapperError", "cache_summary", "check_plan", "describe", "disable_cache", "disable_fp8_transfers",
    "enable_cache", "enable_fp8_transfers", "initialize", "load_pipeline", "parallelize", "parallelize_model",
    "parallelize_vae", "register_plan", "restore", "shard_weights", "shutdown",
]  # fmt: skip

# Searched in order, and only on first use: importing torch and diffusers takes seconds. All that come after
# `families` find the plans registered.
_HOMES = (
    "errors", "degrees", "cache.settings", "pool.pool", "distributed.world", "plans.language", "families",
    "runtime.pipeline", "runtime.division", "runtime.description", "cache.feature", "memory.vae", "memory.sharding",
    "memory.loading", "checker.check",
)  # fmt: skip

_cpu_xfuser.install()


def __getattr__(name: str) -> Any:
    if name in __all__:
        modules = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module 'wrapper' has no attribute {name!r}")
