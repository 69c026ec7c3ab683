"""Run a stock diffusers pipeline on several GPUs, with the result of one."""

import importlib.metadata
from typing import TYPE_CHECKING, Any

from .devices import xfuser_on_cpu

if TYPE_CHECKING:
    from .cache.feature import cache_summary, disable_cache, enable_cache
    from .cache.settings import BlockPrune, DBCache, FirstBlockCache, TaylorSeer
    from .checker.check import check_plan
    from .client.pool import Pool
    from .degrees import Workload
    from .distributed.world import World, initialize, shutdown
    from .errors import (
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
    from .families import parallelize, parallelize_model
    from .loading.pipelines import load_pipeline
    from .memory.sharding import shard_weights
    from .memory.vae import parallelize_vae
    from .plans.foreign_code import tokenwise
    from .plans.language import LOCAL, Attend, Batched, Blocks, Gather, Plan, Residuals, Split, TwoCalls
    from .plans.registry import register_plan
    from .results.result import save_picture
    from .results.videos import save_video
    from .wrapping.description import describe
    from .wrapping.fp8 import disable_fp8_transfers, enable_fp8_transfers
    from .wrapping.pipeline import restore

__all__ = [
    "LOCAL", "ArgumentTypeError", "Attend", "Batched", "BlockPrune", "Blocks", "CheckpointError", "DBCache",
    "DisagreementError", "FirstBlockCache", "Gather", "Plan", "PlanError", "Pool", "RankError", "RankTimeoutError",
    "Residuals", "Split", "StateError", "TaylorSeer", "TwoCalls", "UnsupportedError", "UsageError", "Workload", "World",
    "WrapperError", "cache_summary", "check_plan", "describe", "disable_cache", "disable_fp8_transfers",
    "enable_cache", "enable_fp8_transfers", "initialize", "load_pipeline", "parallelize", "parallelize_model",
    "parallelize_vae", "register_plan", "restore", "save_picture", "save_video", "shard_weights", "shutdown",
    "tokenwise",
]  # fmt: skip

# Searched in order, and only on first use: importing torch and diffusers takes seconds. All that come after
# `families` find the plans registered.
_HOMES = (
    "errors", "degrees", "cache.settings", "results.videos", "results.result", "client.pool", "distributed.world",
    "plans.language", "plans.foreign_code", "families", "plans.registry", "wrapping.pipeline", "wrapping.fp8",
    "wrapping.description", "cache.feature", "memory.vae", "memory.sharding", "loading.pipelines", "checker.check",
)  # fmt: skip

xfuser_on_cpu.install()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.metadata.version("dit-wrapper")
    if name in __all__:
        modules = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module 'wrapper' has no attribute {name!r}")
