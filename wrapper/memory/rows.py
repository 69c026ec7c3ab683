"""Dividing the layers that see no token, such as a block's modulation, by the rows of their weights.

All ranks of a forward give such a layer the same input, so each computes a part of the output and gathers the rest.
The layer itself keeps its whole weight on the host, where LoRAs and saving find it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..compat import version_of
from ..consistency.weights import WeightSample
from ..distributed.collectives import Group, all_gather
from ..distributed.mesh import current_mesh
from ..distributed.segments import share
from ..plans.language import Plan
from ..plans.paths import find
from ..runtime.hooks import Call, Hook, replacing_methods


def tokenless_layers(model: nn.Module, plan: Plan | None) -> list[nn.Linear]:
    """Beneath any LoRA. Quantised ones stay whole, and so do those of a DoRA, which reads their weights."""
    found = [layer for path in (plan.tokenless if plan else ()) for layer in find(model, path)]
    bases = [
        getattr(layer, "base_layer", layer) for layer in found if not getattr(layer, "lora_magnitude_vector", None)
    ]
    return [layer for layer in bases if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter]


class Rows:
    """This rank's rows of some layers, on its card."""

    def __init__(self, layers: list[nn.Linear], card: torch.device) -> None:
        self.layers, self._card = layers, card
        self._own: list[list[Tensor | None]] = []  # each layer's weight and bias
        self._source: object = None

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for pair in self._own for tensor in pair if tensor is not None)

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        """Copy them, unless that has been done and the weights seem unchanged."""
        weights = [weight for layer in self.layers for weight in layer.parameters()]
        sample, ranks = WeightSample({str(index): item for index, item in enumerate(weights)}), _ranks()
        source = sample.digest, [(id(weight), version_of(weight)) for weight in weights], ranks
        if source != self._source:
            self.free()
            for layer in self.layers:
                rows = share(layer.out_features, ranks.size, ranks.rank)
                pair = (layer.weight, layer.bias)
                self._own.append(
                    [item if item is None else item.narrow(0, *rows).to(self._card, copy=True) for item in pair]
                )
            self._source = source

    def free(self) -> None:
        self._own, self._source = [], None

    def hooks(self) -> Iterator[Hook]:
        ranks = _ranks()
        for layer, (weight, bias) in zip(self.layers, self._own, strict=True):
            assert weight is not None
            lengths = [share(layer.out_features, ranks.size, rank)[1] for rank in range(ranks.size)]
            yield from replacing_methods(layer, {"forward": _gathering(weight, bias, lengths, ranks)})


def _gathering(weight: Tensor, bias: Tensor | None, lengths: list[int], ranks: Group) -> Call:
    def forward(embedding: Tensor) -> Tensor:
        own = nn.functional.linear(embedding, weight, bias).movedim(-1, 0)  # (own rows, batch)
        return all_gather(own, lengths, ranks).movedim(0, -1).contiguous()

    return forward


def _ranks() -> Group:
    """The other guidance half may be at another branch, with another embedding."""
    return current_mesh().branch.ranks
