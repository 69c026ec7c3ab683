"""Finding and loading a modular pipeline's components, each of which may come from another repository."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
from diffusers import DiffusionPipeline, ModularPipeline
from huggingface_hub import snapshot_download
from torch import nn

from ..compat import component_specs
from ..errors import CheckpointError
from .components import Dtypes


def read_index(model: str, revision: str | None = None) -> dict[str, Any]:
    """The checkpoint's model_index.json or, if it has only that, its modular one."""
    try:
        return DiffusionPipeline.load_config(model, revision=revision)
    except OSError as error:
        try:
            return ModularPipeline.load_config(model, revision=revision)
        except OSError:
            raise CheckpointError(f"The model_index.json of {model} cannot be read. {error}") from None


def is_modular(model: str, pipeline_class: Any = DiffusionPipeline, revision: str | None = None) -> bool:
    """Whether a modular pipeline is asked for, or is all that the checkpoint has."""
    if pipeline_class is not DiffusionPipeline:
        return issubclass(pipeline_class, ModularPipeline)
    index = read_index(model, revision)
    return "_blocks_class_name" in index or issubclass(
        getattr(diffusers, index["_class_name"], object), ModularPipeline
    )


def modular_pipeline(model: str, revision: str | None) -> ModularPipeline:
    """With no component loaded. diffusers would take those of the same repository from its main branch."""
    pipe = ModularPipeline.from_pretrained(model, revision=revision)
    for spec in component_specs(pipe):
        if spec.pretrained_model_name_or_path == model:
            spec.revision = spec.revision or revision
    return pipe


def saved_components(pipe: ModularPipeline) -> dict[str, Any]:
    """The specification of each component that the checkpoint has."""
    specs = {name: pipe.get_component_spec(name) for name in pipe.pretrained_component_names}
    return {name: spec for name, spec in specs.items() if spec.pretrained_model_name_or_path and spec.type_hint}


def model_folders(pipe: ModularPipeline, given: Mapping[str, Any]) -> dict[str, tuple[type, Path]]:
    """The class and folder of each component that has weights, less those that were given."""
    return {
        name: (spec.type_hint, folder_of(spec.pretrained_model_name_or_path, spec.subfolder or "", spec.revision))
        for name, spec in saved_components(pipe).items()
        if name not in given and issubclass(spec.type_hint, nn.Module)
    }


def load_other_components(pipe: ModularPipeline, given: Mapping[str, Any], dtypes: Dtypes, **options: Any) -> None:
    """`load_components` would only log one that cannot be read."""
    loaded = {}
    for name, spec in diffusers.utils.logging.tqdm(saved_components(pipe).items(), desc="Loading components"):
        if name not in given:
            is_model = issubclass(spec.type_hint, nn.Module)
            loaded[name] = spec.load(torch_dtype=dtypes[name], **options) if is_model else spec.load()
    pipe.register_components(**loaded)
    pipe.update_components(**given)


def folder_of(
    repository: str, subfolder: str, revision: str | None, files: Sequence[str] = ("*.json", "*.safetensors")
) -> Path:
    if not Path(repository).is_dir():
        patterns = [str(Path(subfolder, pattern)) for pattern in files]
        repository = snapshot_download(repository, revision=revision, allow_patterns=patterns)
    return Path(repository, subfolder)
