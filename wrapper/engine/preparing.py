"""Loading a pipeline on this rank, and giving it what the configuration asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from diffusers.hooks import apply_group_offloading

from ..devices.current import platform
from ..distributed.mesh import current_mesh
from ..errors import CheckpointError, UsageError
from ..families import parallelize
from ..memory.activations import Demand
from ..memory.components import class_names_in, dtypes_for
from ..memory.fitting import Form, load_on_host, switch_on
from ..memory.loading import load_pipeline
from ..memory.mapped import map_pretrained, map_single_file
from ..memory.modular import read_index
from ..memory.sharding import shard_weights
from ..memory.single_file import whole_pipelines_parts
from ..memory.vae import divide_vae_in_calls, parallelize_vae
from ..runtime.adapter import models_of, stepping_models_of
from ..sdxl.sdxl_xfuser import parallelize_unet
from ..wrapping.fp8 import enable_fp8_transfers
from .config import EngineConfig
from .loras import Commits
from .pipeline_spec import register_own_plan


@dataclass(frozen=True)
class Checkpoint:
    """What the engine has found out about the model, so that each rank loads the same."""

    pipeline_class: type[DiffusionPipeline]
    denoiser_classes: dict[str, Any]  # by the component's name
    loras: tuple[str, ...]  # that stay loaded
    scheduler: str | None
    flow_shift: float | None
    commits: Commits
    demands: tuple[Demand, ...]  # The first must fit. The weights are placed for the last that does.


def load(config: EngineConfig, checkpoint: Checkpoint, sharded: bool, limit: float) -> DiffusionPipeline:
    """On the host, unless it is sharded."""
    dtype, revision = getattr(torch, config.dtype), checkpoint.commits[config.source]
    if config.plan:
        register_own_plan(config.plan, next(iter(checkpoint.denoiser_classes.values())))
    parts, pipeline_class = (
        given_parts(config, checkpoint.denoiser_classes, checkpoint.commits),
        checkpoint.pipeline_class,
    )
    if sharded and not config.variant:  # A variant is read whole, and then sharded.
        pipe = load_pipeline(config.source, dtype=dtype, pipeline_class=pipeline_class, revision=revision, **parts)
    else:
        pipe = load_on_host(
            config.source, form_of(config, pipeline_class, revision), parts, limit, checkpoint.demands[0]
        )
    switch_on(pipe.vae, vae_switches(config))
    if config.attention_backend:
        for model in stepping_models_of(pipe):
            model.set_attention_backend(config.attention_backend)
    return pipe


def given_parts(config: EngineConfig, denoiser_classes: Mapping[str, Any], commits: Commits) -> dict[str, Any]:
    """The components that flags put in place of the checkpoint's own."""
    dtype, revision, parts = getattr(torch, config.dtype), commits[config.source], dict[str, Any]()
    index, first = read_index(config.source, revision), config.transformer
    own = {"config": config.source, "config_revision": revision}
    if config.single_file and "unet" in denoiser_classes:
        own_class, place = getattr(diffusers, index["_class_name"]), {"config": config.source, "revision": revision}
        unet = map_single_file(denoiser_classes["unet"], config.single_file, dtype, **own, subfolder="unet")
        parts = whole_pipelines_parts(own_class, config.single_file, dtype, unet=unet, **place)
    else:  # A transformer is shared without its encoders.
        first = first or config.single_file
    if config.controlnet:
        parts["controlnet"] = _controlnet_from(config.controlnet, commits[config.controlnet], dtype)
    for name, file in ((next(iter(denoiser_classes)), first), ("transformer_2", config.transformer_2)):
        if file:
            parts[name] = map_single_file(denoiser_classes[name], file, dtype, **own, subfolder=name)
    if config.vae:
        kinds = class_names_in(index)
        vae_class, vae_dtype = getattr(diffusers, kinds["vae"]), dtypes_for(kinds, dtype)["vae"]
        if Path(config.vae).is_file():
            parts["vae"] = map_single_file(vae_class, config.vae, vae_dtype, **own, subfolder="vae")
        else:
            parts["vae"] = _vae_from(vae_class, config.vae, commits[config.vae], vae_dtype)
    return parts


def _controlnet_from(source: str, revision: str | None, dtype: torch.dtype) -> Any:
    name = diffusers.AutoModel.load_config(source, revision=revision).get("_class_name", "")
    if not hasattr(diffusers, name):
        raise UsageError(f"{source} is no model of diffusers {diffusers.__version__}. Give a ControlNet in its format.")
    return map_pretrained(getattr(diffusers, name), source, "", revision, dtype)


def _vae_from(vae_class: Any, source: str, revision: str | None, dtype: torch.dtype) -> Any:
    """Its own folder, or a whole pipeline's."""
    try:
        read_index(source, revision)
        subfolder = "vae"
    except CheckpointError:
        subfolder = ""
    return map_pretrained(vae_class, source, subfolder, revision, dtype)


def form_of(config: EngineConfig, pipeline_class: type, revision: str | None) -> Form:
    quantize: Any = config.quantize
    return Form(getattr(torch, config.dtype), pipeline_class, revision, config.variant, quantize, vae_switches(config))


def vae_switches(config: EngineConfig) -> tuple[str, ...]:
    return tuple(name for name in ("enable_tiling", "enable_slicing") if getattr(config, name))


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


def scheduler_for(scheduler: Any, class_name: str | None, shift: float | None) -> Any:
    """From the checkpoint's."""
    scheduler = getattr(diffusers, class_name).from_config(scheduler.config) if class_name else scheduler
    if shift is None:
        return scheduler
    config = scheduler.config
    names = [name for name in ("flow_shift", "shift") if name in config and not config.get("use_dynamic_shifting")]
    if not names:
        raise UsageError(f"This model's {type(scheduler).__name__} takes no `flow_shift`. Leave it out.")
    return scheduler.from_config({**config, names[0]: shift, "_use_default_values": []})
