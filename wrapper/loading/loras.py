"""Switching a pipeline among LoRAs. Each is applied in full or refused, and whatever it changes leaves with it."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import DiffusionPipeline
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..errors import UnsupportedError, UsageError, WrapperError
from ..hub import EXPERTS, split_expert
from ..runtime.adapter import denoisers_of, models_of
from ..runtime.hooks import attached
from .edits import Edits, Layout
from .lora_files import LoraFile, magnitudes_for, read_lora, take_differences
from .origins import Origins, changes_nothing, in_a_list

_MOST_IDLE = 4  # that stay loaded, beside those that were named at the start
Commits = Mapping[str, str | None]  # of each source that is on the hub


@dataclass
class _Loaded:
    adapter: str
    digest: str
    differences: dict[tuple[nn.Module, str], Tensor] = field(default_factory=dict)  # that it adds to a model's weights
    values: dict[tuple[nn.Module, str], Tensor] = field(default_factory=dict)  # that it puts in their place
    narrow: list[Layout] = field(default_factory=list)  # the models as they were, if it has widened a layer


class Loras:
    """The pipeline may also have LoRAs that its user has loaded. Those are in use while ours are not."""

    def __init__(self, pipe: DiffusionPipeline) -> None:
        self._pipe, self._edits = pipe, Edits()
        self._loaded: dict[str, _Loaded] = {}  # The one that was used last comes last.
        self.lasting: set[str] = set()  # that never make way for others
        self._names = (f"dit_wrapper_{number}" for number in itertools.count())
        self._users_switches: dict[BaseTunerLayer, tuple[list[str], bool]] | None = None  # while ours are in use
        self.active: object = None  # It is the same whenever the same LoRAs are in use.

    def digest_of(self, lora: str) -> str | None:
        """Of the bytes that it was loaded from, if it is."""
        return self._loaded[lora].digest if lora in self._loaded else None

    def use(self, loras: Sequence[str], scales: Sequence[float], commits: Commits | None = None) -> None:
        """These and no other."""
        scales = tuple(scales) or (1.0,) * len(loras)
        if self.active == (wanted := (tuple(loras), scales, tuple(map(self.digest_of, loras)))):
            return
        if self._users_switches is None:
            self._users_switches = {
                layer: (list(layer.active_adapters), layer.disable_adapters) for layer in self._layers()
            }
        self.active = None
        self._edits.undo()
        if any(loaded.narrow for lora, loaded in self._loaded.items() if lora not in loras):
            self.unload(list(self._loaded))  # Those that were loaded since have been padded for it.
        for lora in loras:
            self._loaded[lora] = self._loaded.pop(lora) if lora in self._loaded else self._load(lora, commits or {})
        self.unload([lora for lora in self._loaded if lora not in (*loras, *self.lasting)][:-_MOST_IDLE])
        chosen = [(self._loaded[lora], scale) for lora, scale in zip(loras, scales, strict=True)]
        present = {name for layer in self._layers() for name in _adapters_of(layer)}
        if adapters := {loaded.adapter: scale for loaded, scale in chosen if loaded.adapter in present}:
            self._pipe.enable_lora()
            self._pipe.set_adapters(list(adapters), list(adapters.values()))
        elif present:
            self._pipe.disable_lora()
        self._edits.apply(
            [loaded.values for loaded, _ in chosen], [(item.differences, scale) for item, scale in chosen]
        )
        self.active = *wanted[:2], tuple(map(self.digest_of, loras))

    def use_the_users(self) -> None:
        """diffusers cannot say what their scales are, so each layer's own switches are put back."""
        if self._users_switches is None:
            return
        self.use((), ())
        for layer in self._layers():
            active, is_disabled = self._users_switches.get(layer, ([], False))
            layer.enable_adapters(not is_disabled)
            layer.set_adapter(active)
        self._users_switches, self.active = None, None

    def unload(self, loras: Sequence[str]) -> None:
        for lora in filter(self._loaded.__contains__, reversed(loras)):
            self._edits.undo()
            self._remove(self._loaded.pop(lora))
            self.active = None

    def unload_all(self) -> None:
        self.use_the_users()
        self.unload(list(self._loaded))

    def _load(self, lora: str, commits: Commits) -> _Loaded:
        expert, source = split_expert(lora)
        if not hasattr(self._pipe, "load_lora_weights"):
            raise UsageError(f"{type(self._pipe).__name__} takes no LoRA. Leave it out.", setting="lora")
        if expert and getattr(self._pipe, expert, None) is None:
            raise UsageError(f"This model has no `{expert}`. Name the LoRA without it.", setting="lora")
        file = read_lora(source, commits.get(source))
        loaded = _Loaded(next(self._names), file.digest)
        # diffusers loads into the first expert alone, unless it is told to load into the second alone.
        experts = [expert] if expert else [each for each in EXPERTS if getattr(self._pipe, each, None) is not None]
        try:
            for each in experts or [""]:
                self._load_into(each, file, loaded)
        except BaseException:
            self._remove(loaded)
            raise
        return loaded

    @torch.inference_mode(False)
    def _load_into(self, expert: str, file: LoraFile, loaded: _Loaded) -> None:
        pipe, tensors = self._pipe, {name: tensor.clone() for name, tensor in file.tensors.items()}
        model = getattr(pipe, expert) if expert else denoisers_of(pipe)[0]
        differences = take_differences(tensors, model)
        loaded.differences |= {(model, name): item for name, item in differences.items() if not changes_nothing(item)}
        before, names = Layout(model), set(tensors)
        try:
            with Origins(tensors) as origins:
                if tensors:
                    self._load_with_diffusers(tensors, file, loaded.adapter, expert, origins)
        except WrapperError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            raise UsageError(
                f"The LoRA {file.path} does not fit {type(pipe).__name__} ({cause}). Check which model it is for.",
                setting="lora",
            ) from error
        finally:
            values = before.take_back_values(origins)
            loaded.values |= {(model, name): value for name, value in values.items()}
            loaded.narrow += [before] if before.has_been_widened() else []
        weights = [weight for each in models_of(pipe).values() for weight in each.parameters()]
        applied = origins.read | origins.of([weights, [getattr(layer, "scaling", {}) for layer in self._layers()]])
        if names and not applied and not differences:
            raise UsageError(
                f"The LoRA {file.path} has no weights for {type(pipe).__name__}. Leave it out.", setting="lora"
            )
        applied |= before.overwritten_by
        if unused := [name for name in names - applied if not _is_idle(name, file.tensors)]:
            raise UnsupportedError(
                f"The LoRA {file.path} has tensors that cannot be applied to {type(pipe).__name__}, and the result "
                f"would be wrong without them: {in_a_list(unused)}. Check which model it is for.",
                setting="lora",
            )
        self._check_factors_are_whole(loaded.adapter, origins, file)

    def _load_with_diffusers(
        self, tensors: dict[str, Tensor], file: LoraFile, adapter: str, expert: str, origins: Origins
    ) -> None:
        def converted(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            """With what diffusers would drop, or reads only from a file."""
            weights, *alphas, _ = convert(*args, **kwargs)
            return {**weights, **magnitudes_for(weights, tensors, origins)}, *alphas, file.config

        convert = self._pipe.lora_state_dict
        factors = {name: tensor for name, tensor in tensors.items() if not name.endswith(".dora_scale")}
        place = {"load_into_transformer_2": True} if expert == EXPERTS[1] else {}
        # `origins` follows only this thread, and transformers would load in others.
        in_this_thread: Any = os.environ, "HF_DEACTIVATE_ASYNC_LOAD", "1"
        with attached([(vars(self._pipe), "lora_state_dict", converted), in_this_thread]):
            self._pipe.load_lora_weights(factors, adapter_name=adapter, **place)

    def _check_factors_are_whole(self, adapter: str, origins: Origins, file: LoraFile) -> None:
        """peft makes up a factor that the file lacks, or leaves it empty."""
        for model in models_of(self._pipe).values():
            for name, layer in model.named_modules():
                factors = [
                    getattr(layer, side)[adapter]
                    for side in ("lora_A", "lora_B")
                    if adapter in getattr(layer, side, ())
                ]
                if len({bool(origins.of(factor.weight)) for factor in factors}) > 1:
                    message = f"The LoRA {file.path} has only one of the two factors of {name}. Download it again."
                    raise UsageError(message, setting="lora")

    def _remove(self, loaded: _Loaded) -> None:
        if any(loaded.adapter in _adapters_of(layer) for layer in self._layers()):
            self._pipe.delete_adapters(loaded.adapter)
        for layout in loaded.narrow:
            layout.narrow_again()

    def _layers(self) -> Iterator[Any]:
        models = models_of(self._pipe).values()
        return (layer for model in models for layer in model.modules() if isinstance(layer, BaseTunerLayer))


def _adapters_of(layer: Any) -> set[str]:
    return {name for holder in layer.adapter_layer_names for name in getattr(layer, holder)}


def _is_idle(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it would change nothing: it is all zeros, or belongs to a pair of factors of which one is."""
    layer = name.rpartition(".lora_")[0] or name.removesuffix(".alpha")
    ups = (tensors.get(f"{layer}.{up}.weight") for up in ("lora_up", "lora_B"))
    is_added = not name.endswith(("dora_scale", ".alpha", "norm.scale"))
    return (is_added and changes_nothing(tensors[name])) or any(up is not None and changes_nothing(up) for up in ups)
