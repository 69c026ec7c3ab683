"""An approximation: keeping the weights of a denoiser's blocks in one byte each, with torchao."""

import importlib.util
from typing import Literal

import torch
from torch import Tensor, nn

from ..errors import UsageError
from .sharded_weights import block_lists

Quantisation = Literal["fp8", "int8"]
QUANTISATIONS: tuple[Quantisation, ...] = ("fp8", "int8")


def check_quantisation(kind: object) -> None:
    if kind not in (None, *QUANTISATIONS):
        raise UsageError(f'quantize must be "fp8", "int8" or None, not {kind!r}.')
    if kind and not importlib.util.find_spec("torchao"):
        raise UsageError("Quantising needs torchao. Install the one for your torch with: pip install torchao")


def quantise_forms(model: nn.Module, kind: Quantisation) -> None:
    """Give the linear layers in the blocks of a model on the meta device the form that they will have."""
    forms: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
    for block in (block for blocks in block_lists(model) for block in blocks):
        for layer in block.modules():
            if type(layer) is nn.Linear:
                key = layer.weight.shape, layer.weight.dtype
                if key not in forms:
                    forms[key] = quantised(layer.weight, kind)
                layer.weight = nn.Parameter(forms[key], requires_grad=False)


def quantised(weight: Tensor, kind: Quantisation) -> Tensor:
    """With a scale for each row. Activations stay as they are, so any card and any division gives the same result."""
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_

    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    config = Float8WeightOnlyConfig if kind == "fp8" else Int8WeightOnlyConfig
    quantize_(layer, config(set_inductor_config=False))
    return layer.weight
