"""Loading a pipeline on this rank, and giving it what the flags ask for."""

from argparse import Namespace
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from diffusers.hooks import apply_group_offloading

from ..cache.feature import enable_cache
from ..distributed.mesh import current_mesh
from ..errors import UsageError
from ..families import parallelize
from ..memory.loading import load_pipeline, load_stock_pipeline
from ..memory.sharding import shard_weights
from ..memory.vae import parallelize_vae
from ..runtime.adapter import DENOISERS, models_of, stepping_models_of
from ..runtime.division import enable_fp8_transfers
from ..sdxl.sdxl_xfuser import parallelize_unet
from .outline import Outline, defaults_of


def load(outline: Outline, pipeline_class: type[DiffusionPipeline], sharded: bool) -> DiffusionPipeline:
    options, parts = outline.options, {}
    dtype = getattr(torch, options.dtype)
    if options.controlnet:
        parts["controlnet"] = diffusers.AutoModel.from_pretrained(options.controlnet, torch_dtype=dtype)
    if options.transformer:
        name = next(name for name in DENOISERS if vars(outline.shell).get(name) is outline.denoiser)
        is_gguf = options.transformer.endswith(".gguf")
        quantisation = diffusers.GGUFQuantizationConfig(compute_dtype=dtype) if is_gguf else None
        parts[name] = type(outline.denoiser).from_single_file(
            options.transformer,
            config=options.model,
            subfolder=name,
            torch_dtype=dtype,
            quantization_config=quantisation,
        )
    if sharded and not options.variant:  # A variant is read whole, and then sharded.
        pipe = load_pipeline(options.model, dtype=dtype, pipeline_class=pipeline_class, **parts)
    else:
        pipe = load_stock_pipeline(options.model, dtype, pipeline_class, options.variant, **parts)
    for name in ("enable_tiling", "enable_slicing"):
        if getattr(options, name):
            getattr(pipe.vae, name)()
    if options.attention_backend:
        for model in stepping_models_of(pipe):
            model.set_attention_backend(options.attention_backend)
    if options.scheduler:
        pipe.scheduler = getattr(diffusers, options.scheduler).from_config(pipe.scheduler.config)
    return pipe


def place(pipe: DiffusionPipeline, options: Namespace, device: torch.device) -> None:
    if options.offload == "group":
        # With streams, each rank would keep a pinned copy of all weights in the host's memory.
        streams = {"use_stream": True, "low_cpu_mem_usage": True} if device.type == "cuda" else {}
        for model in models_of(pipe).values():
            apply_group_offloading(model, device, offload_type="leaf_level", **streams)
    elif options.offload:
        getattr(pipe, f"enable_{options.offload}_cpu_offload")(device=device)
    else:
        pipe.to(device)


def variant_of(pipe: DiffusionPipeline, pipeline_class: type[DiffusionPipeline]) -> DiffusionPipeline:
    """Another pipeline over the same models. `from_pipe` would convert them."""
    given: dict[str, Any] = {**pipe.config, **pipe.components}
    return pipeline_class(
        **{name: given.get(name, default) for name, default in defaults_of(pipeline_class.__init__).items()}
    )


def add_cache(pipe: DiffusionPipeline, options: Namespace) -> None:
    if options.cache:
        enable_cache(pipe, options.cache)


def divide(pipe: DiffusionPipeline, options: Namespace) -> None:
    if current_mesh().size == 1:
        return
    if options.unet_mode:
        warmup = {"warmup_steps": options.unet_warmup_steps} if options.unet_warmup_steps else {}
        parallelize_unet(pipe, options.unet_mode, **warmup)
    else:
        parallelize(pipe)
    if options.use_parallel_vae:
        parallelize_vae(pipe)
    if options.shard_dit:
        shard_weights(pipe, text_encoders=True)
    if options.use_fp8_comms:
        enable_fp8_transfers(pipe)


def with_flow_shift(scheduler: Any, shift: float | None) -> Any:
    if shift is None:
        return scheduler
    config = scheduler.config
    names = [name for name in ("flow_shift", "shift") if name in config and not config.get("use_dynamic_shifting")]
    if not names:
        raise UsageError(f"This model's {type(scheduler).__name__} takes no `flow_shift`. Leave it out.")
    return scheduler.from_config({**config, names[0]: shift, "_use_default_values": []})
