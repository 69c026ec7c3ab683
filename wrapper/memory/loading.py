"""Loading a pipeline straight into its parallel form: placed within a limit, or sharded."""

import os
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline, ModularPipeline
from torch import nn

from ..devices.current import own_device
from ..distributed.mesh import Mesh, current_mesh
from ..errors import UnsupportedError, UsageError
from ..runtime.adapter import DENOISERS, STEPPING_MODELS, is_text_encoder
from ..wrapping.division import divide, plan_of
from .activations import Demand
from .checkpoint import check_weights, empty_model, fill, index_weights, load_whole
from .choice import checked_limit
from .components import Dtypes, dtypes_for
from .fitting import Form, fit, limits_with, load_on_host
from .headers import read_json
from .modular import is_modular, load_other_components, model_folders, modular_pipeline
from .quantising import Quantisation
from .sharding import shard, shard_weights
from .stock import checked_components, named_class


def load_pipeline(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.bfloat16,
    pipeline_class: type[DiffusionPipeline | ModularPipeline] = DiffusionPipeline,
    revision: str | None = None,
    memory_limit: str | int | None = None,
    quantize: Quantisation | None = None,
    **components: Any,
) -> DiffusionPipeline | ModularPipeline:
    """Load a pipeline with its tokens divided. Every rank of the replica must make this call.

    With a `memory_limit`, the ranks of a machine share one copy of the weights, and each call places them in the
    fastest way that fits. With none, the denoisers and text encoders are sharded, and must be safetensors.

    Args:
        model: A hub id or a folder.
        dtype: Of the weights. A VAE that its publisher keeps in fp32, such as Wan's, stays so.
        pipeline_class: By default the class that the checkpoint names. `ModularPipeline` asks for its modular form.
        revision: A branch, tag or commit on the hub.
        memory_limit: What a rank may take of its card: "auto" for what is free, a size such as "20GB", or bytes.
        quantize: "fp8" or "int8", an approximation, for the denoisers' blocks. It needs a `memory_limit`, and torchao.
        components: These replace the checkpoint's own, as in `from_pretrained`.

    Returns:
        The pipeline, which runs on this rank's device. Do not move it.

    Raises:
        UsageError: Nothing fits the limit, or an argument makes no sense.
        CheckpointError: A file is missing or damaged, or does not match its configuration.
        UnsupportedError: The denoiser has no plan or is quantised, `pipeline_class` has no place for one of the
            checkpoint's models, or a component needs a package that is not installed.

    Example:
        >>> pipe = wrapper.load_pipeline("Wan-AI/Wan2.2-T2V-A14B-Diffusers", memory_limit="auto")
    """
    mesh = current_mesh()
    if memory_limit is None:
        if quantize:
            raise UsageError('Quantised weights cannot be sharded. Give memory_limit="auto" as well.')
        return _load_sharded(str(model), dtype, pipeline_class, revision, components, mesh)
    with mesh.collective_call():
        limits = limits_with(components.values(), checked_limit(memory_limit), mesh)
        pipe = load_on_host(
            str(model), Form(dtype, pipeline_class, revision, None, quantize), components, limits.least, Demand()
        )
        fit(divide(pipe) if mesh.size > 1 else pipe, limits, mesh)
    return pipe


def _load_sharded(
    model: str, dtype: torch.dtype, pipeline_class: Any, revision: str | None, components: dict[str, Any], mesh: Mesh
) -> DiffusionPipeline | ModularPipeline:
    """Each rank reads only its own rows of a denoiser's weights."""
    with mesh.collective_call():
        kinds = checked_components(model, pipeline_class, revision, components)
        dtypes = dtypes_for(kinds, dtype)
        if is_modular(model, pipeline_class, revision):
            pipe = modular_pipeline(model, revision)
            components |= _load_models(model_folders(pipe, components), dtypes, mesh)
            load_other_components(pipe, components, dtypes)
        else:
            folder = Path(model)
            if not folder.is_dir():
                folder = Path(pipeline_class.download(model, revision=revision, use_safetensors=True))
            components |= _load_models(_model_folders(folder, components), dtypes, mesh)
            pipe = named_class(model, pipeline_class, revision).from_pretrained(folder, torch_dtype=dtype, **components)
        mesh.barrier()
    return shard_weights(divide(pipe), text_encoders=True)


def _load_models(sources: dict[str, tuple[type, Path]], dtypes: Dtypes, mesh: Mesh) -> dict[str, nn.Module]:
    """Each from its class and folder."""
    others = {name: source for name, source in sources.items() if name not in STEPPING_MODELS}
    denoisers = {name: _empty_denoiser(*sources[name], dtypes[name]) for name in STEPPING_MODELS if name in sources}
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


def _empty_denoiser(model_class: Any, folder: Path, dtype: torch.dtype) -> Any:
    if (config := read_json(folder / "config.json")).get("quantization_config"):
        raise UnsupportedError(
            f'{folder / "config.json"} is of a quantised model, which cannot be sharded. Give memory_limit="auto".'
        )
    return empty_model(model_class, config, dtype)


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
