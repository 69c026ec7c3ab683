"""Reading one model's safetensors files, and of each sharded weight only this rank's rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from diffusers import ModelMixin
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..consistency.weights import WeightSample
from ..devices.current import own_device
from ..errors import CheckpointError
from .headers import REMEDY, Stored, tensors_in, weight_files


def index_weights(folder: Path) -> dict[str, Stored]:
    return tensors_in(weight_files(folder) or [folder / "diffusion_pytorch_model.safetensors"])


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


def check_shapes(
    expected: Mapping[str, Tensor], weights: Mapping[str, Stored], files: list[Path], folder: Path
) -> None:
    """Weights that the model does not use are ignored, as `from_pretrained` does: some checkpoints have them."""
    for name, tensor in expected.items():
        file, _, shape = weights.get(name) or (_listed(files), None, None)
        if shape != list(tensor.shape):
            raise CheckpointError(
                f"{file} does not match {folder / 'config.json'}: {name} should have the shape {list(tensor.shape)}, "
                f"but {'is missing' if shape is None else f'has {shape}'}. {REMEDY}"
            )


@torch.no_grad()
def fill(model: nn.Module, folder: Path) -> WeightSample:
    """Give a model on the meta device its weights, on this rank's device. Returns a sample of the checkpoint."""
    weights, device, first_rows = index_weights(folder), own_device(), {}
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
    for name, tensor in model.state_dict().items():
        # Opened anew each time: pages that were read count as this process's memory while the file is mapped.
        with safe_open(weights[name].file, "pt") as opened:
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
        raise CheckpointError(f"{_listed(files)} does not match {folder / 'config.json'} at {misfits[0]}. {REMEDY}")


def _listed(files: list[Path]) -> str:
    return ", ".join(map(str, files))
