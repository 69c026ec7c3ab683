"""A checkpoint's models, as their configurations describe them, before any weight is downloaded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline, ModelMixin
from transformers import PreTrainedModel

from ..errors import UnsupportedError
from ..runtime.adapter import DENOISERS
from .components import Dtypes
from .headers import Folder, read_json
from .mapped import empty_from
from .modular import is_modular, modular_pipeline, read_index, saved_components
from .quantising import Quantisation

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


@dataclass(frozen=True)
class Source:
    model_class: Any
    repository: str  # a hub id or a folder
    subfolder: str
    revision: str | None

    def config(self) -> dict[str, Any]:
        if Path(self.repository).is_dir():
            return read_json(Path(self.repository, self.subfolder, "config.json"))
        return diffusers.AutoModel.load_config(self.repository, subfolder=self.subfolder, revision=self.revision)

    def stored_dtypes(self, variant: str | None) -> set[torch.dtype]:
        """Of its matrices. On the hub, it downloads only the files' headers."""
        folder = Folder(self.repository, self.subfolder, self.revision)
        return {stored.dtype for stored in folder.tensors(variant).values() if len(stored.shape) > 1}


def sources_of(model: str, pipeline_class: Any = DiffusionPipeline, revision: str | None = None) -> dict[str, Source]:
    """Of the components that are models of diffusers or transformers."""
    if is_modular(model, pipeline_class, revision):
        found = {
            name: Source(spec.type_hint, spec.pretrained_model_name_or_path, spec.subfolder or "", spec.revision)
            for name, spec in saved_components(modular_pipeline(model, revision)).items()
        }
    else:
        found = {
            name: Source(getattr(_LIBRARIES[entry[0]], entry[1], None), model, name, revision)
            for name, entry in read_index(model, revision).items()
            if isinstance(entry, list) and entry[0] in _LIBRARIES
        }
    return {name: source for name, source in found.items() if _is_a_model(source.model_class)}


def empty_models(
    sources: dict[str, Source], dtypes: Dtypes, quantize: Quantisation | None, given: Collection[str] = ()
) -> Iterator[tuple[str, torch.nn.Module]]:
    """On the meta device. One that was saved quantised is left out, since only its own loader knows its form."""
    for name, source in sources.items():
        if name in given:
            continue
        config, own = source.config(), quantize if name in DENOISERS else None
        if not config.get("quantization_config"):
            yield name, empty_from(source.model_class, config, dtypes[name], own)
        elif own:
            raise UnsupportedError(f"This model's `{name}` is quantised already. Leave `quantize` out.")


def _is_a_model(found: object) -> bool:
    is_model = isinstance(found, type) and issubclass(found, ModelMixin | PreTrainedModel)
    return is_model and bool(getattr(found, "config_class", None) or getattr(found, "config_name", None))
