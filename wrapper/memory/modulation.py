"""Computing the modulation of all steps ahead, so that its weights need not stay on the card, nor be streamed.

Those layers see no token. The stock forward is run as far as the first of them, for each of the scheduler's timesteps,
which gives their inputs. Each layer then visits the card once. Every forward looks its own input up, so one that was
not foreseen only costs another visit.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, TypeVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..compat import COMPILED_CALL, function_modes, global_torch_hooks, has_library_hooks, torch_hooks, version_of
from ..devices.current import autocasts
from ..errors import PlanError
from ..plans.foreign_code import replaced_forward
from ..plans.language import Arguments, Plan
from ..plans.paths import find
from ..reports import note_fallback
from ..runtime.hooks import Hook, attached
from .blocks import slots_of
from .pages import Mappings
from .tensors import checksum, plain_parts, rebuilt

_Found = TypeVar("_Found")
_MOST_BYTES = 512 << 20  # of outputs, on the host
_LIBRARIES = ("torch", "diffusers", "peft")
_OUTPUT = "_modulation"  # of a layer, during a forward


def modulation_layers(model: nn.Module, plan: Plan | None, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that can be computed ahead, with any LoRA around them."""
    if plan is None or not plan.modulates_ahead or not blocks:
        return []
    layers = [layer for path in plan.tokenless for layer in find(model, path)]
    return [] if _has_code_in_the_way(model, layers, blocks) else layers


class ModulationTable:
    """The outputs of one model's layers, by their input. It lasts from call to call."""

    def __init__(self, model: nn.Module, layers: list[nn.Module], blocks: Sequence[nn.Module]) -> None:
        self.layers, self._model, self._blocks = layers, model, blocks
        self._outputs: OrderedDict[Hashable, Tensor] = OrderedDict()  # those of all layers, one after another
        self._weights: object = None  # that they were computed with
        self._scalings: list[dict[str, Any]] = []  # of the model's LoRAs
        self._is_bypassed = False
        # torch.compile would tell a new bound method from the last forward's.
        self._forwards = [MethodType(_looked_up, layer) for layer in layers]

    def __reduce__(self) -> tuple[Any, ...]:
        return ModulationTable, (self._model, self.layers, self._blocks)

    @torch.no_grad()
    def refresh(self) -> None:
        """For whenever the user's code has run."""
        weights = [slot.weight for layer in self.layers for slot in slots_of(layer)]
        parts = [part for weight in weights for part in plain_parts(weight)]
        origins = zip(parts, Mappings().origins_of(parts), strict=True)
        # A weight that is still its file's need not be read to know that it is unchanged.
        contents = [origin or int(checksum(part)) for part, origin in origins], [version_of(item) for item in weights]
        if contents != self._weights:
            self._weights, self._outputs = contents, OrderedDict()
        self._scalings = [layer.scaling for layer in _loras_among(self._model.modules())]
        self._is_bypassed = _has_code_in_the_way(self._model, self.layers, self._blocks)

    def hooks(self, arguments: Arguments, timesteps: Tensor | None) -> Iterator[Hook]:
        """For a forward with these arguments, in a call with these `timesteps`."""
        if self._is_bypassed or function_modes():
            note_fallback(
                "Your code stands before the modulation layers, so their weights are fetched in each forward."
            )
            yield from ((vars(layer), "forward", _fetching(layer.forward, layer)) for layer in self.layers)
            return
        embedding, key = self._at_the_first_layer(arguments, lambda embedding: (embedding, self._key_of(embedding)))
        if key not in self._outputs:
            self._fill(arguments, embedding, timesteps)
        self._outputs.move_to_end(key)
        widths = [len(embedding) * layer.out_features for layer in self.layers]  # type: ignore[operator]
        outputs = self._outputs[key].to(embedding.device, copy=True).split(widths)
        for layer, forward, output in zip(self.layers, self._forwards, outputs, strict=True):
            yield vars(layer), _OUTPUT, output.view(len(embedding), -1)
            yield vars(layer), "forward", forward

    def _fill(self, arguments: Arguments, embedding: Tensor, timesteps: Tensor | None) -> None:
        """For this forward and those of the steps to come."""
        size = embedding.itemsize * len(embedding) * sum(layer.out_features for layer in self.layers)  # type: ignore[misc]
        most = max(1, _MOST_BYTES // size)
        later = _timesteps_after(arguments["timestep"], timesteps)[: most // 2]  # The other branch gets as many.
        foreseen = [self._at_the_first_layer(arguments | {"timestep": each}, torch.clone) for each in later]
        self._outputs.update(self._at_the_first_layer(arguments, lambda _: self._computed([*foreseen, embedding])))
        while len(self._outputs) > most:
            self._outputs.popitem(last=False)

    def _computed(self, embeddings: list[Tensor]) -> dict[Hashable, Tensor]:
        inputs = torch.cat(embeddings)  # (steps x batch, width)
        outputs = [
            _fetching(MethodType(type(layer).forward, layer), layer)(inputs).view(len(embeddings), -1).cpu()
            for layer in self.layers
        ]
        return {
            self._key_of(embedding): torch.cat([output[step] for output in outputs])
            for step, embedding in enumerate(embeddings)
        }

    def _key_of(self, embedding: Tensor) -> Hashable:
        """For within the forward, where a call's own scale for the LoRAs holds. The host waits for the card here."""
        loras = [
            (
                layer.disable_adapters,
                layer.merged,
                [(name, float(layer.scaling.get(name, 0))) for name in layer.active_adapters],
            )
            for layer in _loras_among(self.layers)
        ]
        numbers = embedding.contiguous().view(torch.uint8).cpu().numpy().tobytes()
        return numbers, embedding.shape, str(autocasts()), str(loras)

    def _at_the_first_layer(self, arguments: Arguments, look: Callable[[Tensor], _Found]) -> _Found:
        """What `look` makes of that layer's input, in a stock forward that ends there."""

        def stop(embedding: Tensor) -> None:
            raise _Reached(look(embedding))

        first, scalings = self._blocks[0], [dict(scaling) for scaling in self._scalings]
        hooks: list[Hook] = [(vars(layer), "forward", stop) for layer in set(self.layers) & set(first.modules())]
        hooks += [(vars(module), COMPILED_CALL, None) for module in (first, self._model)]
        try:
            with attached(hooks):
                type(self._model).forward(self._model, **arguments)
        except _Reached as reached:
            return reached.args[0]
        finally:
            for scaling, before in zip(self._scalings, scalings, strict=True):  # Scaling them back rounds.
                scaling.update(before)
        raise PlanError("The plan has `modulates_ahead`, but the first block runs none of its `tokenless` layers.")


class _Reached(BaseException):
    """It passes by any handler within the forward."""


def _looked_up(layer: nn.Module, embedding: Tensor) -> Tensor:
    return getattr(layer, _OUTPUT)[: embedding.shape[0]]


def _fetching(forward: Callable[[Tensor], Tensor], layer: nn.Module) -> Callable[[Tensor], Tensor]:
    @torch.compiler.disable
    def on_the_card(embedding: Tensor) -> Tensor:
        slots = list(slots_of(layer))
        with attached(
            (holder, name, rebuilt(item, lambda part: part.to(embedding.device))) for holder, name, item in slots
        ):
            return forward(embedding)

    return on_the_card


def _timesteps_after(given: Tensor, timesteps: Tensor | None) -> list[Tensor]:
    """What the pipeline will pass in place of `given`, if that is one of the scheduler's."""
    for divisor in (1000, 1) if isinstance(timesteps, Tensor) and timesteps.ndim == 1 else ():
        assert timesteps is not None
        passed = timesteps.to(given.device, given.dtype) / divisor
        if matches := (passed == given.flatten()[0]).nonzero().flatten().tolist():
            return [each.expand_as(given) for each in passed[matches[0] + 1 :]]
    return []


def _loras_among(layers: Iterable[Any]) -> list[Any]:
    return [layer for layer in layers if isinstance(layer, BaseTunerLayer) and hasattr(layer, "scaling")]


def _has_code_in_the_way(model: nn.Module, layers: Sequence[nn.Module], blocks: Sequence[nn.Module]) -> bool:
    """Whether code of the user's could change the layers' inputs or outputs, or would notice a forward's start."""

    def is_stock(module: nn.Module) -> bool:
        home = inspect.unwrap(type(module).forward).__module__.partition(".")[0]
        return (
            home in _LIBRARIES and not has_library_hooks(module) and (module is model or "forward" not in vars(module))
        )

    wanted, within = set(layers), {module for block in blocks for module in block.modules()}
    parents = [module for module in within if not wanted.isdisjoint(module.children())]
    near = {module for parent in parents for module in parent.modules()} | set(model.modules()) - within - {model}
    has_hooks = any(any(torch_hooks(module)) for module in near) or any(torch_hooks(block)[0] for block in blocks)
    is_replaced = replaced_forward(model) or not all(map(is_stock, (model, *blocks, *near)))
    return bool(has_hooks or is_replaced or global_torch_hooks())
