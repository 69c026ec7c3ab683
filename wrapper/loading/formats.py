"""The ways in which shared files store weights in 8 bits: plain fp8, and ComfyUI's two forms with scales."""

import json
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..memory.packed import PackedWeight
from .files import Contents

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FORMATS = {"float8_e4m3fn": _FP8[0], "float8_e5m2": _FP8[1], "int8_tensorwise": torch.int8}
_SCALES = ("scale_weight", "weight_scale")  # the older form's name, and the newer one's
_INPUT_SCALES = ("scale_input", "input_scale")  # for 8-bit activations. Ours stay wide, which only rounds less.


def weights_in(contents: Contents, subject: str) -> dict[str, Tensor]:
    """Each 8-bit matrix, joined with its scale. Any other tensor stays as it is."""
    tensors = dict(contents.tensors)
    markers = _take_markers(tensors, contents.notes, subject)
    older = {name: tensors.pop(name) for name in list(tensors) if name.rpartition(".")[2] == "scaled_fp8"}
    has_scales = any(name.endswith(_SCALES) for name in tensors)
    for name in [name for name in tensors if name.endswith(".weight")]:
        layer, codes = name.removesuffix(".weight"), tensors[name]
        if layer in markers:
            _check_marker(markers.pop(layer), name, codes, subject)
        elif codes.dtype not in _FP8:
            if (scale := tensors.get(f"{layer}.{_SCALES[0]}")) is not None and bool((scale == 1).all()):
                del tensors[f"{layer}.{_SCALES[0]}"]  # Some tools give every layer one.
            continue
        scale = next((tensors.pop(key) for kind in _SCALES if (key := f"{layer}.{kind}") in tensors), None)
        is_scaled = codes.dtype == torch.int8 or any(name.startswith(key.removesuffix("scaled_fp8")) for key in older)
        if scale is None and codes.ndim == 2 and (is_scaled or (has_scales and _fills_its_range(codes))):
            raise CheckpointError(f"{subject} has {name} in 8 bits, but not its scale. Download it again.")
        for kind in _INPUT_SCALES:
            tensors.pop(f"{layer}.{kind}", None)
        tensors[name] = _joined(name, codes, scale, subject)
    for layer in markers:
        raise CheckpointError(f"{subject} says that {layer} is quantised, but lacks its weight. Download it again.")
    return tensors


def _take_markers(tensors: dict[str, Tensor], notes: dict[str, str], subject: str) -> dict[str, Any]:
    """For each layer in the newer form, what the header or a tensor of JSON says of it."""
    try:
        listed = json.loads(notes.get("_quantization_metadata", "{}")).get("layers", {})
        # The header names the layers without the prefix that the tensors may have.
        layers = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
        markers = {layer: listed[key] for layer in layers if (key := layer.split("diffusion_model.")[-1]) in listed}
        for name in [name for name in tensors if name.endswith(".comfy_quant")]:
            markers[name.removesuffix(".comfy_quant")] = {**json.loads(bytes(tensors.pop(name).tolist()))}
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{subject} has a damaged note on its quantisation ({error}). Download it again."
        ) from None
    return markers


def _check_marker(marker: dict[str, Any], name: str, codes: Tensor, subject: str) -> None:
    form = "convrot" if {**marker.get("params", {}), **marker}.get("convrot") else marker.get("format")
    if _FORMATS.get(str(form)) != codes.dtype:
        raise CheckpointError(
            f"{subject} has {name} in the form {form!s:.40}, which cannot be read. Take its fp8 or GGUF file."
        )


def _fills_its_range(codes: Tensor) -> bool:
    """A plain weight is far below 1, whereas a scaled one reaches the largest number of its type."""
    return bool(codes[:8].float().abs().max() > 16)


def _joined(name: str, codes: Tensor, scale: Tensor | None, subject: str) -> Tensor:
    if scale is None:
        return PackedWeight.of(codes, torch.float32) if codes.ndim == 2 else codes
    if scale.numel() not in (1, len(codes)) or not scale.is_floating_point():
        raise CheckpointError(f"{subject} scales {name} in blocks, which cannot be read. Take its fp8 or GGUF file.")
    scales = scale.float().reshape(-1, 1).expand(len(codes), 1).contiguous()
    if codes.ndim == 2:
        return PackedWeight.of(codes, torch.float32, scales)
    return (codes.float().reshape(len(codes), -1) * scales).view(codes.shape)
