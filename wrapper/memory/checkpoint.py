"""Reading one model's safetensors files, and of each sharded weight only this rank's rows."""

import json
from pathlib import Path
from typing import Any

import accelerate
import torch
from diffusers import ModelMixin
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..consistency.weights import WeightSample
from ..distributed.cards import own_device
from ..errors import CheckpointError, UnsupportedError

_REMEDY = "Download or save the checkpoint again."


def index_weights(folder: Path) -> dict[str, tuple[Path, list[int]]]:
    """The file and shape of each weight in a model's folder. It reads only headers, and raises for a damaged file."""
    stem = "model" if any(folder.glob("model*.safetensors*")) else "diffusion_pytorch_model"
    files, index = [folder / f"{stem}.safetensors"], folder / f"{stem}.safetensors.index.json"
    if index.exists():
        files = [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    weights: dict[str, tuple[Path, list[int]]] = {}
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


def empty_model(model_class: type[ModelMixin], folder: Path, dtype: torch.dtype) -> ModelMixin:
    """The diffusers model that `folder` describes, with weights on the meta device in the dtypes they will have."""
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise UnsupportedError(
            f"{folder / 'config.json'} is of a quantised model. Load it unsharded, with from_pretrained."
        )
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # As diffusers does, so that computed buffers come out the same.
    try:
        with accelerate.init_empty_weights(include_buffers=False):
            model = model_class.from_config(config)
    finally:
        torch.set_default_dtype(default)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            is_kept = set(name.split(".")).intersection(model._keep_in_fp32_modules or ())
            tensor.data = tensor.data.to(torch.float32 if is_kept else dtype)
    return model.eval()


def check_weights(model: ModelMixin, folder: Path) -> None:
    """Weights that the model does not use are ignored, as `from_pretrained` does: some checkpoints have them."""
    weights, expected = index_weights(folder), model.state_dict()
    for name, tensor in expected.items():
        file, shape = weights.get(name) or (_files(folder), None)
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
    if misfits := [*report["missing_keys"], *report["mismatched_keys"]]:
        raise CheckpointError(f"{_files(folder)} does not match {folder / 'config.json'} at {misfits[0]}. {_REMEDY}")
    return model


def _files(folder: Path) -> str:
    return ", ".join(sorted({str(file) for file, _ in index_weights(folder).values()}))
