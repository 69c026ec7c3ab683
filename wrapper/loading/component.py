"""One component of a checkpoint: its class, its configuration and where its weights lie. And the loader of a model."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import accelerate
import torch
from diffusers import ModelMixin
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from ..compat import fp32_modules_of, rename_old_weights
from ..devices.current import own_device
from ..errors import CheckpointError, UnsupportedError
from ..memory.blocks import size_in, slots_of
from ..memory.mapped_files import note_files, stamp_of
from ..memory.packed import PackedWeight
from ..memory.pages import Mappings, drop_pages
from ..memory.sharded_weights import block_lists
from ..memory.shared import shared_tensors
from ..memory.tensors import plain_parts
from ..traits import VISION_TOWERS
from .files import REMEDY, Folder, read_files, read_json
from .formats import weights_in
from .matching import check_file, check_shapes
from .naming import renamed
from .quantising import Quantisation, quantised


@dataclass(frozen=True)
class Component:
    name: str
    class_name: str
    kind: Any  # its class, or None for code that comes with a checkpoint, which is not ours to run
    folder: Folder  # with its configuration, and its weights unless it has a `file`
    dtype: torch.dtype
    variant: str | None = None
    quantize: Quantisation | None = None
    stays_packed: bool = True  # Weights that are to be sharded must be widened.
    sees_pictures: bool = True  # whether a text encoder needs its vision tower
    file: Path | None = None  # of the user's
    names: str = ""  # a pattern for those of the file's tensors that are this component's

    @property
    def is_model(self) -> bool:
        is_model = isinstance(self.kind, type) and issubclass(self.kind, ModelMixin | PreTrainedModel)
        return is_model and bool(getattr(self.kind, "config_class", None) or getattr(self.kind, "config_name", None))

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        config = read_json(self.folder.file("config.json"))
        return config if self.file is None else {key: config[key] for key in config.keys() - {"quantization_config"}}

    @property
    def has_known_size(self) -> bool:
        """Only its own loader knows the form of one that another library has quantised."""
        return not self.config.get("quantization_config")

    @functools.cached_property
    def empty(self) -> Any:
        """`new_empty`, for all who only look at it."""
        return self.new_empty()

    def new_empty(self) -> Any:
        """On the meta device, with each weight in the form that it will have. It raises for an unfit file."""
        model = self._built()
        stored = self._checked_weights(model, self._files(download=False)) if self.has_known_size else {}
        _assign(model, self._forms(model, stored))
        return model

    def cast_bytes(self) -> int:
        """Of its weights, those that cannot be mapped from their files, and so must fit in RAM."""
        matrices = (tensor for tensor in read_files(self._files(download=False)).tensors.values() if tensor.ndim > 1)
        stored = {tensor.dtype for tensor in matrices if type(tensor) is Tensor and tensor.itemsize > 1}
        stored = stored if self.file or self.folder.is_local else self.folder.dtypes_on_the_hub(self.variant)
        slots = list(slots_of(self.empty))
        if self.quantize or (self.file and not self.stays_packed):
            return size_in(iter(slots))
        is_cast = stored and self.dtype not in stored and torch.float8_e4m3fn not in stored
        return size_in(slot for slot in slots if is_cast and not isinstance(slot.weight, PackedWeight))

    @torch.inference_mode(False)
    def load(self) -> Any:
        """On the host, where all ranks of a machine share it. A weight that runs as it is stored is only mapped."""
        vars(self).pop("empty", None)  # The real model takes its room, which Python would never give back.
        files = self._files(download=True) if self.has_known_size else []
        if not files:
            return self._by_its_own_loader()
        stamps = {file: stamp_of(file) for file in files if file.exists()}
        model, (tensors, architecture) = self._built(), self._tensors(files)
        identity = f"{[(file.resolve(), stamp) for file, stamp in stamps.items()]} {self.names} {self.quantize}"
        if isinstance(model, PreTrainedModel) and self.file is None and not _has_packed(tensors):
            model = self._by_transformers(model, tensors, identity, files)
        else:
            names = self._checked_weights(model, files).keys()
            tensors = self._in_a_folders_names(model, tensors) if self.file is None else tensors
            weights = {name: item for name, item in renamed(model, tensors, architecture).items() if name in names}
            _assign(model, self._shared(weights, self._forms(model, weights), identity))
            if isinstance(model, ModelMixin):
                model.register_to_config(_name_or_path=str(self.folder))
        if (
            isinstance(model, PreTrainedModel)
            and model.can_generate()
            and "generation_config.json" in self.folder.names
        ):
            model.generation_config = GenerationConfig.from_dict(read_json(self.folder.file("generation_config.json")))
        note_files(model, stamps)
        return model

    def _files(self, download: bool) -> list[Path]:
        if self.file is not None:
            return [self.file]
        if not (download or self.folder.is_local):
            return []
        return [self.folder.file(name) for name in self.folder.weight_names(self.variant)]

    def _tensors(self, files: list[Path]) -> tuple[dict[str, Tensor], str]:
        """With the architecture that a GGUF file names."""
        contents = read_files(files)
        own = contents._replace(
            tensors={key: item for key, item in contents.tensors.items() if re.match(self.names, key)}
        )
        return weights_in(own, _listed(files)), contents.notes.get("architecture", "")

    def _built(self) -> Any:
        default = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)  # As the libraries do, so that computed buffers come out the same.
        try:
            with accelerate.init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
                if issubclass(self.kind, ModelMixin):
                    return self.kind.from_config(dict(self.config)).eval()
                model = self.kind(self.kind.config_class.from_dict(dict(self.config))).eval()
        finally:
            torch.set_default_dtype(default)
        model.tie_weights()
        return model

    def _checked_weights(self, model: Any, files: list[Path]) -> dict[str, Tensor]:
        """By the model's names. A folder may have weights that its model does not use, as some publishers' do."""
        tensors, architecture = self._tensors(files)
        if not files or (self.file is None and isinstance(model, PreTrainedModel) and not _has_packed(tensors)):
            return {}  # Only transformers knows all the names that its models have had.
        if not (self.sees_pictures or any(VISION_TOWERS.intersection(name.split(".")) for name in tensors)):
            _remove_vision_tower(model)  # llama.cpp keeps it in another file.
        if self.file is None and isinstance(model, ModelMixin):
            return check_shapes(model, self._in_a_folders_names(model, tensors), _listed(files))
        return check_file(model, tensors, architecture, _listed(files))

    def _in_a_folders_names(self, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(model, ModelMixin):
            return tensors
        return {name: tensors[old] for name, old in rename_old_weights(model, tensors).items()}

    def _forms(self, model: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of each weight, on the meta device."""
        blocks = [block for blocks in block_lists(model) for block in blocks] if self.quantize else []
        to_quantise = {id(layer.weight) for block in blocks for layer in block.modules() if type(layer) is nn.Linear}
        packable = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Linear | nn.Embedding)}
        forms, quantised_form = {}, functools.cache(lambda *form: self._quantised(_meta(*form)))
        weights = model.state_dict(keep_vars=True)
        for name in stored or weights:
            weight = weights[name]
            dtype = self._dtype_of(name, model) if weight.is_floating_point() else weight.dtype
            if id(weight) in to_quantise:
                forms[name] = quantised_form(weight.shape, dtype)
            elif isinstance(stored.get(name), PackedWeight) and id(weight) in packable and self.stays_packed:
                forms[name] = stored[name].to("meta").to(dtype)
            else:
                forms[name] = _meta(weight.shape, dtype)
        return forms

    def _dtype_of(self, name: str, model: Any) -> torch.dtype:
        is_kept = any(f".{kept}." in f".{name}." for kept in fp32_modules_of(model, self.dtype))
        return torch.float32 if is_kept else self.dtype

    def _quantised(self, weight: Tensor) -> Tensor:
        assert self.quantize is not None
        return quantised(weight, self.quantize)

    def _shared(self, weights: dict[str, Tensor], forms: dict[str, Tensor], identity: str) -> dict[str, Tensor]:
        """Those that do not have their forms yet are cast or quantised once for all ranks."""

        def is_quantised(name: str) -> bool:
            return (
                bool(self.quantize) and type(forms[name]) is not Tensor and not _are_alike(forms[name], weights[name])
            )

        @contextmanager
        def making(name: str) -> Iterator[Tensor]:
            weight = weights[name]
            if is_quantised(name) or isinstance(weight, PackedWeight):
                weight = weight.to(own_device(), forms[name].dtype)
                weight = weight.widened() if isinstance(weight, PackedWeight) else weight
            yield self._quantised(weight) if is_quantised(name) else weight
            for part, origin in zip(parts := plain_parts(weights[name]), mappings.origins_of(parts), strict=True):
                if origin is not None:  # They would count as this process's memory.
                    drop_pages(part)

        mappings = Mappings()
        to_make = {name: form for name, form in forms.items() if not _are_alike(form, weights[name])}
        mapped = {name: _in_dtype(weights[name], forms[name].dtype) for name in forms.keys() - to_make}
        return mapped | shared_tensors(f"{identity} {[form.dtype for form in to_make.values()]}", to_make, making)

    def _by_transformers(self, empty: Any, tensors: dict[str, Tensor], identity: str, files: list[Path]) -> Any:
        """Its loader renames and ties the weights, and takes without a copy those that have their dtype already."""
        forms = {
            name: _meta(tensor.shape, self._dtype_of(name, empty) if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in tensors.items()
        }
        config = self.kind.config_class.from_dict(dict(self.config))
        return self._from_pretrained(
            _listed(files), None, config=config, state_dict=self._shared(tensors, forms, identity)
        )

    def _by_its_own_loader(self) -> Any:
        """For weights that were saved quantised, or not as safetensors. Each rank gets a copy."""
        if self.quantize:
            raise UnsupportedError(
                f"This model's `{self.name}` is quantised already, or not in safetensors. Leave `quantize` out."
            )
        if not any(name.endswith((".safetensors", ".bin")) for name in self.folder.names):
            stem = "diffusion_pytorch_model" if issubclass(self.kind, ModelMixin) else "model"
            raise CheckpointError(f"{self.folder}/{stem}.safetensors is missing. {REMEDY}")
        has_variant = any(f".{self.variant}" in name for name in self.folder.names)
        options = {**self.folder.place, "variant": self.variant if has_variant else None}
        return self._from_pretrained(str(self.folder), self.folder.repository, **options)

    def _from_pretrained(self, subject: str, source: str | None, **options: Any) -> Any:
        """It would make up missing weights with only a warning."""
        model, report = self.kind.from_pretrained(
            source, torch_dtype=self.dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
        for misfit in (*report["missing_keys"], *report["mismatched_keys"]):
            raise CheckpointError(f"{subject} does not match {self.folder}/config.json at {misfit}. {REMEDY}")
        return model


def _assign(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Tied weights stay tied."""
    old = model.state_dict(keep_vars=True)
    new = {id(old[name]): weight for name, weight in weights.items()}
    for key, weight in {id(slot.weight): slot.weight for slot in slots_of(model)}.items():
        if key in new and isinstance(weight, nn.Parameter):
            is_plain = type(new[key]) is Tensor
            new[key] = nn.Parameter(new[key], weight.requires_grad and is_plain)
    for holder, name, weight in list(slots_of(model)):
        holder[name] = new.get(id(weight), weight)


def _are_alike(form: Tensor, weight: Tensor) -> bool:
    def layout(tensor: Tensor) -> object:
        return type(tensor), [(part.dtype, part.shape) for part in plain_parts(tensor)]

    return layout(form) == layout(weight) and weight.is_contiguous()


def _in_dtype(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.with_parts(lambda part: part, dtype) if isinstance(weight, PackedWeight) else weight


def _has_packed(tensors: dict[str, Tensor]) -> bool:
    return any(isinstance(tensor, PackedWeight) for tensor in tensors.values())


def _remove_vision_tower(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name in VISION_TOWERS.intersection(dict(module.named_children())):
            setattr(module, name, None)


def _meta(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _listed(files: list[Path]) -> str:
    return ", ".join(map(str, files))
