"""Switching a pipeline among LoRAs from one call to the next."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from diffusers import DiffusionPipeline

from ..errors import UsageError
from .request import EXPERTS, split_expert

_MOST_IDLE = 4  # that stay loaded, beside those that were named at the start

Commits = Mapping[str, str | None]  # of each source that is a hub id


class Loras:
    def __init__(self, pipe: DiffusionPipeline, lasting: Sequence[str], commits: Commits) -> None:
        self._pipe, self._lasting = pipe, lasting
        self._adapters: dict[str, str] = {}  # each LoRA's name, with the one that was used last at the end
        self._names = (f"dit_wrapper_{number}" for number in itertools.count())
        self.active: object = ((), ())
        for lora in lasting:
            self._load(lora, commits)

    @property
    def loaded(self) -> Collection[str]:
        return self._adapters.keys()

    def use(self, loras: tuple[str, ...], scales: tuple[float, ...], commits: Commits) -> None:
        if (loras, scales) == self.active:
            return
        names = [self._load(lora, commits) for lora in loras]
        self.unload([lora for lora in self._adapters if lora not in (*loras, *self._lasting)][:-_MOST_IDLE])
        if names:
            self._pipe.enable_lora()
            self._pipe.set_adapters(names, list(scales) or None)
        else:
            self._pipe.disable_lora()
        self.active = loras, scales

    def unload(self, loras: Iterable[str] | None = None) -> None:
        """These, or all."""
        for lora in self._adapters.keys() & set(self._adapters if loras is None else loras):
            self._pipe.delete_adapters(self._adapters.pop(lora))
            self.active = None

    def _load(self, lora: str, commits: Commits) -> str:
        if (name := self._adapters.pop(lora, None)) is None:
            name, self.active = next(self._names), None
            expert, source = split_expert(lora)
            # Offline, diffusers 0.39 wants a name even for a file, where it only says which format to try first.
            named = {"weight_name": "lora.safetensors"} if os.path.isfile(source) else {}
            # diffusers loads into the first expert alone, unless it is told to load into the second alone.
            experts = [expert] if expert else [each for each in EXPERTS if getattr(self._pipe, each, None) is not None]
            for each in experts or EXPERTS[:1]:
                place = {"load_into_transformer_2": True} if each == EXPERTS[1] else {}
                self._pipe.load_lora_weights(source, adapter_name=name, revision=commits[source], **named, **place)
            if not any(name in names for names in self._pipe.get_list_adapters().values()):
                raise UsageError(f"The LoRA {source} has no weights for {type(self._pipe).__name__}. Leave it out.")
        self._adapters[lora] = name
        return name
