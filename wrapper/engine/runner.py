"""A pipeline on this rank, set up as the configuration says, and called as each call does."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline

from ..cache.feature import cache_summary, disable_cache, enable_cache
from ..compat import default_compiler_cache
from ..distributed.mesh import current_mesh
from ..distributed.world import World
from ..errors import UsageError
from ..inputs.contents import cache_folder
from ..inputs.media import read_inputs
from ..memory.choice import read_limit
from ..memory.fitting import fit
from ..memory.machine import Limits, limits_for
from ..memory.stock import hide_progress_bars
from ..runtime.adapter import denoisers_of, guiders_of
from ..runtime.hooks import Hook, attached
from ..runtime.watching import current_watchers, watching_steps
from ..screen import say
from ..wrapping.call import mesh_of
from ..wrapping.pipeline import take_over_calls
from . import preparing
from .calls import Call
from .config import EngineConfig
from .loras import Loras
from .pixels import output_type_for, pixels_of
from .stopwatch import Stopwatch
from .text_cache import TextCache
from .variants import defaults_of, variant_of

_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


class Text(NamedTuple):
    """What each request of a call has for itself."""

    prompt: str
    negative_prompt: str | None
    seed: int


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: preparing.Checkpoint, world: World, sharded: bool) -> None:
        """Loads the pipeline, with everything that does not depend on the layout."""
        self.config, self.world, self.texts = config, world, TextCache()
        hide_progress_bars(keep_downloads=world.rank == 0)
        mesh, self._demands = current_mesh(), checkpoint.demands
        limits = (
            limits_for(mesh, read_limit(config.memory_limit or "auto")) if config.places_itself else Limits([math.inf])
        )
        self.pipe = preparing.load(config, checkpoint, sharded, limits.least)
        self._loras = Loras(self.pipe, checkpoint.loras, checkpoint.commits)
        self._scheduler, self._guider = self.pipe.scheduler, guiders_of(self.pipe).get("guider")
        preparing.scheduler_for(self._scheduler, checkpoint.scheduler, checkpoint.flow_shift)  # For its errors.
        self._placing = fit(self.pipe, limits, mesh) if config.places_itself else None
        if config.offload:
            preparing.offload(self.pipe, config, world.device)
        elif self._placing is None and not (sharded and mesh.size > 1):
            self.pipe.to(world.device)
        self._variants, self._is_divided = {checkpoint.pipeline_class: self.pipe}, False
        self._set_up(self.pipe)
        self.last_used = self.pipe

    def compile(self) -> None:
        if self.config.use_torch_compile:
            # torch fills in the variable on import, with a place among the temporary files, which a reboot loses.
            if os.environ.get(_COMPILER_CACHE) in (None, default_compiler_cache()):
                os.environ[_COMPILER_CACHE] = str(cache_folder() / "compiled")
            for model in denoisers_of(self.pipe):
                model.compile_repeated_blocks(dynamic=self.config.expects_any_size or None)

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

    def prepare(self, call: Call, texts: Sequence[Text]) -> tuple[DiffusionPipeline, dict[str, Any]]:
        """The pipeline, with all that is no argument set for this call, and the arguments."""
        settings, pipe, arguments = call.settings, self._variant(call.pipeline_class), dict(call.arguments)
        self._loras.use(settings.lora, settings.lora_scale, call.commits)
        pipe.scheduler = preparing.scheduler_for(self._scheduler, settings.scheduler, settings.flow_shift)
        if settings.cache is None:
            disable_cache(pipe)
        else:
            enable_cache(pipe, settings.cache)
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
        return pipe, {**arguments, **inputs, **given, "output_type": output_type_for(pipe)}

    def run(self, pipe: DiffusionPipeline, arguments: dict[str, Any], first: Text, stopwatch: Stopwatch) -> Any:
        """The pipeline's output, which may have several results for a single prompt."""
        torch.manual_seed(first.seed)  # A few pipelines draw from the global state even with a generator.
        with (
            attached(self._hooks(pipe, arguments, stopwatch)),
            watching_steps(*current_watchers.get(), stopwatch.after_step),
        ):
            output = pipe(**arguments)
        if not pixels_of(output).isfinite().all():
            raise UsageError(f"The result for {first.prompt!r:.80} is not finite. Try a wider --dtype.")
        return output

    def _hooks(self, pipe: DiffusionPipeline, arguments: dict[str, Any], stopwatch: Stopwatch) -> Iterator[Hook]:
        for namespace, name, function in self.texts.hooks(pipe, arguments, self._loras.active):
            yield namespace, name, stopwatch.timing("text", function)
        for holder, name in ((getattr(pipe, "vae", None), "encode"), (pipe, "encode_image")):
            if hasattr(type(holder), name):
                yield vars(holder), name, stopwatch.timing("inputs", getattr(holder, name))

    def _set_up(self, pipe: DiffusionPipeline) -> None:
        hide_progress_bars(pipe)
        take_over_calls(pipe)  # So that its steps can be watched, on one rank too.
        if self._placing is not None:
            self._placing.add_to(pipe)
        if self._is_divided:
            preparing.divide(pipe, self.config)

    def _variant(self, pipeline_class: type[DiffusionPipeline]) -> DiffusionPipeline:
        if pipeline_class not in self._variants:
            self._variants[pipeline_class] = variant_of(self.pipe, pipeline_class)
            self._set_up(self._variants[pipeline_class])
        pipe = self._variants[pipeline_class]
        if pipe is not self.last_used and self.config.offload == "model":  # A pipeline frees only what it has hooked.
            preparing.offload(pipe, self.config, self.world.device)
        self.last_used = pipe
        return pipe


def skipped_steps(pipe: DiffusionPipeline, call: Call) -> tuple[int, int]:
    """In how many steps of the last call a cache left out blocks, and how many there were, over its branches."""
    branches = cache_summary(pipe) if call.settings.cache else []
    return sum(len(branch.skipped_steps) for branch in branches), sum(branch.steps for branch in branches)
