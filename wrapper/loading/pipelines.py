"""Loading a checkpoint's pipeline: onto the host, or straight into its parallel form."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import diffusers
import huggingface_hub.utils
import torch
import transformers
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.modular_pipelines import LoopSequentialPipelineBlocks
from torch import nn

from ..aliases import RECIPES, recipe_named, resolve_model, with_recipes_loras
from ..compat import looping_blocks
from ..distributed.mesh import current_mesh
from ..errors import UnsupportedError, UsageError
from ..hub import checked_loras, is_file
from ..memory.choice import Machine, checked_limit, choose
from ..memory.placement import limits_with, place_within
from ..memory.sharding import shard_weights
from ..memory.survey import sizes_of, unwrapped_parts
from ..plans.geometry import Demand
from ..runtime.adapter import DENOISERS, models_of
from ..runtime.features import set_setup, setup_of
from ..wrapping.division import divide, plan_of
from ..wrapping.pipeline import take_over_calls
from .checkpoint import Checkpoint, base_model_of
from .loras import Loras
from .quantising import Quantisation
from .schedulers import scheduler_for

_Path = str | os.PathLike[str]


def load_pipeline(
    model: _Path,
    *,
    dtype: torch.dtype = torch.bfloat16,
    pipeline_class: type[DiffusionPipeline | ModularPipeline] = DiffusionPipeline,
    revision: str | None = None,
    memory_limit: str | int | None = None,
    quantize: Quantisation | None = None,
    model_config: _Path | None = None,
    lora: _Path | Sequence[_Path] = (),
    lora_scale: float | Sequence[float] | None = None,
    **components: Any,
) -> DiffusionPipeline | ModularPipeline:
    """Load a pipeline with its tokens divided. Every rank of the replica must make this call.

    With a `memory_limit`, the ranks of a machine share one copy of the weights, and each call places them in the
    fastest way that fits. With none, the denoisers and text encoders are sharded.

    Args:
        model: A hub id, a folder, a single file, or a few-step recipe, whose settings become the calls' defaults.
        dtype: Of the weights. A VAE that its publisher keeps in fp32, such as Wan's, stays so.
        pipeline_class: By default the class that the checkpoint names. `ModularPipeline` asks for its modular form.
        revision: A branch, tag or commit on the hub.
        memory_limit: What a rank may take of its card: "auto" for what is free, a size such as "20GB", or bytes.
        quantize: An approximation for the denoisers' blocks, as the command's flag. It needs a `memory_limit`.
        model_config: For a single file, the hub id or folder with its configuration and its other parts.
        lora: One or several. Every tensor in them is applied, or they are refused.
        lora_scale: One, or one for each.
        components: These replace the checkpoint's own. Each is an object, as in `from_pretrained`, or a file, a folder
            or a hub id.

    Returns:
        The pipeline, which runs on this rank's device. Do not move it.

    Raises:
        UsageError: Nothing fits the limit, or an argument makes no sense.
        CheckpointError: A file is missing or damaged, or does not match its model.
        UnsupportedError: The denoiser has no plan, `pipeline_class` has no place for one of the checkpoint's models,
            or a component needs a package that is not installed.

    Example:
        >>> pipe = wrapper.load_pipeline("Qwen/Qwen-Image", transformer="qwen-image-Q4_K_M.gguf", memory_limit="auto")
    """
    mesh, name, is_sharded = current_mesh(), os.fspath(model), memory_limit is None
    if is_sharded and quantize:
        raise UsageError('Quantised weights cannot be sharded. Give memory_limit="auto" as well.')
    named = {key: os.fspath(item) for key, item in components.items() if isinstance(item, str | os.PathLike)}
    given = {key: item for key, item in components.items() if key not in named}
    with mesh.collective_call():
        single_file = name if is_file(name) else None
        source = resolve_model(os.fspath(model_config or base_model_of(name)) if single_file else name)[0]
        form = dtype, pipeline_class, revision, None, quantize
        checkpoint = Checkpoint(source, *form, single_file, named, given=given.keys(), stays_packed=not is_sharded)
        limits = None if is_sharded else limits_with(given.values(), checked_limit(memory_limit), mesh)
        checkpoint.check()
        for denoiser in (checkpoint.models[key] for key in checkpoint.models.keys() & DENOISERS):
            if is_sharded and not denoiser.has_known_size:
                raise UnsupportedError(
                    f"{denoiser.folder}/config.json is of a quantised model, which cannot be sharded. "
                    'Give memory_limit="auto".'
                )
            if mesh.size > 1:
                plan_of(denoiser.empty)  # For its error, before anything slow.
        pipe = load_on_host(checkpoint, given, inf if limits is None else limits.least, Demand())
        _follow(RECIPES[recipe][1] if (recipe := recipe_named(name)) else {}, pipe, *checked_loras(lora, lora_scale))
        if limits is not None:
            place_within(limits, divide(pipe) if mesh.size > 1 else pipe, mesh)
            return pipe
        mesh.barrier()
    return shard_weights(divide(pipe), text_encoders=True)


def load_on_host(
    checkpoint: Checkpoint, given: Mapping[str, Any], limit: float, demand: Demand
) -> DiffusionPipeline | ModularPipeline:
    """Unwrapped. Before any weight is downloaded, it raises if the card or the RAM is too small."""
    warnings.filterwarnings("ignore", "`torch_dtype`")  # The oldest diffusers that we support ignores `dtype`.
    checkpoint.check()
    _check_card_has_room(checkpoint, given, limit, demand)
    checkpoint.check_host_has_room()
    models = diffusers.utils.logging.tqdm(checkpoint.models.items(), desc="Loading weights")
    parts = {name: component.load() for name, component in models} | dict(given)
    pipe = _modular(checkpoint, parts) if checkpoint.is_modular else _classic(checkpoint, parts)
    for name in checkpoint.replacements.keys() - models_of(pipe).keys():
        raise UsageError(f"{type(pipe).__name__} has no place for a `{name}`. Choose another pipeline.", setting=name)
    if changes := checkpoint.scheduler_changes():
        pipe.scheduler = scheduler_for(pipe.scheduler, settings=changes)
    return pipe


def hide_progress_bars(pipe: DiffusionPipeline | ModularPipeline | None = None, keep_downloads: bool = False) -> None:
    """Those of this pipeline, and of the libraries. Every rank would show its own."""
    transformers.utils.logging.disable_progress_bar()  # It turns the hub's off too.
    diffusers.utils.logging.disable_progress_bar()
    if keep_downloads:  # They can take an hour.
        huggingface_hub.utils.enable_progress_bars()
    if isinstance(pipe, ModularPipeline):  # Its own method reaches only the outermost blocks.
        for block in looping_blocks(pipe):
            if isinstance(block, LoopSequentialPipelineBlocks):
                block.set_progress_bar_config(disable=True)
    elif pipe is not None:
        pipe.set_progress_bar_config(disable=True)


def _check_card_has_room(checkpoint: Checkpoint, given: Mapping[str, Any], limit: float, demand: Demand) -> None:
    known = checkpoint.empty_models() | {name: part for name, part in given.items() if isinstance(part, nn.Module)}
    if limit < inf and known.keys() & DENOISERS:
        choose(sizes_of(unwrapped_parts(known), demand, current_mesh().degrees), Machine(limit))


def _classic(checkpoint: Checkpoint, parts: dict[str, Any]) -> DiffusionPipeline:
    """diffusers loads the rest, and downloads nothing of the parts that it is given."""
    kind = checkpoint.pipeline_class
    if kind is DiffusionPipeline:  # It would ignore an optional component that it is given, such as Wan's transformer.
        kind = getattr(diffusers, str(checkpoint.index["_class_name"]), kind)
    place = {"variant": checkpoint.variant, "revision": checkpoint.revision}
    return kind.from_pretrained(checkpoint.source, torch_dtype=checkpoint.dtype, **place, **parts)


def _modular(checkpoint: Checkpoint, parts: dict[str, Any]) -> ModularPipeline:
    """`load_components` would only log one that cannot be read."""
    pipe, others = checkpoint.modular_pipeline(), {}
    for name in checkpoint.components.keys() - parts:
        spec = pipe.get_component_spec(name)
        others[name] = spec.load(torch_dtype=checkpoint.dtype) if issubclass(spec.type_hint, nn.Module) else spec.load()
    pipe.register_components(**others)
    pipe.update_components(**parts)
    return pipe


def _follow(recipe: Mapping[str, Any], pipe: DiffusionPipeline, loras: Sequence[str], scales: Sequence[float]) -> None:
    """Give the pipeline a recipe's schedule and defaults, its LoRAs and the user's."""
    Loras(pipe).use(*with_recipes_loras(recipe, loras, scales))
    if recipe:
        schedule = [recipe.get(name) for name in ("scheduler", "scheduler_config", "flow_shift", "sigmas")]
        pipe.scheduler = scheduler_for(pipe.scheduler, *schedule)
        set_setup(pipe, replace(setup_of(pipe), defaults=recipe))
        take_over_calls(pipe)
