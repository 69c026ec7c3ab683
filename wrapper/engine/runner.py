"""The pipeline on a rank, as the configuration sets it up. It makes the command's, the server's and a pool's calls."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline

from ..attention.backends import exact_at_first
from ..cache.feature import cache_summary, disable_cache, enable_cache
from ..costs import ASSUMED, Hardware
from ..distributed.measuring import measure_speeds
from ..distributed.mesh import current_mesh
from ..distributed.world import World
from ..inputs.files import Upload, digest_of
from ..inputs.media import read_inputs
from ..loading.loras import Loras
from ..loading.pipelines import hide_progress_bars
from ..loading.schedulers import scheduler_for
from ..memory.choice import read_limit
from ..memory.machine import Limits
from ..memory.mapped_files import check_files_are_unchanged
from ..memory.placement import limits_with, moves_weights, place_within, placing_of
from ..results.previews import Pace, Preview
from ..results.records import Recipe
from ..results.result import Result
from ..runtime.adapter import denoisers_of, guiders_of, has_callback, models_of, stepping_models_of
from ..runtime.features import set_setup, setup_of
from ..runtime.hooks import Hook, attached
from ..runtime.watching import Step, Watcher, watching_steps
from ..wrapping.call import mesh_of, stock_class_of
from ..wrapping.pipeline import take_over_calls
from . import preparing
from .calls import PipelineCall
from .config import EngineConfig
from .contents import LoadedContents
from .pipeline_spec import PipelineSpec, checkpoint_of
from .pixels import check_is_finite, results_of
from .previews import Previewer
from .prompt_lengths import PromptLengths
from .recording import context_of, recipe_of
from .stopwatch import Stopwatch
from .text_cache import TextCache
from .variants import defaults_of, variant_of


@dataclass(frozen=True)
class Job:
    call: PipelineCall
    own: Mapping[str, Any]  # the arguments that requests with the same settings do not share, such as the prompts
    seed: int  # of torch's own generators, from which a few pipelines draw even if they are given one
    later_prompts: Sequence[Any] = ()  # of the next calls, which are encoded while the encoders have the card
    previews: Pace = 0
    # Only a window of a longer video has these.
    inputs: Mapping[str, Any] | None = None  # in place of those in the settings' files
    window: int = 0
    # Only a pool's call has these.
    scheduler: Any = None  # an object or a class
    keeps_users_loras: bool = False  # those that its function or an apply has loaded


class Outcome(NamedTuple):
    output: Any  # the pipeline's
    pipe: DiffusionPipeline  # that made it
    recipe: Recipe
    context: dict[str, Any]  # the rest of its record
    skipped_steps: tuple[int, int]  # in which a cache left out blocks, and all steps, over its branches


@dataclass(frozen=True)
class Listeners:
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    after_step: Watcher = lambda _: None
    on_preview: Callable[[Preview], None] = lambda _: None


class Runner:
    def __init__(self, config: EngineConfig, start: preparing.Start, world: World) -> None:
        """Loads the pipeline, with everything that does not depend on the layout."""
        self.config, self.world, self.start = config, world, start
        hide_progress_bars(keep_downloads=world.rank == 0)
        mesh, asked = current_mesh(), read_limit(config.memory_limit or "auto")
        checkpoint = None if config.loader else checkpoint_of(config, start.commits, start.pipeline_class)
        self._contents = LoadedContents(checkpoint, config.plan, start.commits, mesh.replica_grid.ranks.rank == 0)
        limits = limits_with((), asked, mesh) if config.places_itself else Limits([math.inf])
        self.pipe = preparing.load(config, checkpoint, start.demand, limits.least)
        hide_progress_bars(self.pipe)
        # None once the user's code has had the pipeline, since that may change how text is encoded.
        self.texts = None if config.loader else TextCache()
        self._previewer, self._loras = Previewer(world), Loras(self.pipe)
        self._loras.lasting.update(start.loras)
        for lora in start.loras:
            self._contents.use_loras(self._loras, [lora], (), start.commits)
        if start.schedule:
            scheduler_for(self.pipe.scheduler, **start.schedule)
        self._is_offloaded_elsewhere = False  # whether a call's own pipeline has had the models last
        if config.offload:
            preparing.offload(self.pipe, config, world.device)
        elif not (config.places_itself and denoisers_of(self.pipe)):
            if not (start.divides and config.is_sharded and mesh.size > 1):
                self.pipe.to(world.device)
        elif placing_of(self.pipe) is None:  # A function may have left weights on the card.
            place_within(limits_with(models_of(self.pipe).values(), asked, mesh), self.pipe, mesh)

    def place(self) -> None:
        """Before the first call."""
        if (placing := placing_of(self.pipe)) is not None:
            placing.place(self.pipe, self.start.demand, mesh_of(self.pipe))

    def hardware(self) -> Hardware | None:
        """A replica's, if its weights are placed within a limit. All of its ranks come here."""
        if (placing := placing_of(self.pipe)) is None or placing.limit == math.inf:
            return None
        mesh = current_mesh()
        link, speeds = mesh.replica_grid.link, mesh.replica_grid.speeds
        if link is None:  # One rank has had no cause to measure them.
            link, speeds = next(iter(ASSUMED.values())).link, measure_speeds(mesh.all_gather_object)
        count = self.world.replicas
        return Hardware(link, speeds * count, (placing.limit,) * mesh.size * count, placing.host_bandwidth)

    def spec(self) -> PipelineSpec:
        """Of the pipeline as it is now."""
        return PipelineSpec(self.config, self.start.commits, self.pipe)

    @functools.cached_property
    def prompt_lengths(self) -> PromptLengths:
        """It holds while `texts` does."""
        return PromptLengths(PipelineSpec(self.config, self.start.commits))

    def hand_over(self) -> DiffusionPipeline:
        """To the user's code, with none of the calls' LoRAs, which that does not know of."""
        self.texts = None
        self._loras.unload_all()
        return self.pipe

    def run(self, job: Job, listeners: Listeners) -> Outcome:
        """Nothing of the job's settings reaches a later one. An error gets the `stage` in which it was raised."""
        call, stopwatch, models = job.call, listeners.stopwatch, models_of(self.pipe).values()
        settings = call.settings

        def after_step(step: Step) -> None:
            windows = call.windows.count if call.windows else 1
            done, total = job.window * step.total + step.done, windows * step.total
            listeners.after_step(step._replace(done=done, total=total))
            if show is not None and self._previewer.is_due(done, total, job.previews):
                show(step)

        self._contents.check_model(models, self.start.may_reload)
        with stopwatch.during("inputs"):
            if job.keeps_users_loras and not settings.lora:
                self._loras.use_the_users()
            else:
                self._contents.use_loras(self._loras, settings.lora, settings.lora_scale, call.commits)
            files = {name: [Upload.from_disk(file) for file in own] for name, own in settings.inputs.items()}
            size = (settings.width or 0, settings.height or 0) if settings.resize_input_images else None
            inputs = read_inputs(files, size, settings.num_frames, call.has_alpha) if job.inputs is None else job.inputs
            arguments = {**call.arguments, **inputs, **job.own}
            pipe = self._pipeline_for(job, arguments)
            show = self._previewer.watcher(pipe, call, arguments, listeners.on_preview) if job.previews else None
        if has_callback(arguments):
            self.texts = None
        torch.manual_seed(job.seed)
        try:
            with (
                attached(self._hooks(pipe, arguments, job, stopwatch)),
                exact_at_first(stepping_models_of(pipe), settings.exact_attention_steps or 0) as count_step,
                watching_steps(after_step, lambda step: count_step(step.done), stopwatch.after_step),
            ):
                output = pipe(**arguments)
        except Exception as error:
            vars(error)["stage"] = stopwatch.stage
            raise
        check_files_are_unchanged(models)
        set_setup(self.pipe, replace(setup_of(self.pipe), report=setup_of(pipe).report))  # for `describe`
        read: dict[str, str] = {file: file for own in files.values() for file in own}
        recipe = recipe_of(self.config, call, self._contents.__getitem__, lambda file: digest_of(read[file]))
        branches, mesh = cache_summary(pipe) if settings.cache else [], current_mesh()
        skipped = sum(len(branch.skipped_steps) for branch in branches), sum(branch.steps for branch in branches)
        return Outcome(output, pipe, recipe, context_of(mesh.degrees, mesh.replica_grid.shares.weights), skipped)

    def results_of(self, job: Job, listeners: Listeners, is_heard: bool = True) -> list[Result]:
        """As bytes on the host. A rank that is not heard only checks them."""
        outcome, call = self.run(job, listeners), job.call
        check_is_finite(outcome.output, job.own.get("prompt"))
        facts: dict[str, Any] = {"recipe": outcome.recipe, "context": outcome.context, "crf": call.settings.crf}
        results = results_of(outcome.output, outcome.pipe, call.fps) if is_heard else []
        return [replace(result, **facts, skipped_steps=outcome.skipped_steps) for result in results]

    def _pipeline_for(self, job: Job, arguments: dict[str, Any]) -> DiffusionPipeline:
        """Another over the same models, if the call needs anything of its own. It may take an argument for that."""
        settings, pipe = job.call.settings, self.pipe
        take_over_calls(pipe)  # So that its steps can be watched, on one rank too, and after a `restore`.
        guider = guiders_of(pipe).get("guider")
        has_own_scale = guider is not None and "guidance_scale" in arguments.keys() - defaults_of(type(pipe).__call__)
        chosen = job.scheduler or settings.scheduler
        schedule = chosen, settings.scheduler_config, settings.flow_shift, settings.sigmas
        if job.call.pipeline_class is not stock_class_of(pipe):
            hide_progress_bars(pipe := variant_of(pipe, job.call.pipeline_class))
            set_setup(pipe, setup_of(self.pipe))
            take_over_calls(pipe)
        elif any(schedule) or settings.cache_method or has_own_scale:
            pipe = copy.copy(pipe)
        if self.config.offload == "model" and (pipe is not self.pipe or self._is_offloaded_elsewhere):
            preparing.offload(pipe, self.config, self.world.device)  # A pipeline frees only what it has hooked.
        self._is_offloaded_elsewhere = pipe is not self.pipe
        if any(schedule):
            pipe.scheduler = scheduler_for(pipe.scheduler, *schedule)
        if settings.cache is not None:
            enable_cache(pipe, settings.cache)
        elif settings.cache_method:
            disable_cache(pipe)
        if guider is not None and has_own_scale:
            pipe.guider = guider.new(guidance_scale=arguments.pop("guidance_scale"))
        return pipe

    def _hooks(
        self, pipe: DiffusionPipeline, arguments: dict[str, Any], job: Job, stopwatch: Stopwatch
    ) -> Iterator[Hook]:
        later = job.later_prompts if moves_weights(pipe) else ()
        for namespace, name, function in (
            self.texts.hooks(pipe, arguments, self._loras.active, later) if self.texts else ()
        ):
            yield namespace, name, stopwatch.timing("text", function)
        for holder, name in ((getattr(pipe, "vae", None), "encode"), (pipe, "encode_image")):
            if hasattr(type(holder), name):
                yield vars(holder), name, stopwatch.timing("inputs", getattr(holder, name))
