"""From the names that a shared file has for a model's weights to those of diffusers or transformers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..compat import convert_open_clip, converter_for
from ..errors import CheckpointError
from ..traits import NAMED_LIKE

Tensors = Mapping[str, Tensor]

DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
# In a file with a whole pipeline, each other part's prefix, and the components that it may be for, in order.
OTHER_PARTS = {
    r"first_stage_model\.|vae\.": ("vae",),
    r"(cond_stage_model|conditioner\.embedders\.0|text_encoders\.clip_l)\.transformer\.": ("text_encoder",),
    r"cond_stage_model\.model\.": ("text_encoder",),
    r"conditioner\.embedders\.\d\.model\.|text_encoders\.clip_g\.transformer\.": ("text_encoder_2",),
    r"text_encoders\.(?!clip_)\w+\.transformer\.": ("text_encoder_3", "text_encoder_2", "text_encoder"),
}
_PREFIX = re.compile("|".join([*map(re.escape, DENOISER_PREFIXES), *OTHER_PARTS]))
_WRAPPERS = {"model", "text_model", "language_model", "transformer"}  # which transformers adds and moves by release
# llama.cpp only renames these. It also reorders or shifts the weights of others.
_ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name.startswith(("t5", "qwen"))}
_MOST_LAYERS = 128


def renamed(model: nn.Module, tensors: Tensors, architecture: str = "", is_whole: bool = True) -> dict[str, Tensor]:
    """Raises KeyError or another of diffusers' errors if the tensors are not those of such a model."""
    own = {name.replace(".base_layer", "") for name in model.state_dict()}
    plain = {name[found.end() :] if (found := _PREFIX.match(name)) else name: item for name, item in tensors.items()}
    if own <= plain.keys() if is_whole else plain.keys() <= own:
        return plain
    with _WithoutCopies():
        if isinstance(model, PreTrainedModel):
            return _for_transformers(model, plain, architecture)
        try:
            converted = _by_diffusers(model, dict(plain))
        except Exception:
            if 2 * len(own & plain.keys()) > len(own):  # It has diffusers' names, but not all of them.
                return plain
            raise
    return max(converted, plain, key=lambda each: len(own & each.keys()))


def _by_diffusers(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    convert = converter_for(type(model), NAMED_LIKE)
    if hasattr(model, "down_blocks"):  # A UNet's converter looks for the prefix.
        tensors = {DENOISER_PREFIXES[0] + name: tensor for name, tensor in tensors.items()}
    converted = convert(checkpoint=tensors, config=dict(model.config)) if convert else tensors
    return {name: tensor for name, tensor in converted.items() if tensor is not None}


def _for_transformers(model: PreTrainedModel, tensors: dict[str, Tensor], architecture: str) -> dict[str, Tensor]:
    if "positional_embedding" in tensors:
        tensors = convert_open_clip(model, {f"clip.{name}": tensor for name, tensor in tensors.items()}, prefix="clip.")
    own = {_without_wrappers(name): name for name in model.state_dict()}
    if "token_embd.weight" in tensors:
        own = _by_llama_cpps_names(own, architecture)
    return {own.get(_without_wrappers(name), name): tensor for name, tensor in tensors.items()}


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _by_llama_cpps_names(own: dict[str, str], architecture: str) -> dict[str, str]:
    if architecture not in _ARCHITECTURES:
        raise CheckpointError(f"Of llama.cpp's text encoders only T5's and Qwen's are read, and not {architecture}'s")
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], _MOST_LAYERS)
    return {
        theirs: name
        for plain, name in own.items()
        for spelling in (plain, f"model.{plain}")
        if (theirs := names.get_name(spelling, (".weight", ".bias")))
    }


class _WithoutCopies(TorchFunctionMode):
    """diffusers' converters copy the parts of a fused weight, and some know only the published model's width."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is torch.cat and len(args[0]) == 1:
            return args[0][0]
        if function is torch.split and isinstance(args[1], list | tuple) and not (kwargs or {}).get("dim"):
            return args[0].split([size * len(args[0]) // sum(args[1]) for size in args[1]])
        return function(*args, **kwargs or {})
