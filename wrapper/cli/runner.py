"""A pipeline on this rank, set up and called as the options say."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

from ..distributed.mesh import current_mesh
from ..distributed.world import World
from ..errors import UsageError
from ..memory.loading import hide_progress_bars
from ..runtime.adapter import denoisers_of, guiders_of
from ..runtime.pipeline import take_over_calls
from . import preparing
from .arguments import call_arguments
from .loras import Loras
from .media import USUAL_FPS, Result, read_inputs
from .outline import RATES, Outline, defaults_of
from .prompts import Prompt
from .settings import with_settings

_PIXELS = ("images", "frames", "videos", "video")  # as pipelines name their results


class Runner:
    def __init__(self, outline: Outline, world: World, sharded: bool) -> None:
        """Loads the pipeline, with everything that does not depend on the layout."""
        self.outline, self.options, self.world = outline, outline.options, world
        options, pipeline_class = self.options, outline.pipeline_class(outline.options.inputs)
        hide_progress_bars(keep_loading=world.rank == 0)
        self.pipe = preparing.load(outline, pipeline_class, sharded)
        self._loras = Loras(self.pipe, [*(options.lora or ()), *options.named_loras.values()])
        self._scheduler, self._guider = self.pipe.scheduler, guiders_of(self.pipe).get("guider")
        preparing.with_flow_shift(self._scheduler, options.flow_shift)  # It raises before the first call.
        if not sharded or current_mesh().size == 1:
            preparing.place(self.pipe, options, world.device)
        self._variants, self._is_divided = {pipeline_class: self.pipe}, False
        self._prepare(self.pipe)
        self._last_used = self.pipe

    def compile(self) -> None:
        if self.options.use_torch_compile:
            for model in denoisers_of(self.pipe):
                model.compile_repeated_blocks()

    def divide(self) -> None:
        self._is_divided = True
        for pipe in self._variants.values():
            preparing.divide(pipe, self.options)

    def make(self, prompts: Sequence[Prompt]) -> list[Result]:
        """One call, for prompts with the same settings. A pipeline may return several results for a single one."""
        return self.run(*self.call_for(prompts), prompts[0])

    def run(self, pipe: DiffusionPipeline, arguments: dict[str, Any], first: Prompt) -> list[Result]:
        torch.manual_seed(first.seed)  # A few pipelines draw from the global state even with a generator.
        results = self.results(pipe(**arguments), first, arguments)
        if not all(np.isfinite(result.pixels).all() for result in results):
            raise UsageError(f"The result for {first.prompt!r:.80} is not finite. Try a wider --dtype.")
        return results

    def defaults_for(self, prompt: Prompt) -> dict[str, Any]:
        return self.outline.defaults(with_settings(self.options, prompt.settings).inputs)

    def call_for(self, prompts: Sequence[Prompt]) -> tuple[DiffusionPipeline, dict[str, Any]]:
        """The pipeline, with all that is no argument set for this call, and the arguments."""
        options = with_settings(self.options, prompts[0].settings)
        pipe, arguments = self._variant_for(options), call_arguments(self.outline, options)
        self._loras.use(options.lora or [], options.lora_scale)
        pipe.scheduler = preparing.with_flow_shift(self._scheduler, options.flow_shift)
        if self._guider is not None and "guidance_scale" not in defaults_of(type(pipe).__call__):
            scale = {"guidance_scale": arguments.pop("guidance_scale")} if "guidance_scale" in arguments else {}
            pipe.guider = self._guider.new(**scale)
        if options.fps and self.outline.makes_sound:  # In any other pipeline, it only says how fast the frames play.
            arguments = {name: options.fps for name in RATES if name in self.defaults_for(prompts[0])} | arguments
        own: dict[str, list[Any]] = {
            "prompt": [prompt.prompt for prompt in prompts],
            "negative_prompt": [prompt.negative_prompt for prompt in prompts],
            "generator": [torch.Generator().manual_seed(prompt.seed) for prompt in prompts],
        }
        given = {name: items if len(items) > 1 else items[0] for name, items in own.items() if items[0] is not None}
        return pipe, {**arguments, **read_inputs(options), **given, "output_type": "np"}

    def results(self, output: Any, prompt: Prompt, arguments: dict[str, Any]) -> list[Result]:
        options = with_settings(self.options, prompt.settings)
        values = output.values if self.outline.is_modular else output if isinstance(output, Mapping) else {}
        name = next((name for name in _PIXELS if values.get(name) is not None), None)
        pixels = np.asarray(output[0] if name is None else values[name])
        pixels = pixels[None] if name == "video" and pixels.ndim == 4 else pixels
        if (sound := next((values[name] for name in ("audio", "sound") if values.get(name) is not None), None)) is None:
            return [Result(item, options.fps or USUAL_FPS) for item in pixels]
        fps = self.outline.rate_with_sound(self.defaults_for(prompt) | arguments) or USUAL_FPS
        sounds = torch.as_tensor(sound).float().cpu().reshape(len(pixels), -1, sound.shape[-1]).numpy()
        sampling_rate = values.get("sampling_rate") or self._sampling_rate()
        return [Result(item, round(fps), own, sampling_rate) for item, own in zip(pixels, sounds, strict=True)]

    def _prepare(self, pipe: DiffusionPipeline) -> None:
        hide_progress_bars(pipe)
        preparing.add_cache(pipe, self.options)
        take_over_calls(pipe)  # So that its steps can be watched, on one rank too.
        if self._is_divided:
            preparing.divide(pipe, self.options)

    def _variant_for(self, options: Namespace) -> DiffusionPipeline:
        pipeline_class = self.outline.pipeline_class(options.inputs)
        if pipeline_class not in self._variants:
            self._variants[pipeline_class] = preparing.variant_of(self.pipe, pipeline_class)
            self._prepare(self._variants[pipeline_class])
        pipe = self._variants[pipeline_class]
        if pipe is not self._last_used and options.offload == "model":  # A pipeline frees only what it has hooked.
            preparing.place(pipe, options, self.world.device)
        self._last_used = pipe
        return pipe

    def _sampling_rate(self) -> int:
        parts = (getattr(self.pipe, name, None) for name in ("vocoder", "sound_tokenizer", "audio_vae"))
        configs = [part.config for part in parts if part is not None]
        names = ("output_sampling_rate", "sampling_rate", "sample_rate")
        return next(config[name] for config in configs for name in names if name in config)
