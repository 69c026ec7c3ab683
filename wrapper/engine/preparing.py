"""Loading a pipeline on this rank, and giving it what the configuration asks for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import DiffusionPipeline
from diffusers.hooks import apply_group_offloading

from ..attention.backends import check_backend
from ..compat import default_compiler_cache
from ..devices.current import platform
from ..distributed.mesh import current_mesh
from ..families import parallelize
from ..loading.checkpoint import Checkpoint
from ..loading.digests import cache_folder
from ..loading.loras import Commits
from ..loading.pipelines import load_on_host
from ..memory.sharding import shard_weights
from ..memory.vae import divide_vae_in_calls, parallelize_vae
from ..plans.geometry import Demand
from ..runtime.adapter import check_is_pipeline, denoisers_of, models_of, stepping_models_of
from ..sdxl.sdxl_xfuser import parallelize_unet
from ..wrapping.fp8 import enable_fp8_transfers
from .config import EngineConfig
from .pipeline_spec import register_own_plan, switch_on_vae

_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@dataclass(frozen=True)
class Start:
    """What the engine has found out, so that each rank loads the same, and again after a restart."""

    commits: Commits = field(default_factory=dict)
    pipeline_class: type[DiffusionPipeline] | None = None  # It is None for a pool's function.
    loras: tuple[str, ...] = ()  # that stay loaded
    demand: Demand = field(default_factory=Demand)  # of the first call
    may_reload: bool = False  # whether the ranks can start again
    divides: bool = True  # `verify` first wants the model whole.
    schedule: Mapping[str, Any] = field(default_factory=dict)  # of the first call, which is tried for its errors


def load(config: EngineConfig, checkpoint: Checkpoint | None, demand: Demand, limit: float) -> DiffusionPipeline:
    """On the host, unless a function has put it elsewhere."""
    if config.attention_backend:
        check_backend(config.attention_backend, getattr(torch, config.dtype))
    if checkpoint is not None:
        pipe = load_on_host(checkpoint, {}, limit, demand)
    else:
        assert config.loader is not None
        check_is_pipeline(pipe := config.loader())
    if config.plan:
        register_own_plan(config.plan, type(denoisers_of(pipe)[0]))
    switch_on_vae(getattr(pipe, "vae", None), config)
    if config.attention_backend:
        for model in stepping_models_of(pipe):
            model.set_attention_backend(config.attention_backend)
    return pipe


def compile_blocks(pipe: DiffusionPipeline, config: EngineConfig) -> None:
    if not config.use_torch_compile:
        return
    # torch fills in the variable on import, with a place among the temporary files, which a reboot loses.
    if os.environ.get(_COMPILER_CACHE) in (None, default_compiler_cache()):
        os.environ[_COMPILER_CACHE] = str(cache_folder() / "compiled")
    for model in denoisers_of(pipe):
        model.compile_repeated_blocks(dynamic=config.expects_any_size or None)


def offload(pipe: DiffusionPipeline, config: EngineConfig, device: torch.device) -> None:
    if config.offload == "group":
        # With streams, each rank would keep a pinned copy of all weights in the host's memory.
        streams = {"use_stream": True, "low_cpu_mem_usage": True} if platform().is_card else {}
        for model in models_of(pipe).values():
            apply_group_offloading(model, device, offload_type="leaf_level", **streams)
    else:
        getattr(pipe, f"enable_{config.offload}_cpu_offload")(device=device)


def divide(pipe: DiffusionPipeline, config: EngineConfig) -> None:
    if current_mesh().size == 1:
        return
    if config.unet_mode:
        warmup = {"warmup_steps": config.unet_warmup_steps} if config.unet_warmup_steps else {}
        parallelize_unet(pipe, config.unet_mode, **warmup)
    else:
        parallelize(pipe)
    if config.use_parallel_vae:
        parallelize_vae(pipe)
    else:
        divide_vae_in_calls(pipe, where_it_pays=True)
    if config.is_sharded:
        shard_weights(pipe, text_encoders=True)
    if config.use_fp8_comms:
        enable_fp8_transfers(pipe)
