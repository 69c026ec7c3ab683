"""Loading a pipeline straight into its parallel, sharded form."""

import os
import warnings
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub.utils
import torch
import transformers
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.modular_pipelines import LoopSequentialPipelineBlocks
from torch import nn

from ..compat import looping_blocks
from ..distributed.cards import own_device
from ..distributed.mesh import Mesh, current_mesh
from ..runtime.adapter import DENOISERS, STEPPING_MODELS, is_text_encoder
from ..wrapping.division import divide, plan_of
from .checkpoint import check_weights, empty_model, fill, index_weights, load_whole, read_json
from .components import ClassNames, Dtypes, check_nothing_is_dropped, check_packages, class_names_in, dtypes_for
from .modular import is_modular, load_other_components, model_folders, modular_pipeline, read_index
from .sharding import shard, shard_weights


def load_pipeline(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.bfloat16,
    pipeline_class: type[DiffusionPipeline | ModularPipeline] = DiffusionPipeline,
    revision: str | None = None,
    **components: Any,
) -> DiffusionPipeline | ModularPipeline:
    """Load a pipeline with its tokens divided, and its denoisers and text encoders sharded.

    Each rank reads only its own rows of a denoiser's weights. Every rank of the replica must make this call.

    Args:
        model: A hub id or a folder, with safetensors weights.
        dtype: Of the weights. A VAE that its publisher keeps in fp32, such as Wan's, stays so.
        pipeline_class: By default the class that the checkpoint names. `ModularPipeline` asks for its modular form.
        revision: A branch, tag or commit on the hub.
        components: These replace the checkpoint's own, as in `from_pretrained`.

    Returns:
        The pipeline, on this rank's device.

    Raises:
        CheckpointError: A file is missing or damaged, or does not match its configuration.
        UnsupportedError: The denoiser has no plan or is quantised, `pipeline_class` has no place for one of the
            checkpoint's models, or a component needs a package that is not installed.

    Example:
        >>> pipe = wrapper.load_pipeline("Wan-AI/Wan2.2-T2V-A14B-Diffusers")
    """
    mesh = current_mesh()
    with mesh.collective_call():
        kinds = _checked_components(str(model), pipeline_class, revision, components)
        dtypes = dtypes_for(kinds, dtype)
        if is_modular(str(model), pipeline_class, revision):
            pipe = modular_pipeline(str(model), revision)
            components |= _load_models(model_folders(pipe, components), dtypes, mesh)
            load_other_components(pipe, components, dtypes)
        else:
            folder = Path(model)
            if not folder.is_dir():
                folder = Path(pipeline_class.download(str(model), revision=revision, use_safetensors=True))
            components |= _load_models(_model_folders(folder, components), dtypes, mesh)
            pipe = pipeline_class.from_pretrained(folder, torch_dtype=dtype, **components)
        mesh.barrier()
    return shard_weights(divide(pipe), text_encoders=True)


def load_stock_pipeline(
    model: str,
    dtype: torch.dtype,
    pipeline_class: Any = DiffusionPipeline,
    variant: str | None = None,
    revision: str | None = None,
    **components: Any,
) -> DiffusionPipeline | ModularPipeline:
    """Whole and unwrapped, on the CPU."""
    warnings.filterwarnings("ignore", "`torch_dtype`")  # The oldest diffusers that we support ignores `dtype`.
    kinds = _checked_components(model, pipeline_class, revision, components)
    dtypes = dtypes_for(kinds, dtype)
    if not is_modular(model, pipeline_class, revision):
        return pipeline_class.from_pretrained(
            model, torch_dtype=dict(dtypes), variant=variant, revision=revision, **components
        )
    pipe = modular_pipeline(model, revision)
    load_other_components(pipe, components, dtypes, **({"variant": variant} if variant else {}))
    return pipe


def hide_progress_bars(pipe: DiffusionPipeline | ModularPipeline | None = None, keep_loading: bool = False) -> None:
    """Those of this pipeline, and of the libraries. Every rank would show its own."""
    transformers.utils.logging.disable_progress_bar()  # It turns the hub's off too.
    if keep_loading:
        diffusers.utils.logging.enable_progress_bar()
        huggingface_hub.utils.enable_progress_bars()
    else:
        diffusers.utils.logging.disable_progress_bar()
    if isinstance(pipe, ModularPipeline):  # Its own method reaches only the outermost blocks.
        for block in looping_blocks(pipe):
            if isinstance(block, LoopSequentialPipelineBlocks):
                block.set_progress_bar_config(disable=True)
    elif pipe is not None:
        pipe.set_progress_bar_config(disable=True)


def _checked_components(model: str, pipeline_class: type, revision: str | None, given: dict[str, Any]) -> ClassNames:
    kinds = class_names_in(read_index(model, revision))
    to_load = {name: kind for name, kind in kinds.items() if name not in given}
    check_packages(to_load)
    check_nothing_is_dropped(pipeline_class, to_load)
    return kinds


def _load_models(sources: dict[str, tuple[type, Path]], dtypes: Dtypes, mesh: Mesh) -> dict[str, nn.Module]:
    """Each from its class and folder."""
    others = {name: source for name, source in sources.items() if name not in STEPPING_MODELS}
    denoisers = {name: empty_model(*sources[name], dtypes[name]) for name in STEPPING_MODELS if name in sources}
    for name, denoiser in denoisers.items():  # Before anything slow.
        check_weights(denoiser, sources[name][1])
        if name in DENOISERS:
            plan_of(denoiser)
    for _, folder in others.values():
        index_weights(folder)
    for name, denoiser in diffusers.utils.logging.tqdm(denoisers.items(), desc="Loading shards"):
        shards = shard(denoiser) if mesh.size > 1 else None
        origin = fill(denoiser, sources[name][1])
        if shards is not None:
            shards.note_filled(origin)
    return denoisers | _load_in_turns(others, dtypes, mesh)


def _load_in_turns(sources: dict[str, tuple[type, Path]], dtypes: Dtypes, mesh: Mesh) -> dict[str, nn.Module]:
    """These models' loaders rename weights, so they must read them whole. The ranks of a host take turns."""
    own_turn, models = int(os.environ.get("LOCAL_RANK", 0)), {}
    for turn in sorted(set(mesh.all_gather_number(own_turn))):
        own_error = None
        if turn == own_turn:
            try:
                models = {name: _load_one(name, *sources[name], dtypes[name], mesh) for name in sources}
            except ValueError as error:
                own_error = error
        if errors := list(filter(None, mesh.all_gather_object(own_error))):
            raise errors[0]  # On every rank, so the groups stay usable.
    return models


def _load_one(name: str, model_class: type, folder: Path, dtype: torch.dtype, mesh: Mesh) -> nn.Module:
    model = load_whole(model_class, folder, dtype)
    if is_text_encoder(name) and mesh.size > 1:
        shard(model)
    return model.to(own_device())


def _model_folders(folder: Path, given: dict[str, Any]) -> dict[str, tuple[type, Path]]:
    """The class and folder of each of the checkpoint's components that has weights, less those that were given."""
    libraries = {"diffusers": diffusers, "transformers": transformers}
    return {
        name: (getattr(libraries[entry[0]], entry[1]), folder / name)
        for name, entry in read_json(folder / "model_index.json").items()
        if isinstance(entry, list) and entry[0] in libraries and name not in given
        if name in DENOISERS or (folder / name / "config.json").exists()
    }
