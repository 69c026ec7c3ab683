"""A checkpoint in any form, as its index, its configurations and its files' headers describe it."""

import functools
import importlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline, ModularPipeline

from ..compat import component_specs, guess_base_model, missing_backends, parts_taken_by
from ..errors import CheckpointError, UnsupportedError, UsageError
from ..hub import is_file, local_file
from ..memory.blocks import size_in, slots_of
from ..memory.machine import check_host_has_room
from ..runtime.adapter import DENOISERS, is_text_encoder
from ..traits import SCHEDULER_MARKS, WITH_FP32_VAE
from .component import Component
from .digests import content_of
from .files import Folder, read_files, read_json
from .naming import OTHER_PARTS
from .quantising import Quantisation, check_quantisation

_BYTES_FOR_A_LAYER = 10_000  # as measured on FLUX, with what building and checking it leave behind


@dataclass(frozen=True)
class Checkpoint:
    """It reads no weights, and downloads none but files that are named one by one."""

    source: str  # the folder or hub id with the index
    dtype: torch.dtype = torch.bfloat16
    pipeline_class: Any = DiffusionPipeline  # which stands for the one that the index names
    revision: str | None = None
    variant: str | None = None
    quantize: Quantisation | None = None
    single_file: str | None = None  # with the denoiser, and perhaps other parts, in place of the source's
    replacements: Mapping[str, str] = field(default_factory=dict)  # for a component: a file, a folder or a hub id
    commits: Mapping[str, str | None] = field(default_factory=dict)  # of those that are on the hub
    given: Collection[str] = ()  # the components that the caller has loaded
    stays_packed: bool = True

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        return read_index(self.source, self.revision)

    @functools.cached_property
    def is_modular(self) -> bool:
        """Whether a modular pipeline is asked for, or is all that the checkpoint has."""
        if self.pipeline_class is not DiffusionPipeline:
            return issubclass(self.pipeline_class, ModularPipeline)
        named = getattr(diffusers, str(self.index["_class_name"]), object)
        return "_blocks_class_name" in self.index or issubclass(named, ModularPipeline)

    @functools.cached_property
    def components(self) -> dict[str, Component]:
        """Less those that were given."""
        saved = list(self._saved())
        has_fp32_vae = any(item.name in DENOISERS and item.class_name.startswith(WITH_FP32_VAE) for item in saved)
        sees_pictures = any("processor" in item.name for item in saved)
        components = {item.name: item for item in saved}
        components |= dict(self._in_the_single_file(components))
        components |= {name: self._replaced(name, components) for name in self.replacements}
        return {
            name: replace(
                component,
                dtype=torch.float32 if name == "vae" and has_fp32_vae else self.dtype,
                quantize=self.quantize if name in DENOISERS else None,
                stays_packed=self.stays_packed,
                sees_pictures=sees_pictures,
            )
            for name, component in components.items()
            if name not in self.given
        }

    @property
    def models(self) -> dict[str, Component]:
        return {name: component for name, component in self.components.items() if component.is_model}

    def empty_models(self) -> dict[str, Any]:
        """On the meta device. It raises for a file that is damaged, or does not fit its model."""
        return {name: model.empty for name, model in self.models.items() if model.has_known_size}

    def host_bytes(self) -> tuple[int, int]:
        """Of the weights that are cast or quantised as they load, and of those that are mapped from their files."""
        cast = sum(self.models[name].cast_bytes() for name in self.empty_models())
        return cast, sum(size_in(slots_of(model)) for model in self.empty_models().values()) - cast

    def bytes_of_a_rank(self) -> int:
        """What each rank holds for itself beside the weights: the Python objects of the models' layers."""
        return _BYTES_FOR_A_LAYER * sum(len(list(model.modules())) for model in self.empty_models().values())

    def digests(self) -> dict[str, str]:
        """What stands for the bytes of each file, folder or hub id that it is made from, as they are now."""
        commits = {**self.commits, self.source: self.revision}
        sources = filter(None, [self.source, self.single_file, *self.replacements.values()])
        return {source: content_of(source, commits.get(source)) for source in sources}

    def scheduler_changes(self) -> dict[str, Any]:
        names = read_files([self._file(self.single_file)]).tensors.keys() if self.single_file else set()
        return {key: value for name in names & SCHEDULER_MARKS.keys() for key, value in SCHEDULER_MARKS[name].items()}

    def check(self) -> None:
        """Raise for all that would keep it from loading, but for the host's memory."""
        check_quantisation(self.quantize)
        if self.quantize and set(self.given) & set(DENOISERS):
            raise UnsupportedError(
                "Only denoisers that are loaded here are quantised. Quantise yours before you give it."
            )
        for name, component in self.components.items():
            if packages := missing_backends(component.kind):
                raise UnsupportedError(
                    f"This model's `{name}`, a {component.class_name}, needs {' and '.join(packages)}. "
                    f"Install it for your torch with: pip install {' '.join(packages)}"
                )
        check_nothing_is_dropped(self.pipeline_class, self.components)
        self.empty_models()

    def check_host_has_room(self) -> None:
        check_host_has_room(*self.host_bytes())

    def modular_pipeline(self) -> ModularPipeline:
        """With no component loaded. diffusers would take those of the same repository from its main branch."""
        pipe = ModularPipeline.from_pretrained(self.source, revision=self.revision)
        for spec in component_specs(pipe):
            if spec.pretrained_model_name_or_path == self.source:
                spec.revision = spec.revision or self.revision
        return pipe

    def _saved(self) -> Iterator[Component]:
        if self.is_modular:  # Each component may come from another repository.
            for spec in component_specs(self.modular_pipeline()):
                if spec.pretrained_model_name_or_path and spec.type_hint:
                    folder = Folder(spec.pretrained_model_name_or_path, spec.subfolder or "", spec.revision)
                    yield Component(
                        spec.name, spec.type_hint.__name__, spec.type_hint, folder, self.dtype, self.variant
                    )
            return
        for name, entry in self.index.items():
            if isinstance(entry, list | tuple) and len(entry) > 1 and isinstance(entry[1], str):
                folder = Folder(self.source, name, self.revision)
                yield Component(name, entry[1], _class_in(*entry[:2]), folder, self.dtype, self.variant)

    def _in_the_single_file(self, saved: Mapping[str, Component]) -> Iterator[tuple[str, Component]]:
        """The first denoiser gets all tensors that have no other part's prefix."""
        if not self.single_file:
            return
        file, taken = self._file(self.single_file), []
        names = read_files([file]).tensors
        for pattern, candidates in OTHER_PARTS.items():
            name = next(filter(saved.__contains__, candidates), None)
            if name and any(re.match(pattern, each) for each in names):
                taken.append(pattern)
                yield name, replace(saved[name], file=file, names=pattern)
        for name in [name for name in DENOISERS if name in saved][:1]:
            yield name, replace(saved[name], file=file, names=f"(?!{'|'.join(taken)})" if taken else "")

    def _replaced(self, name: str, saved: Mapping[str, Component]) -> Component:
        source = self.replacements[name]
        if name == "controlnet":
            if is_file(source):
                raise UsageError("A ControlNet needs its configuration. Give its folder or hub id.", setting=name)
            folder = Folder(source, "", self.commits.get(source))
            class_name = read_json(folder.file("config.json")).get("_class_name", "")
            if not hasattr(diffusers, class_name):
                raise UsageError(f"{source} is no model of diffusers. Give a ControlNet in its format.", setting=name)
            return Component(name, class_name, getattr(diffusers, class_name), folder, self.dtype)
        if name not in saved or not saved[name].is_model:
            has = ", ".join(name for name, component in saved.items() if component.is_model)
            raise UsageError(f"This model has no `{name}`, but only {has}. Leave out --{name}.", setting=name)
        if is_file(source):
            return replace(saved[name], file=self._file(source), names="")
        folder = Folder(source, "", self.commits.get(source))  # Its own, or a whole pipeline's.
        folder = replace(folder, subfolder=name) if "model_index.json" in folder.names else folder
        return replace(saved[name], folder=folder, variant=None, file=None)

    def _file(self, source: str) -> Path:
        return local_file(source, self.commits.get(source))


def read_index(source: str, revision: str | None = None) -> dict[str, Any]:
    """The checkpoint's model_index.json or, if it has only that, its modular one."""
    try:
        return DiffusionPipeline.load_config(source, revision=revision)
    except OSError as error:
        try:
            return ModularPipeline.load_config(source, revision=revision)
        except OSError:
            raise CheckpointError(f"The model_index.json of {source} cannot be read. {error}") from None


def base_model_of(single_file: str) -> str:
    """The hub id of the model that diffusers knows it for."""
    if (hub_id := guess_base_model(read_files([local_file(single_file)]).tensors)) is None:
        raise UsageError(
            f"{single_file} does not say which model it is for. Give that model as --model and this file as "
            "--transformer, or name the model with --model_config.",
            setting="model",
        )
    return hub_id


def dropped_by(pipeline_class: type, components: Collection[str]) -> list[str]:
    """The denoisers and text encoders for which the class has no place. diffusers would leave them out."""
    if pipeline_class is DiffusionPipeline or not issubclass(pipeline_class, DiffusionPipeline):
        return []
    needed = [name for name in components if name in DENOISERS or is_text_encoder(name)]
    return [name for name in needed if name not in parts_taken_by(pipeline_class)]


def check_nothing_is_dropped(pipeline_class: type, components: Collection[str]) -> None:
    if dropped := dropped_by(pipeline_class, components):
        raise UnsupportedError(
            f"{pipeline_class.__name__} has no place for this checkpoint's `{dropped[0]}`, and the result would be "
            "wrong without it. Choose a pipeline that takes it."
        )


def _class_in(library: str, class_name: str) -> Any:
    module = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
    with suppress(ImportError, AttributeError):
        return getattr(importlib.import_module(module), class_name)
    return None
