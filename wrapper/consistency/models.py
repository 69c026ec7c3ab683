"""The state of a model that decides its result. It is read before every call, so reading it has to be quick."""

import pickle
from typing import NamedTuple

from torch import Tensor, nn

from ..compat import tensor_dictionaries
from ..distributed.agreement import Evidence, digest_of
from ..plans.foreign_code import walk
from ..runtime.planned_forward import PlannedForward
from .settings import Settings, module_settings, settings_in
from .weights import WeightSample, sums_of

_Tensors = tuple[str, dict[str, Tensor | None], set[str]]  # a module's path, its own tensors, and the unsaved names


class ModelState(Evidence):
    """A model's modules, their settings, processors and hooks, and a sample and the sums of each weight."""

    def __init__(self, model: nn.Module) -> None:
        planned = PlannedForward.of(model)
        layers = planned.remembered(_Layers, lambda: _Layers.of(model)) if planned else _Layers.of(model)
        own = {"model": module_settings(model), "model.config": settings_in(getattr(model, "config", {}))}
        self.settings = own | layers.settings
        self.shards = None if planned is None or planned.weights is None else planned.weights.evidence()
        weights = _weights_in([("model.", *each) for each in tensor_dictionaries(model)] + layers.tensors)
        self.sample = WeightSample(weights)
        self.sums, sums_digest = sums_of(model, weights, self.sample.samples)
        shards_digest = None if self.shards is None else self.shards.digest
        self.digest = digest_of(pickle.dumps((own, layers.digest, self.sample.digest, sums_digest, shards_digest)))

    def difference(self, other: "ModelState") -> tuple[str, str] | None:  # type: ignore[override]
        for path in {**self.settings, **other.settings}:
            ours, theirs = self.settings.get(path, {}), other.settings.get(path, {})
            for name in {**ours, **theirs}:
                if ours.get(name) != theirs.get(name):
                    return f"{path}.{name} = {ours.get(name)!r}", repr(theirs.get(name))
        if self.shards is None or other.shards is None:
            if self.shards is not other.shards:
                return ("whole weights", "shards") if self.shards is None else ("shards", "whole weights")
        elif difference := self.shards.difference(other.shards):
            return difference
        if difference := self.sample.difference(other.sample):
            return difference
        weight = self.sample.first_unlike(self.sums, other.sums, other.sample)
        return None if weight is None else (f"its own values in {weight}", "others")


class _Layers(NamedTuple):
    """All modules but the model itself. A weight that has been replaced is not kept alive."""

    settings: dict[str, Settings]
    digest: str
    tensors: list[_Tensors]

    @staticmethod
    def of(model: nn.Module) -> "_Layers":
        modules = list(walk(model, "model"))[1:]
        settings = {path: module_settings(module) for path, module in modules}
        tensors = [(f"{path}.", *each) for path, module in modules for each in tensor_dictionaries(module)]
        return _Layers(settings, digest_of(pickle.dumps(settings)), tensors)


def _weights_in(dictionaries: list[_Tensors]) -> dict[str, Tensor]:
    return {
        path + name: tensor
        for path, tensors, unsaved in dictionaries
        if tensors
        for name, tensor in tensors.items()
        if tensor is not None and name not in unsaved
    }
