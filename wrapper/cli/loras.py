"""Switching a pipeline among LoRAs from one call to the next."""

import itertools
from collections.abc import Sequence

from diffusers import DiffusionPipeline

from ..errors import UsageError

_MOST_IDLE = 4  # that stay loaded, beside those that were named at the start


class Loras:
    def __init__(self, pipe: DiffusionPipeline, lasting: Sequence[str]) -> None:
        self._pipe, self._lasting = pipe, lasting
        self._adapters: dict[str, str] = {}  # each source's name, with the one that was used last at the end
        self._names = (f"lora_{number}" for number in itertools.count())
        self._active: object = ([], None)
        for source in lasting:
            self._load(source)

    def use(self, sources: list[str], scales: list[float] | None) -> None:
        if (sources, scales) == self._active:
            return
        names = [self._load(source) for source in sources]
        for source in [source for source in self._adapters if source not in (*sources, *self._lasting)][:-_MOST_IDLE]:
            self._pipe.delete_adapters(self._adapters.pop(source))
        if names:
            self._pipe.enable_lora()
            self._pipe.set_adapters(names, scales)
        else:
            self._pipe.disable_lora()
        self._active = sources, scales

    def _load(self, source: str) -> str:
        if (name := self._adapters.pop(source, None)) is None:
            name, self._active = next(self._names), None
            self._pipe.load_lora_weights(source, adapter_name=name)
            if not any(name in names for names in self._pipe.get_list_adapters().values()):
                raise UsageError(f"The LoRA {source} has no weights for {type(self._pipe).__name__}. Leave it out.")
        self._adapters[source] = name
        return name
