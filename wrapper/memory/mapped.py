"""Models whose weights wait on the host, where all ranks of a machine share them.

A weight is mapped from its file if that has the dtype in which it runs. Any other is cast or quantised once.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import accelerate
import gguf
import torch
from diffusers import GGUFQuantizationConfig, ModelMixin
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter
from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from ..compat import fp32_modules_of, rename_old_weights
from ..devices.current import own_device
from ..errors import CheckpointError, UnsupportedError
from .checkpoint import check_shapes, empty_model, refuse_misfits
from .headers import tensors_in, weight_files
from .modular import folder_of
from .quantising import Quantisation, quantise_forms, quantised
from .shared import shared_tensors
from .tensors import plain_parts

_FILES = "_mapped_files"  # of a model: each file's inode, size and time, as they were when it was mapped
# Such repositories often hold the same weights in several forms.
_PLAIN_WEIGHTS = ("config.json", "diffusion_pytorch_model.safetensors*", "diffusion_pytorch_model-*.safetensors")


def empty_from(model_class: Any, config: Mapping[str, Any], dtype: torch.dtype, quantize: Quantisation | None) -> Any:
    """A model of diffusers or transformers, with its weights on the meta device in the form that they will have."""
    if issubclass(model_class, ModelMixin):
        model = empty_model(model_class, config, dtype)
    else:
        with accelerate.init_empty_weights():
            model = model_class(model_class.config_class.from_dict(dict(config))).to(dtype)
        model.tie_weights()
    if quantize:
        quantise_forms(model, quantize)
    return model


def map_model(empty: Any, folder: Path, files: list[Path], dtype: torch.dtype, quantize: Quantisation | None) -> Any:
    """The model that `from_pretrained` would give for the class and the configuration of `empty`."""
    stored = tensors_in(files)
    if isinstance(empty, ModelMixin):
        names = rename_old_weights(empty, stored)
        forms = empty.state_dict(keep_vars=True)
        check_shapes(forms, {name: stored[old] for name, old in names.items()}, files, folder)
        weights = _read(files, {names[name]: form for name, form in forms.items()}.get, quantize)
        empty.load_state_dict({name: weights[names[name]] for name in forms}, assign=True)
        empty.register_to_config(_name_or_path=str(folder))
        model = empty
    else:
        model = _transformers_model(empty, folder, files, dtype)
    return _noting(model, files)


def map_pretrained(
    model_class: Any, source: str, subfolder: str, revision: str | None, dtype: torch.dtype
) -> nn.Module:
    """One of diffusers' models, from a folder or the hub. Only plain safetensors can be shared."""
    config = model_class.load_config(source, subfolder=subfolder, revision=revision)
    if not config.get("quantization_config"):
        folder = folder_of(source, subfolder, revision, _PLAIN_WEIGHTS)
        if files := weight_files(folder):
            return map_model(empty_model(model_class, config, dtype), folder, files, dtype, None)
    return model_class.from_pretrained(source, subfolder=subfolder, revision=revision, torch_dtype=dtype)


def map_single_file(model_class: Any, file: str, dtype: torch.dtype, **options: Any) -> ModelMixin:
    """From a .gguf or .safetensors file, with the options of `from_single_file`."""
    if file.endswith(".gguf"):
        weights, options["quantization_config"] = _gguf_weights(file), GGUFQuantizationConfig(compute_dtype=dtype)
    elif file.endswith(".safetensors"):
        # Its names are not diffusers' yet, so the layers that stay in fp32 cannot be told. The loader casts those.
        is_cast = not fp32_modules_of(model_class, dtype)
        shapes = tensors_in([Path(file)])
        weights = _read([Path(file)], lambda name: _form(shapes[name].shape, dtype if is_cast else None), None)
    else:
        return model_class.from_single_file(file, torch_dtype=dtype, **options)
    return _noting(model_class.from_single_file(weights, torch_dtype=dtype, **options), [Path(file)])


def check_files_are_unchanged(models: Iterable[nn.Module]) -> None:
    """A mapping follows a file that is written over. One that was deleted or replaced by another stays as it was."""
    for file, (inode, *then) in (item for model in models for item in vars(model).get(_FILES, {}).items()):
        if file.exists() and (now := _stamp(file))[0] == inode and list(now[1:]) != then:
            raise CheckpointError(f"{file} has been written over, and the model reads from it. Load the model again.")


def _transformers_model(empty: PreTrainedModel, folder: Path, files: list[Path], dtype: torch.dtype) -> nn.Module:
    """Its own loader renames and ties the weights, and takes without a copy those that have their dtype already."""
    shapes, in_fp32 = tensors_in(files), fp32_modules_of(empty, dtype)

    def form(name: str) -> Tensor | None:
        return _form(shapes[name].shape, torch.float32 if any(re.search(each, name) for each in in_fp32) else dtype)

    model, report = type(empty).from_pretrained(
        None,
        config=empty.config_class.from_pretrained(folder),
        state_dict=_read(files, form, None),
        torch_dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    refuse_misfits(report, files, folder)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _form(shape: list[int], dtype: torch.dtype | None) -> Tensor:
    """With no dtype, a weight stays as it is stored."""
    return torch.empty(shape, dtype=dtype or torch.bool, device="meta")


def _read(
    files: list[Path], form_of: Callable[[str], Tensor | None], quantize: Quantisation | None
) -> dict[str, Tensor]:
    """Each weight that has a form, by its name in the files. Only floats are cast."""
    mapped, to_make, homes = {}, {}, {}
    for file in files:
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                if (form := form_of(name)) is None:
                    continue
                weight = opened.get_tensor(name)
                is_cast = weight.is_floating_point() and form.is_floating_point() and weight.dtype != form.dtype
                if is_cast or _is_quantised(form):
                    to_make[name], homes[name] = form, file
                else:
                    mapped[name] = weight

    def make(name: str) -> Tensor:
        # Opened anew each time: pages that were read count as this process's memory while the file is mapped.
        with safe_open(homes[name], "pt") as opened:
            weight, form = opened.get_tensor(name), to_make[name]
        return quantised(weight.to(own_device(), form.dtype), quantize) if quantize and _is_quantised(form) else weight

    dtypes = [form.dtype for form in to_make.values()]
    return mapped | shared_tensors(
        f"{[(file.resolve(), _stamp(file)) for file in files]} {dtypes} {quantize}", to_make, make
    )


def _is_quantised(form: Tensor) -> bool:
    return len(plain_parts(form)) > 1


def _gguf_weights(file: str) -> dict[str, Tensor]:
    """diffusers' own reader would copy them."""
    weights = {}
    for stored in gguf.GGUFReader(file, "c").tensors:
        kind, weight = stored.tensor_type, torch.from_numpy(stored.data)
        if kind not in (gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16):
            if kind not in SUPPORTED_GGUF_QUANT_TYPES:
                raise UnsupportedError(f"{file} has weights in {kind.name}, which diffusers cannot run. Take another.")
            weight = GGUFParameter(weight, quant_type=kind)
        weights[stored.name] = weight
    return weights


def _noting(model: Any, files: list[Path]) -> Any:
    vars(model)[_FILES] = {file.resolve(): _stamp(file) for file in files}
    return model


def _stamp(file: Path) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns
