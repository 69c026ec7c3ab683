"""What can be said of a pipeline without running it: from its checkpoint's description, or once it is loaded."""

import functools
import inspect
import runpy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.configuration_utils import FrozenDict

from ..degrees import Workload
from ..errors import UnsupportedError, UsageError
from ..families import check_is_plan
from ..inputs.files import CONTINUED
from ..loading.checkpoint import Checkpoint
from ..loading.loras import Commits
from ..memory.choice import read_limit
from ..memory.survey import named_models, unwrapped_parts
from ..plans.geometry import USUAL_FRAMES, Demand, Geometry
from ..plans.registry import register_plan
from ..plans.sizes import workload_of
from ..runtime.adapter import DENOISERS, denoisers_of, guiders_of, is_guided
from ..traits import KEEPING_MASKED_FRAMES, WITH_CHANNELS_FOR_A_PICTURE
from ..wrapping.call import stock_class_of
from ..wrapping.division import plan_of
from .config import EngineConfig
from .layouts import Layouts, with_quantising
from .variants import defaults_of, variants_of, with_every_part, with_further_ones


class PipelineSpec:
    """`shell` is the loaded pipeline or else one with its models on the meta device, and with no tokenizer."""

    def __init__(self, config: EngineConfig, commits: Commits, loaded: DiffusionPipeline | None = None) -> None:
        self.config, self.commits, self._is_loaded = config, commits, loaded is not None
        self.shell: Any = self.new_shell() if loaded is None else loaded
        self.is_modular = isinstance(self.shell, ModularPipeline)
        if not denoisers_of(self.shell):
            raise UsageError(f"{type(self.shell).__name__} has no transformer or UNet to divide.")
        self.denoiser = denoisers_of(self.shell)[0]
        self.components: Collection[str] = self.checkpoint.components if loaded is None else named_models(loaded)
        if config.plan and loaded is None:
            register_own_plan(config.plan, type(self.denoiser))

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return checkpoint_of(self.config, self.commits)

    def new_shell(self) -> Any:
        """It is not constructed, because many constructors try their tokenizers out."""
        checkpoint = self.checkpoint
        if checkpoint.is_modular:
            shell = checkpoint.modular_pipeline()
        else:
            is_asked = checkpoint.pipeline_class is not DiffusionPipeline
            shell = object.__new__(
                checkpoint.pipeline_class if is_asked else _diffusers_class(checkpoint.index["_class_name"])
            )
            defaults = defaults_of(type(shell).__init__)
            vars(shell)["_internal_dict"] = FrozenDict(defaults | checkpoint.index)
            vars(shell).update(
                dict.fromkeys(name for name in {*defaults, *checkpoint.components} if not hasattr(type(shell), name))
            )
            if guider := checkpoint.components.get("guider"):
                vars(shell)["guider"] = guider.kind.from_pretrained(guider.folder.repository, **guider.folder.place)
        is_first = "shell" not in vars(self)
        vars(shell).update(
            {name: model.empty if is_first else model.new_empty() for name, model in checkpoint.models.items()}
        )
        switch_on_vae(vars(shell).get("vae"), self.config)
        return shell

    def pipeline_class(self, inputs: Collection[str]) -> type[DiffusionPipeline]:
        """The first of its own class and that one's variants that takes all of these arguments."""
        classes = self._variants
        if CONTINUED in inputs:
            inputs = {*inputs, *self.inputs_to_go_on} - {CONTINUED}
        return next((each for each in classes if set(inputs) <= defaults_of(each.__call__).keys()), classes[0])

    def defaults(self, inputs: Collection[str]) -> dict[str, Any]:
        """Each argument of a call with these inputs. A guider's scale counts as one."""
        own = self._modular_defaults if self.is_modular else defaults_of(self.pipeline_class(inputs).__call__)
        return {**self._guider_defaults, **own}

    def can_read_a_picture(self, pipeline_class: type) -> bool:
        """False if the class would give it in channels that this checkpoint lacks."""
        if self.is_modular or not pipeline_class.__name__.startswith(WITH_CHANNELS_FOR_A_PICTURE):
            return True
        denoiser = self.denoiser.config
        return bool(self.shell.config.get("expand_timesteps")) or denoiser["in_channels"] != denoiser["out_channels"]

    @property
    def keeps_several_frames(self) -> bool:
        return self._variants[0].__name__.startswith(KEEPING_MASKED_FRAMES)

    @property
    def inputs_to_go_on(self) -> set[str]:
        """Those in which a window is given the end of the last."""
        return {"video", "mask"} if self.keeps_several_frames else {"image"}

    @property
    def takes_any_argument(self) -> bool:
        """A class of the user's may, and a loaded modular pipeline has some of its own, such as `output`."""
        kinds = [item.kind for item in inspect.signature(stock_class_of(self.shell).__call__).parameters.values()]
        is_users = not stock_class_of(self.shell).__module__.startswith("diffusers.")
        return self._is_loaded and (self.is_modular or (is_users and inspect.Parameter.VAR_KEYWORD in kinds))

    @functools.cached_property
    def _variants(self) -> list[Any]:
        stock = stock_class_of(self.shell)
        if self.is_modular or self.config.pipeline:
            return with_further_ones([with_every_part(stock, self.components)])
        name = stock.__name__.removesuffix("Pipeline")
        if self._is_loaded:
            return [stock, *variants_of(name, self.components)]
        name += "ControlNet" if self.config.controlnet else ""
        return variants_of(name, self.components) or [_diffusers_class(f"{name}Pipeline")]

    @functools.cached_property
    def _modular_defaults(self) -> dict[str, Any]:
        """Blocks also list groups of inputs, which have no name."""
        return {name: value for name, value in self.shell.default_call_parameters.items() if name is not None}

    @property
    def _guider_defaults(self) -> dict[str, Any]:
        guider: Any = guiders_of(self.shell).get("guider")
        return {"guidance_scale": guider.guidance_scale} if hasattr(guider, "guidance_scale") else {}

    @functools.cached_property
    def makes_video(self) -> bool:
        return any(name == "num_frames" or name.endswith("video") for name in self.defaults(()))

    @property
    def makes_sound(self) -> bool:
        return any(name in self.components for name in ("audio_vae", "sound_tokenizer"))

    def is_guided(self, arguments: Mapping[str, Any]) -> bool:
        """For all of a call's arguments, with the defaults."""
        if self._guider_defaults:
            return arguments["guidance_scale"] > 1
        as_in_a_call: Any = object.__new__(stock_class_of(self.shell))
        scales = {
            f"_{name}": 0 if value is None else value for name, value in arguments.items() if name.endswith("_scale")
        }
        vars(as_in_a_call).update({**vars(self.shell), "_guidance_scale": 0, **scales})
        return is_guided(as_in_a_call, arguments)

    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.denoiser, getattr(self.shell, "vae", None))

    @property
    def has_one_size(self) -> bool:
        return bool(self.denoiser.config.get("use_learned_positional_embeddings"))

    @functools.cached_property
    def token_side(self) -> int:
        """In pixels."""
        return self.geometry.token_side

    def demand(self, arguments: Mapping[str, Any]) -> Demand:
        """An input video's length is not known yet."""
        frames = {"num_frames": USUAL_FRAMES} if self.makes_video and not arguments.get("num_frames") else {}
        return Demand.of({**arguments, **frames}, self.geometry)

    def layouts(self, arguments: Mapping[str, Any], results: int) -> Layouts:
        """For so many calls with these arguments."""
        config, demand = self.config, self.demand(arguments)
        is_known = self._is_loaded or self.checkpoint.empty_models().keys() & DENOISERS
        parts = unwrapped_parts(named_models(self.shell)) if config.places_itself and is_known else {}
        if not self._is_loaded:
            parts = {
                name: each for name, each in parts.items() if name.partition(".")[0] in self.checkpoint.empty_models()
            }
        workload = with_quantising(self._workload(arguments, demand, results), self.denoiser)
        can_shard = not (workload.widening or workload.is_w8a8)
        return Layouts(workload, demand, parts, read_limit(config.memory_limit or "auto"), can_shard)

    def _workload(self, arguments: Mapping[str, Any], demand: Demand, results: int) -> Workload:
        """Its tokens are those of the image or video that is made. The text's and the inputs' are not known yet."""
        tokens, degrees = demand.result_tokens(self.geometry), self.config.degrees
        try:
            plan = plan_of(self.denoiser)
        except UnsupportedError:
            if self.config.rank_count > 1 and not (degrees and degrees.replica_ranks == 1):
                raise
            return Workload(1, tokens, prompts=results)  # Nothing is divided, so a model with no plan will do.
        guided, itemsize = (
            bool(plan.pipelines) and self.is_guided(arguments),
            getattr(torch, self.config.dtype).itemsize,
        )
        return replace(workload_of(self.denoiser, plan, tokens), guided=guided, prompts=results, itemsize=itemsize)


def checkpoint_of(config: EngineConfig, commits: Commits, pipeline_class: type | None = None) -> Checkpoint:
    quantize: Any = config.quantize
    return Checkpoint(
        config.source,
        getattr(torch, config.dtype),
        pipeline_class or (_diffusers_class(config.pipeline) if config.pipeline else DiffusionPipeline),
        commits[config.source],
        config.variant,
        quantize,
        config.single_file,
        config.replacements,
        commits,
        stays_packed=not config.is_sharded,
    )


def switch_on_vae(vae: Any, config: EngineConfig) -> None:
    """A batch is decoded one result at a time, so that the VAE evicts no more blocks than it does for one."""
    if config.places_itself and config.loader is None and hasattr(vae, "use_slicing"):
        vae.use_slicing = True
    for name in ("enable_tiling", "enable_slicing"):
        if vae is not None and getattr(config, name):
            getattr(vae, name)()


def register_own_plan(file: str, model_class: type) -> None:
    names = runpy.run_path(file)
    if (plan := names.get("PLAN", names.get("plan"))) is None:
        raise UsageError(f"--plan {file} must define PLAN = wrapper.Plan(...).", setting="plan")
    check_is_plan(plan)
    register_plan(model_class, plan)


def _diffusers_class(name: str) -> type:
    found = getattr(diffusers, name, None)
    if not (isinstance(found, type) and issubclass(found, DiffusionPipeline | ModularPipeline)):
        message = f"diffusers {diffusers.__version__} has no {name}. Name its pipeline with --pipeline."
        raise UsageError(message, setting="pipeline")
    return found
