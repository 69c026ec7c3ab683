"""An approximation: keeping the weights of a denoiser's blocks in one byte each, with torchao."""

import importlib.util
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..memory.packed import PackedWeight

# With the first two, activations stay as they are. The others also multiply in 8 bits.
Quantisation = Literal["fp8", "int8", "w8a8_fp8", "w8a8_int8"]
_LEAST_RANGE = 1e-12  # of a token, so that one of all zeros gets no scale of zero


def check_quantisation(kind: object) -> None:
    if kind not in (None, *get_args(Quantisation)):
        raise UsageError(f"quantize must be None or one of {', '.join(get_args(Quantisation))}, not {kind!r}.")
    if kind and not importlib.util.find_spec("torchao"):
        raise UsageError("Quantising needs torchao. Install the one for your torch with: pip install torchao")


def quantised(weight: Tensor, kind: Quantisation) -> Tensor:
    """With a scale for each row. Activations get one for each token, so that any division gives the same result."""
    from torchao import quantization

    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if kind == "w8a8_fp8":
        options = {"granularity": quantization.PerRow(), "activation_value_lb": _LEAST_RANGE}
        config = quantization.Float8DynamicActivationFloat8WeightConfig(**options, set_inductor_config=False)
    else:
        config = {
            "fp8": quantization.Float8WeightOnlyConfig,
            "int8": quantization.Int8WeightOnlyConfig,
            "w8a8_int8": quantization.Int8DynamicActivationInt8WeightConfig,
        }[kind](set_inductor_config=False)
    try:
        quantization.quantize_(layer, config)
    except AssertionError as error:  # It asks for a newer card.
        raise UsageError(f"torchao refuses {kind}: {error}. Take fp8 or w8a8_int8.", setting="quantize") from None
    if kind.startswith("w8a8"):
        return layer.weight
    # torchao would widen these through fp32 in every call.
    return PackedWeight.of(layer.weight.qdata, weight.dtype, layer.weight.scale.to(torch.float32))  # type: ignore[attr-defined]
