"""A pipeline on this rank, set up as the configuration says, and called as each call does."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.modular_pipelines import PipelineState

from ..distributed.mesh import current_mesh
from ..distributed.world import World
from ..errors import UsageError
from ..inputs.media import read_inputs
from ..memory.choice import read_limit
from ..memory.fitting import fit
from ..memory.machine import limits_for
from ..memory.stock import hide_progress_bars
from ..results.result import Result
from ..runtime.adapter import denoisers_of, guiders_of
from ..screen import say
from ..wrapping.call import mesh_of
from ..wrapping.pipeline import take_over_calls
from . import preparing
from .calls import Call
from .config import EngineConfig
from .loras import Loras
from .pipeline_spec import defaults_of

_PIXELS = ("images", "frames", "videos", "video")  # as pipelines name their results


class Text(NamedTuple):
    """What each request of a call has for itself."""

    prompt: str
    negative_prompt: str | None
    seed: int


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: preparing.Checkpoint, world: World, sharded: bool) -> None:
        """Loads the pipeline, with everything that does not depend on the layout."""
        self.config, self.world = config, world
        hide_progress_bars(keep_loading=world.rank == 0)
        mesh, self._demands = current_mesh(), checkpoint.demands
        limits = limits_for(mesh, read_limit(config.memory_limit or "auto")) if config.places_itself else [math.inf]
        self.pipe = preparing.load(config, checkpoint, sharded, min(limits))
        self._loras = Loras(self.pipe, checkpoint.loras, checkpoint.commits)
        self._scheduler, self._guider = self.pipe.scheduler, guiders_of(self.pipe).get("guider")
        preparing.with_flow_shift(self._scheduler, checkpoint.flow_shift)  # It raises before the first call.
        self._placing = fit(self.pipe, limits, mesh) if config.places_itself else None
        if config.offload:
            preparing.offload(self.pipe, config, world.device)
        elif self._placing is None and not (sharded and mesh.size > 1):
            self.pipe.to(world.device)
        self._variants, self._is_divided = {checkpoint.pipeline_class: self.pipe}, False
        self._set_up(self.pipe)
        self._last_used = self.pipe

    def compile(self) -> None:
        if self.config.use_torch_compile:
            for model in denoisers_of(self.pipe):
                model.compile_repeated_blocks()

    def divide(self) -> None:
        self._is_divided = True
        for pipe in self._variants.values():
            preparing.divide(pipe, self.config)

    def place(self) -> None:
        """Before the first call, for the largest demand that fits."""
        if self._placing is not None:
            for demand in reversed(self._demands[1:]):
                try:
                    return self._placing.place(self.pipe, demand, mesh_of(self.pipe))
                except UsageError as error:
                    say(f"Note: The largest request that is allowed would be refused. {error}")
            self._placing.place(self.pipe, self._demands[0], mesh_of(self.pipe))

    @property
    def moves_models(self) -> bool:
        placement = None if self._placing is None else self._placing.placement
        return bool(self.config.offload) or (placement is not None and placement.kind not in ("resident", "shared"))

    def prepare(self, call: Call, texts: Sequence[Text]) -> tuple[DiffusionPipeline, dict[str, Any]]:
        """The pipeline, with all that is no argument set for this call, and the arguments."""
        settings, pipe, arguments = call.settings, self._variant(call.pipeline_class), dict(call.arguments)
        self._loras.use(settings.lora, settings.lora_scale, call.commits)
        pipe.scheduler = preparing.with_flow_shift(self._scheduler, settings.flow_shift)
        if self._guider is not None and "guidance_scale" not in defaults_of(type(pipe).__call__):
            scale = {"guidance_scale": arguments.pop("guidance_scale")} if "guidance_scale" in arguments else {}
            pipe.guider = self._guider.new(**scale)
        own: dict[str, list[Any]] = {
            "prompt": [text.prompt for text in texts],
            "negative_prompt": [text.negative_prompt for text in texts],
            "generator": [torch.Generator().manual_seed(text.seed) for text in texts],
        }
        given = {name: items if len(items) > 1 else items[0] for name, items in own.items() if items[0] is not None}
        size = (settings.width or 0, settings.height or 0) if settings.resize_input_images else None
        inputs = read_inputs(settings.inputs, size, settings.num_frames, call.has_alpha)
        return pipe, {**arguments, **inputs, **given, "output_type": "np"}

    def run(self, pipe: DiffusionPipeline, arguments: dict[str, Any], call: Call, first: Text) -> list[Result]:
        """A pipeline may return several results for a single prompt."""
        torch.manual_seed(first.seed)  # A few pipelines draw from the global state even with a generator.
        results = self.results(pipe(**arguments), call)
        if not all(np.isfinite(result.pixels).all() for result in results):
            raise UsageError(f"The result for {first.prompt!r:.80} is not finite. Try a wider --dtype.")
        return results

    def results(self, output: Any, call: Call) -> list[Result]:
        values = output.values if isinstance(output, PipelineState) else output if isinstance(output, Mapping) else {}
        name = next((name for name in _PIXELS if values.get(name) is not None), None)
        pixels = np.asarray(output[0] if name is None else values[name])
        pixels = pixels[None] if name == "video" and pixels.ndim == 4 else pixels
        if (sound := next((values[name] for name in ("audio", "sound") if values.get(name) is not None), None)) is None:
            return [Result(item, call.fps) for item in pixels]
        sounds = torch.as_tensor(sound).float().cpu().reshape(len(pixels), -1, sound.shape[-1]).numpy()
        sampling_rate = values.get("sampling_rate") or self._sampling_rate()
        return [Result(item, call.fps, own, sampling_rate) for item, own in zip(pixels, sounds, strict=True)]

    def _set_up(self, pipe: DiffusionPipeline) -> None:
        hide_progress_bars(pipe)
        preparing.add_cache(pipe, self.config)
        take_over_calls(pipe)  # So that its steps can be watched, on one rank too.
        if self._placing is not None:
            self._placing.add_to(pipe)
        if self._is_divided:
            preparing.divide(pipe, self.config)

    def _variant(self, pipeline_class: type[DiffusionPipeline]) -> DiffusionPipeline:
        if pipeline_class not in self._variants:
            self._variants[pipeline_class] = preparing.variant_of(self.pipe, pipeline_class)
            self._set_up(self._variants[pipeline_class])
        pipe = self._variants[pipeline_class]
        if pipe is not self._last_used and self.config.offload == "model":  # A pipeline frees only what it has hooked.
            preparing.offload(pipe, self.config, self.world.device)
        self._last_used = pipe
        return pipe

    def _sampling_rate(self) -> int:
        parts = (getattr(self.pipe, name, None) for name in ("vocoder", "sound_tokenizer", "audio_vae"))
        configs = [part.config for part in parts if part is not None]
        names = ("output_sampling_rate", "sampling_rate", "sample_rate")
        return next(config[name] for config in configs for name in names if name in config)
