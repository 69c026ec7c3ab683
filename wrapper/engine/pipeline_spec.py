"""What a model's configuration says of it, before any weight is read."""

import functools
import runpy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.configuration_utils import FrozenDict

from ..degrees import Workload
from ..errors import UsageError
from ..families import check_is_plan
from ..hub import commit_of
from ..memory.components import class_names_in
from ..memory.geometry import USUAL_FRAMES, USUAL_SIDE, Geometry, first_setting
from ..memory.modular import is_modular, modular_pipeline, read_index, saved_components
from ..plans.registry import register_plan
from ..plans.sizes import workload_of
from ..runtime.adapter import DENOISERS, denoisers_of, guiders_of, is_guided
from ..wrapping.division import plan_of
from .config import EngineConfig
from .variants import defaults_of, variants_of, with_every_part


class PipelineSpec:
    """`shell` is a pipeline with its denoisers and VAE on the meta device, and with no other model."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, model = config, config.source
        self.revision = commit_of(model, config.revision)
        self.index = read_index(model, self.revision)
        self.components = class_names_in(self.index)
        asked = _diffusers_class(config.pipeline) if config.pipeline else DiffusionPipeline
        self.is_modular = is_modular(model, asked, self.revision)
        self.shell = self._modular_shell() if self.is_modular else self._classic_shell(asked)
        if not denoisers_of(self.shell):
            raise UsageError(f"{type(self.shell).__name__} has no transformer or UNet to divide.")
        self.denoiser = denoisers_of(self.shell)[0]
        self.denoiser_classes = {name: type(model) for name in DENOISERS if (model := vars(self.shell).get(name))}
        if config.plan:
            register_own_plan(config.plan, type(self.denoiser))

    def pipeline_class(self, inputs: Collection[str]) -> type[DiffusionPipeline]:
        """The first of the saved class and its variants that takes all of these arguments."""
        classes = self._variants
        return next((each for each in classes if set(inputs) <= defaults_of(each.__call__).keys()), classes[0])

    def defaults(self, inputs: Collection[str]) -> dict[str, Any]:
        """Each argument of a call with these inputs. A guider's scale counts as one."""
        own = self._modular_defaults if self.is_modular else defaults_of(self.pipeline_class(inputs).__call__)
        return {**self._guider_defaults, **own}

    @functools.cached_property
    def _variants(self) -> list[Any]:
        stock = type(self.shell)
        if self.is_modular or self.config.pipeline:
            return [with_every_part(stock, self.components)]
        name = stock.__name__.removesuffix("Pipeline") + "ControlNet" * bool(self.config.controlnet)
        return variants_of(name, self.components) or [_diffusers_class(f"{name}Pipeline")]

    @functools.cached_property
    def _modular_defaults(self) -> dict[str, Any]:
        return self.shell.default_call_parameters

    @property
    def _guider_defaults(self) -> dict[str, Any]:
        guider: Any = guiders_of(self.shell).get("guider")
        return {"guidance_scale": guider.guidance_scale} if hasattr(guider, "guidance_scale") else {}

    @functools.cached_property
    def makes_video(self) -> bool:
        return any(name == "num_frames" or name.endswith("video") for name in self.defaults(()))

    @property
    def makes_sound(self) -> bool:
        return bool(self.components.keys() & {"audio_vae", "sound_tokenizer"})

    @property
    def has_alpha(self) -> bool:
        """Whether its pictures, given and made, have a channel for transparency."""
        return first_setting(getattr(self.shell, "vae", None), "input_channels", "in_channels") == 4

    def is_guided(self, arguments: Mapping[str, Any]) -> bool:
        """For all of a call's arguments, with the defaults."""
        if self._guider_defaults:
            return arguments["guidance_scale"] > 1
        as_in_a_call: Any = object.__new__(type(self.shell))
        scales = {f"_{name}": value or 0 for name, value in arguments.items() if name.endswith("_scale")}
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

    def workload(self, arguments: Mapping[str, Any], prompts: int) -> Workload:
        """Its tokens are those of the image or video that is made. The text's and the inputs' are not known yet."""
        height, width = (arguments.get(side) or USUAL_SIDE for side in ("height", "width"))
        frames = (arguments.get("num_frames") or USUAL_FRAMES) if self.makes_video else 1
        tokens, degrees = self.geometry.tokens(height, width, frames), self.config.degrees
        if self.config.rank_count == 1 or (degrees and degrees.replica_ranks == 1):
            return Workload(1, tokens, prompts=prompts)  # Nothing is divided, so a model with no plan will do.
        plan, itemsize = plan_of(self.denoiser), getattr(torch, self.config.dtype).itemsize
        guided = bool(plan.pipelines) and self.is_guided(arguments)
        return replace(workload_of(self.denoiser, plan, tokens), guided=guided, prompts=prompts, itemsize=itemsize)

    def _classic_shell(self, asked: type) -> DiffusionPipeline:
        """It is not constructed, because many constructors try their tokenizers out."""
        index = self.index
        shell: Any = object.__new__(_diffusers_class(index["_class_name"]) if asked is DiffusionPipeline else asked)
        vars(shell)["_internal_dict"] = FrozenDict(defaults_of(type(shell).__init__) | index)
        vars(shell).update({name: None for name, entry in index.items() if isinstance(entry, list)})
        for name in {*DENOISERS, "vae", "guider"} & self.components.keys():
            vars(shell)[name] = _empty(
                getattr(diffusers, self.components[name]), self.config.source, name, self.revision
            )
        return shell

    def _modular_shell(self) -> ModularPipeline:
        shell = modular_pipeline(self.config.source, self.revision)
        for name, spec in saved_components(shell).items():
            if name in (*DENOISERS, "vae"):
                vars(shell)[name] = _empty(
                    spec.type_hint, spec.pretrained_model_name_or_path, spec.subfolder, spec.revision
                )
        return shell


def _diffusers_class(name: str) -> type:
    found = getattr(diffusers, name, None)
    if not (isinstance(found, type) and issubclass(found, DiffusionPipeline | ModularPipeline)):
        raise UsageError(f"diffusers {diffusers.__version__} has no {name}. Name its pipeline with --pipeline.")
    return found


def _empty(model_class: Any, repository: str, subfolder: str, revision: str | None) -> Any:
    with torch.device("meta"):
        return model_class.from_config(model_class.load_config(repository, subfolder=subfolder, revision=revision))


def register_own_plan(file: str, model_class: type) -> None:
    names = runpy.run_path(file)
    if (plan := names.get("PLAN", names.get("plan"))) is None:
        raise UsageError(f"--plan {file} must define PLAN = wrapper.Plan(...).")
    check_is_plan(plan)
    register_plan(model_class, plan)
