"""The parts of a model that can leave the card, and moving their weights there and back."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from diffusers import ModelMixin
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..compat import children_of, tensor_dictionaries
from ..runtime.adapter import STEPPING_MODELS
from .choice import Role
from .sharded_weights import block_lists
from .tensors import can_be_rebuilt, checksum, plain_parts, rebuilt, size_of

_HOME = "_on_host"  # of a weight on the card: the one that it is a copy of, and its checksum then
_COMPANIONS = ("controlnet", "unconditional_transformer")


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer."""

    holder: dict[str, Any]
    name: str
    weight: Tensor


def role_of(name: str, model: nn.Module) -> Role:
    if name.partition(".")[0] in STEPPING_MODELS:
        return "companion" if name.partition(".")[0] in _COMPANIONS else "expert"
    return "encoder" if isinstance(model, PreTrainedModel) else "other"


def blocks_of(model: Any, role: Role) -> list[nn.Module]:
    """Modules whose weights are read only while they are called, in the order that they run."""
    if not all(can_be_rebuilt(slot.weight) for slot in slots_of(model)):
        return []
    if role == "other":
        halves = [half for name in ("encoder", "decoder") if isinstance(half := getattr(model, name, None), nn.Module)]
        is_called_whole = isinstance(model, ModelMixin) and not hasattr(model, "decode")
        return halves or ([model] if is_called_whole else [])
    listed = {block for blocks in block_lists(model) for block in blocks if not isinstance(block, nn.ModuleList)}
    if role == "encoder":  # Its table of words, and a language model's head, are often its largest weights.
        words = (getattr(model.config.get_text_config(), "vocab_size", None),)
        within = {module for block in listed for module in block.modules()}
        tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.Linear)]
        listed |= {layer for layer in tables if layer not in within and layer.weight.shape[:1] == words}
    return [module for module in model.modules() if module in listed]


def slots_of(module: nn.Module, without: Collection[nn.Module] = ()) -> Iterator[Slot]:
    """Of the module and all within it, but for those in `without` and within them."""
    modules = [module]
    for each in modules:  # The list grows.
        for holder, _ in tensor_dictionaries(each):
            yield from (Slot(holder, name, weight) for name, weight in holder.items() if weight is not None)
        modules += [child for child in children_of(each).values() if child is not None and child not in without]


def size_in(slots: Iterator[Slot]) -> int:
    return sum(map(size_of, {id(slot.weight): slot.weight for slot in slots}.values()))


def is_on_card(weight: Tensor, card: torch.device) -> bool:
    """On a CPU rank, the rank's own copy stands for the card."""
    return weight.device == card and (card.type != "cpu" or _HOME in vars(weight))


def bytes_on_card(models: Iterable[nn.Module], card: torch.device) -> int:
    """Of a sharded weight, only this rank's shard."""
    weights = {id(slot.weight): slot.weight for model in models for slot in slots_of(model)}.values()
    own = (weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights)
    return sum(size_of(weight) for weight in own if is_on_card(weight, card))


@torch.inference_mode(False)
@torch.no_grad()
def to_card(slots: Iterator[Slot], card: torch.device) -> None:
    copies: dict[int, Tensor] = {}  # Tied weights stay tied.
    for holder, name, weight in list(slots):
        if not is_on_card(weight, card):
            if id(weight) not in copies:
                copies[id(weight)] = note_home(rebuilt(weight, lambda part: part.to(card, copy=True)), weight)
            holder[name] = copies[id(weight)]


@torch.inference_mode(False)
@torch.no_grad()
def to_host(slots: Iterator[Slot], card: torch.device) -> None:
    """Only a weight that has changed on the card, as by fusing a LoRA, is copied back."""
    leaving = [slot for slot in slots if is_on_card(slot.weight, card)]
    known = [slot.weight for slot in leaving if _has_its_form(slot.weight)]
    differences = [checksum(weight) - vars(weight)[_HOME][1] for weight in known]
    changes = torch.stack(differences).tolist() if known else []
    homes = {id(weight): vars(weight)[_HOME][0] for weight, change in zip(known, changes, strict=True) if not change}
    for holder, name, weight in leaving:
        if id(weight) not in homes:
            homes[id(weight)] = rebuilt(weight, Tensor.cpu)
        holder[name] = homes[id(weight)]


def note_home(copy: Tensor, on_host: Tensor) -> Tensor:
    """Returns the copy on the card, which can now leave it without being copied back."""
    vars(copy)[_HOME] = on_host, checksum(copy)
    return copy


def _has_its_form(weight: Tensor) -> bool:
    def form(each: Tensor) -> object:
        return [(part.shape, part.dtype) for part in plain_parts(each)]

    return _HOME in vars(weight) and form(weight) == form(vars(weight)[_HOME][0])
