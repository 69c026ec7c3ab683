"""Reading a LoRA, and telling its factors from what diffusers would drop: changes to whole weights, and magnitudes."""

import hashlib
import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import CheckpointError, UsageError
from ..hub import commit_of, is_file, local_file
from .files import Folder, read_files
from .naming import renamed
from .origins import Origins

_USUAL_NAMES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
# What a tensor with each ending is added to.
_DIFFERENCES = {".modulation.diff": ".modulation", ".diff": ".weight", ".diff_b": ".bias", ".diff_m": ".modulation"}
_UP_FACTOR = re.compile(r"([._]lora(_linear_layer)?[._]up|\.lora_B)\.weight$")


class LoraFile(NamedTuple):
    path: Path
    digest: str  # of the bytes that were read
    tensors: dict[str, Tensor]
    config: dict[str, Any] | None  # that diffusers has saved with it, such as its alphas


def lora_file(source: str, commit: str | None) -> Path:
    """For a file, a folder or a hub id."""
    commit = commit or commit_of(source)
    return local_file(source, commit) if is_file(source) else _only_lora_in(Folder(source, "", commit))


def read_lora(source: str, commit: str | None) -> LoraFile:
    """Into memory, so that nothing changes if the file does."""
    path = lora_file(source, commit)
    notes = read_files([path]).notes  # It names the cause if the file is damaged.
    content = path.read_bytes()
    if path.suffix in (".safetensors", ".sft") or notes or content[8:9] == b"{":
        tensors = safetensors.torch.load(content)
    else:
        tensors = {
            name: item.clone() for name, item in torch.load(io.BytesIO(content), "cpu", weights_only=True).items()
        }
    config = json.loads(notes.get("lora_adapter_metadata", "null"))
    return LoraFile(path, hashlib.sha256(content).hexdigest(), tensors, config)


def take_differences(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Take those out that add to a whole weight of the model. Returns them by its names for the weights."""
    endings = {name: ending for name in tensors if (ending := next(filter(name.endswith, _DIFFERENCES), None))}
    if not endings:
        return {}
    originals = {
        name.removesuffix(ending).removeprefix("transformer.") + _DIFFERENCES[ending]: tensors[name]
        for name, ending in endings.items()
    }
    found, differences = {}, {}
    with suppress(Exception):  # Some converters take only whole models. The tensors are then refused as unused.
        found = renamed(model, originals, is_whole=False)
    names = {id(tensors[name]): name for name in endings}
    for name, weight in model.named_parameters():
        difference = found.get(plain_name(name))
        if difference is not None and id(difference) in names and difference.numel() == weight.numel():
            differences[plain_name(name)] = tensors.pop(names[id(difference)]).reshape(weight.shape)
    return differences


def magnitudes_for(converted: dict[str, Tensor], tensors: dict[str, Tensor], origins: Origins) -> dict[str, Tensor]:
    """A DoRA's `dora_scale`s, under peft's names for the layers that its factors have been `converted` to."""
    found = {}
    for name, up in converted.items():
        for origin in origins.of(up) if _UP_FACTOR.search(name) else ():
            magnitudes = tensors.get(key) if (key := _UP_FACTOR.sub(".dora_scale", origin)) != origin else None
            if magnitudes is not None and len(magnitudes) == magnitudes.numel() == len(up):  # One for each output.
                shape = (-1,) if up.ndim == 2 else (1, -1, 1, 1)
                found[_UP_FACTOR.sub(".lora_magnitude_vector.weight", name)] = magnitudes.reshape(shape)
    return found


def plain_name(name: str) -> str:
    """Of a weight or a layer, without peft's wrapping."""
    return name.replace(".base_layer", "")


def _only_lora_in(folder: Folder) -> Path:
    usual = [name for name in _USUAL_NAMES if name in folder.names][:1]
    names = usual or [name for name in folder.names if name.endswith(".safetensors")]
    if not names:
        raise CheckpointError(f"The LoRA {folder} is not there, or has no safetensors file.", setting="lora")
    if len(names) > 1:
        start = "" if folder.is_local else "hf://"
        raise UsageError(
            f"{folder} has {len(names)} LoRAs. Name one, such as {start}{folder}/{names[0]}.", setting="lora"
        )
    return folder.file(names[0])
