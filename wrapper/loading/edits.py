"""What some LoRAs change in a model itself, beside their adapters, and taking that back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..compat import forget_overwritten_weights, has_library_hooks
from ..errors import UnsupportedError
from ..memory.packed import PackedWeight
from .lora_files import plain_name
from .origins import Origins

_Place = tuple[nn.Module, str]  # a model, and the plain name of a weight in it


class Edits:
    """The weights are looked up anew each time, since they move between the host and the card."""

    def __init__(self) -> None:
        self._originals: dict[_Place, Tensor] = {}  # on the host

    @torch.inference_mode(False)
    @torch.no_grad()
    def apply(
        self, values: Sequence[Mapping[_Place, Tensor]], differences: Sequence[tuple[Mapping[_Place, Tensor], float]]
    ) -> None:
        """Of several values for one weight, the last counts. Each difference has its LoRA's scale."""
        for place in dict.fromkeys(place for each in (*values, *(item for item, _ in differences)) for place in each):
            weight = _layer_of(*place).get_parameter(place[1].rpartition(".")[2])
            if weight.is_meta and has_library_hooks(_layer_of(*place)):
                raise UnsupportedError(
                    f"This LoRA changes {place[1]} itself, which sequential offloading cannot follow."
                )
            if weight.is_meta:  # The LoRA is only being tried.
                continue
            original = self._originals[place] = _own_part(weight, weight).detach().to("cpu", copy=True)
            value = next((_own_part(each[place], weight) for each in reversed(values) if place in each), original)
            added = [scale * _own_part(each[place], weight).float() for each, scale in differences if place in each]
            value = value.widened() if isinstance(value, PackedWeight) else value
            _set(place, (value.float() + sum(added)).to(weight.dtype))

    @torch.inference_mode(False)
    @torch.no_grad()
    def undo(self) -> None:
        while self._originals:
            _set(*self._originals.popitem())


class Layout:
    """A model's linear layers and its vectors, from before diffusers has loaded a LoRA into it."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, dict(vars(model.config))  # diffusers changes these, and not its items.
        self._layers = {plain_name(name): item for name, item in model.named_modules() if type(item) is nn.Linear}
        self._vectors = {
            plain_name(name): weight.detach().clone()
            for name, weight in model.named_parameters()
            if weight.ndim == 1 and "norm" in name
        }
        self.overwritten_by: set[str] = set()  # the LoRA's tensors

    @torch.no_grad()
    def take_back_values(self, origins: Origins) -> dict[str, Tensor]:
        """Returns the vectors that diffusers has overwritten, which then get their own values again."""
        values = {}
        for name, weight in self._model.named_parameters():
            if plain_name(name) in self._vectors and (sources := origins.of(weight)):
                self.overwritten_by |= sources
                values[plain_name(name)] = weight.detach().to(weight.device if weight.is_meta else "cpu", copy=True)
                weight.copy_(self._vectors[plain_name(name)])
        self._vectors = {}
        forget_overwritten_weights(self._model)
        return values

    def has_been_widened(self) -> bool:
        """It then keeps only the layers that were, as they were."""
        self._layers = {
            name: layer
            for name, layer in self._layers.items()
            if "lora_" not in name and _layer_of(self._model, f"{name}.weight").weight.shape != layer.weight.shape
        }
        return bool(self._layers)

    def narrow_again(self) -> None:
        for name, layer in self._layers.items():
            self._model.set_submodule(name, layer.to(_layer_of(self._model, f"{name}.weight").weight.device))
        for name, value in self._config.items():
            if getattr(self._model.config, name) != value:
                setattr(self._model.config, name, value)


def _layer_of(model: nn.Module, weight: str) -> Any:
    layer = model.get_submodule(weight.rpartition(".")[0])
    return getattr(layer, "base_layer", layer)


def _own_part(whole: Tensor, weight: Tensor) -> Tensor:
    """Of a sharded weight, this rank's rows."""
    if not isinstance(weight, DTensor):
        return whole
    if isinstance(whole, DTensor):
        return whole.to_local()
    rows = -(-len(whole) // weight.device_mesh.size())
    return whole[weight.device_mesh.get_local_rank() * rows :][:rows]


def _set(place: _Place, value: Tensor) -> None:
    layer, name = _layer_of(*place), place[1].rpartition(".")[2]
    weight = layer.get_parameter(name)
    if isinstance(weight, PackedWeight) or isinstance(value, PackedWeight):
        layer.register_parameter(name, nn.Parameter(value.to(weight.device), requires_grad=False))
    else:
        _own_part(weight, weight).copy_(value)
