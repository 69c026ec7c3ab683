"""Reading one model's safetensors files, and of each sharded weight only this rank's rows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from diffusers import ModelMixin
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..consistency.weights import WeightSample
from ..distributed.cards import own_device
from ..errors import CheckpointError

_REMEDY = "Download or save the checkpoint again."

Index = dict[str, tuple[Path, list[int]]]  # the file and the shape of each weight


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """A model's safetensors files, of the variant if it has one. Empty if its weights are in another form."""
    for infix in (f".{variant}", "") if variant else ("",):
        for stem in ("diffusion_pytorch_model", "model"):
            if (index := folder / f"{stem}.safetensors.index{infix}.json").exists():
                return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
            if (file := folder / f"{stem}{infix}.safetensors").exists():
                return [file]
        if variant and any(folder.glob(f"*.{variant}*")):
            break
    return []


def index_weights(folder: Path) -> Index:
    return index_files(weight_files(folder) or [folder / "diffusion_pytorch_model.safetensors"])


def index_dtypes(files: list[Path]) -> set[torch.dtype]:
    index_files(files)  # For its errors.
    return {weight.dtype for file in files for weight in load_file(file).values() if weight.ndim > 1}


def index_files(files: list[Path]) -> Index:
    """It reads only headers, and raises for a damaged file."""
    weights: Index = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                weights |= {name: (file, opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{file} is missing or damaged ({error}). {_REMEDY}") from None
    return weights


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file} is missing or damaged ({error}). {_REMEDY}") from None


def empty_model(model_class: type[ModelMixin], config: Mapping[str, Any], dtype: torch.dtype) -> ModelMixin:
    """With its weights on the meta device, in the dtypes that they will have."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # As diffusers does, so that computed buffers come out the same.
    try:
        with accelerate.init_empty_weights(include_buffers=False):
            model = model_class.from_config(dict(config))
    finally:
        torch.set_default_dtype(default)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            is_kept = set(name.split(".")).intersection(model._keep_in_fp32_modules or ())
            tensor.data = tensor.data.to(torch.float32 if is_kept else dtype)
    return model.eval()


def check_weights(model: ModelMixin, folder: Path) -> None:
    check_shapes(model.state_dict(), index_weights(folder), weight_files(folder), folder)


def check_shapes(expected: Mapping[str, Tensor], weights: Index, files: list[Path], folder: Path) -> None:
    """Weights that the model does not use are ignored, as `from_pretrained` does: some checkpoints have them."""
    for name, tensor in expected.items():
        file, shape = weights.get(name) or (_listed(files), None)
        if shape != list(tensor.shape):
            raise CheckpointError(
                f"{file} does not match {folder / 'config.json'}: {name} should have the shape {list(tensor.shape)}, "
                f"but {'is missing' if shape is None else f'has {shape}'}. {_REMEDY}"
            )


@torch.no_grad()
def fill(model: nn.Module, folder: Path) -> WeightSample:
    """Give a model on the meta device its weights, on this rank's device. Returns a sample of the checkpoint."""
    weights, device, first_rows = index_weights(folder), own_device(), {}
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
    for name, tensor in model.state_dict().items():
        # Opened anew each time: pages that were read count as this process's memory while the file is mapped.
        with safe_open(weights[name][0], "pt") as opened:
            if not isinstance(tensor, DTensor):
                tensor.copy_(opened.get_tensor(name))
                continue
            first_rows[name] = opened.get_slice(name)[:1].clone()
            if rows := len(tensor.to_local()):
                first = tensor.device_mesh.get_local_rank() * -(-len(tensor) // tensor.device_mesh.size())
                tensor.to_local().copy_(opened.get_slice(name)[first : first + rows])
    return WeightSample(first_rows)


def load_whole(model_class: type[ModelMixin | PreTrainedModel], folder: Path, dtype: torch.dtype) -> nn.Module:
    """The model's own loader, which would make up missing weights with only a warning."""
    model, report = model_class.from_pretrained(
        folder, torch_dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    refuse_misfits(report, weight_files(folder), folder)
    return model


def refuse_misfits(report: Mapping[str, Any], files: list[Path], folder: Path) -> None:
    if misfits := [*report["missing_keys"], *report["mismatched_keys"]]:
        raise CheckpointError(f"{_listed(files)} does not match {folder / 'config.json'} at {misfits[0]}. {_REMEDY}")


def _listed(files: list[Path]) -> str:
    return ", ".join(map(str, files))
