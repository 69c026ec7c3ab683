"""A pool's pipeline on a rank, and the twin of it that a call with choices of its own gets."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import diffusers
from diffusers import DiffusionPipeline, ModularPipeline
from peft.tuners.tuners_utils import BaseTunerLayer

from ..cache.feature import disable_cache, enable_cache
from ..cache.settings import Cache
from ..engine.loras import Loras
from ..engine.request import split_expert
from ..engine.text_cache import TextCache
from ..engine.variants import check_can_run, defaults_of, variant_of, variants_of
from ..errors import UsageError
from ..memory.components import check_nothing_is_dropped
from ..memory.stock import hide_progress_bars
from ..runtime.adapter import denoisers_of, has_callback, models_of
from ..runtime.features import set_setup, setup_of
from ..runtime.hooks import attached
from ..wrapping.pipeline import take_over_calls
from .choices import Choices, Lora

_INPUTS = {"image", "mask_image", "video"}


class Served:
    def __init__(self, pipe: DiffusionPipeline, is_stock: bool) -> None:
        self._pipe, self._loras = pipe, Loras(pipe, (), {})
        self._stamps: dict[str, object] = {}
        # None once the user's code has had the pipeline, since that may change how text is encoded.
        self._texts = TextCache() if is_stock else None

    def plain(self) -> DiffusionPipeline:
        """With none of the calls' LoRAs, which the user's own code does not know of."""
        self._texts = None
        if self._stamps:
            with self._keeping_the_users_loras():
                self._loras.unload()
            self._stamps = {}
        return self._pipe

    @contextmanager
    def for_call(self, choices: Choices, arguments: Collection[str]) -> Iterator[DiffusionPipeline]:
        """Nothing of the choices is left afterwards."""
        take_over_calls(self._pipe)  # On one rank nothing else has, and `apply` may have restored it.
        pipe = self._taking(_INPUTS.intersection(arguments))
        if choices.scheduler is not None or choices.cache is not None:
            pipe = copy.copy(pipe)
        if choices.scheduler is not None:
            pipe.scheduler = _scheduler(choices.scheduler, pipe.scheduler)
        if isinstance(choices.cache, Cache):
            enable_cache(pipe, choices.cache)
        elif choices.cache is False:
            disable_cache(pipe)
        if choices.loras is None:
            yield pipe
            return
        with self._keeping_the_users_loras():
            self._use(choices.loras)
            yield pipe

    def remembering_text(
        self, pipe: DiffusionPipeline, choices: Choices, arguments: Mapping[str, Any]
    ) -> AbstractContextManager[object]:
        if has_callback(arguments):
            self._texts = None
        return attached(self._texts.hooks(pipe, arguments, choices.loras or ()) if self._texts else ())

    def _taking(self, inputs: set[str]) -> DiffusionPipeline:
        """It is made for each call, so that it has all that was applied to the pipeline."""
        pipe = self._pipe
        if isinstance(pipe, ModularPipeline) or inputs <= defaults_of(type(pipe).__call__).keys():
            return pipe
        name, kinds = type(pipe).__name__, {key: type(model).__name__ for key, model in models_of(pipe).items()}
        variants = variants_of(name.removesuffix("Pipeline"), kinds)
        if (variant := next((each for each in variants if inputs <= defaults_of(each.__call__).keys()), None)) is None:
            if variants:
                raise UsageError(f"No form of {name} takes {' and '.join(sorted(inputs))}. Take a model for edits.")
            return pipe  # A class of the user's may take any argument.
        check_nothing_is_dropped(variant, kinds)
        check_can_run(variant, pipe.config, denoisers_of(pipe)[0].config)
        hide_progress_bars(twin := variant_of(pipe, variant))
        set_setup(twin, setup_of(pipe))
        take_over_calls(twin)
        return twin

    def _use(self, loras: tuple[Lora, ...]) -> None:
        if loras and not hasattr(self._pipe, "load_lora_weights"):
            raise UsageError(f"{type(self._pipe).__name__} takes no LoRA.")
        self._loras.unload(lora.name for lora in loras if self._stamps.get(lora.name) != lora.stamp)
        self._stamps |= {lora.name: lora.stamp for lora in loras}
        commits = {split_expert(lora.name)[1]: lora.commit for lora in loras}
        self._loras.active = None if loras or self._lora_layers() else ((), ())
        self._loras.use(tuple(lora.name for lora in loras), tuple(lora.scale for lora in loras), commits)
        self._stamps = {name: stamp for name, stamp in self._stamps.items() if name in self._loras.loaded}

    @contextmanager
    def _keeping_the_users_loras(self) -> Iterator[None]:
        """diffusers cannot say what their scales are, so each layer's own switches are put back."""
        before = {layer: (list(layer.active_adapters), layer.disable_adapters) for layer in self._lora_layers()}
        try:
            yield
        finally:
            for layer in self._lora_layers():
                active, is_disabled = before.get(layer, ([], False))
                layer.enable_adapters(not is_disabled)
                layer.set_adapter(active)

    def _lora_layers(self) -> list[BaseTunerLayer]:
        models = models_of(self._pipe).values()
        return [layer for model in models for layer in model.modules() if isinstance(layer, BaseTunerLayer)]


def _scheduler(chosen: Any, present: Any) -> Any:
    if isinstance(chosen, str):
        if not (chosen.endswith("Scheduler") and hasattr(diffusers, chosen)):
            raise UsageError(f"diffusers has no {chosen}. Give a class such as UniPCMultistepScheduler.")
        chosen = getattr(diffusers, chosen)
    return chosen if isinstance(chosen, diffusers.ConfigMixin) else chosen.from_config(present.config)
