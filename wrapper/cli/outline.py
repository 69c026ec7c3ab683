"""What a model's configuration says of it, before any weight is read."""

import functools
import inspect
import runpy
from argparse import Namespace
from collections.abc import Callable, Collection
from math import isqrt
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.configuration_utils import FrozenDict
from torch import nn

from ..degrees import Degrees, Workload
from ..errors import UsageError
from ..families import check_is_plan, register_plan
from ..memory.modular import is_modular, saved_components
from ..plans.language import LOCAL
from ..plans.paths import find
from ..runtime.adapter import DENOISERS, denoisers_of, guiders_of, is_guided
from ..runtime.division import plan_of

RATES = ("frame_rate", "fps")  # as pipelines name the argument
_VARIANTS = ("", "Img2Img", "ImageToVideo", "VideoToVideo", "Inpaint")


class Outline:
    """`shell` is a pipeline with its denoisers and VAE on the meta device, and with no other model."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        asked = _diffusers_class(options.pipeline) if options.pipeline else DiffusionPipeline
        self.is_modular = is_modular(options.model, asked)
        self.shell = _modular_shell(options.model) if self.is_modular else _classic_shell(options.model, asked)
        if not denoisers_of(self.shell):
            raise UsageError(f"{type(self.shell).__name__} has no transformer or UNet to divide.")
        self.denoiser = denoisers_of(self.shell)[0]
        if options.plan:
            _register_own_plan(options.plan, type(self.denoiser))

    def pipeline_class(self, inputs: Collection[str]) -> type[DiffusionPipeline]:
        """The first of the saved class and its variants that takes all of these arguments."""
        if self.is_modular or self.options.pipeline:
            return type(self.shell)
        stem = type(self.shell).__name__.removesuffix("Pipeline") + ("ControlNet" if self.options.controlnet else "")
        names = [f"{stem}{variant}Pipeline" for variant in _VARIANTS]
        classes = [getattr(diffusers, name) for name in names if hasattr(diffusers, name)] or [
            _diffusers_class(names[0])
        ]
        return next((each for each in classes if set(inputs) <= defaults_of(each.__call__).keys()), classes[0])

    def defaults(self, inputs: Collection[str]) -> dict[str, Any]:
        """Each argument of a call with these inputs. A guider's scale counts as one."""
        own = self._modular_defaults if self.is_modular else defaults_of(self.pipeline_class(inputs).__call__)
        return {**self._guider_defaults, **own}

    @functools.cached_property
    def _modular_defaults(self) -> dict[str, Any]:
        return self.shell.default_call_parameters

    @property
    def _guider_defaults(self) -> dict[str, Any]:
        guider = guiders_of(self.shell).get("guider")
        return {"guidance_scale": guider.guidance_scale} if hasattr(guider, "guidance_scale") else {}  # type: ignore[union-attr]

    @property
    def makes_video(self) -> bool:
        return bool({"num_frames", "video"} & self.defaults(self.options.inputs).keys())

    @property
    def makes_sound(self) -> bool:
        parts = saved_components(self.shell) if self.is_modular else self.shell.config
        return any(parts.get(name) not in (None, [None, None]) for name in ("audio_vae", "sound_tokenizer"))

    def rate_with_sound(self, call: dict[str, Any]) -> float | None:
        """The frames a second that keep time with the pipeline's sound, if it makes any."""
        rates = (*map(call.get, RATES), getattr(self.shell, "fps", None))
        return next(filter(None, rates), None) if self.makes_sound else None

    def is_guided(self, call: dict[str, Any]) -> bool:
        if self._guider_defaults:
            return call["guidance_scale"] > 1
        self.shell._guidance_scale = call.get("guidance_scale") or 0
        return is_guided(self.shell, call)

    @functools.cached_property
    def token_side(self) -> int:
        """In pixels. Some pipelines fold patches into the channels themselves."""
        config, vae = self.denoiser.config, getattr(self.shell, "vae", None)
        channels = _first(vae, "latent_channels", "z_dim") or 1
        folded = isqrt((config.get("out_channels") or config.get("in_channels") or 0) // channels)
        patch = int(torch.tensor(config.get("all_patch_size") or config.get("patch_size") or 1).max())
        stages = _first(vae, "block_out_channels", "dim_mult") or range(4)
        ratio = _first(vae, "scale_factor_spatial", "spatial_compression_ratio") or 2 ** (len(stages) - 1)
        return ratio * max(patch, folded, 1)

    @property
    def frames_per_token(self) -> int:
        names = ("scale_factor_temporal", "temporal_compression_ratio", "temporal_expansions")
        return int(torch.tensor(_first(getattr(self.shell, "vae", None), *names) or 4).prod())

    def workload(self, call: dict[str, Any], prompts: int) -> Workload:
        """Its tokens are those of the image or video that is made. The text's and the inputs' are not known yet."""
        rows, columns = (max(1, (call.get(side) or 1024) // self.token_side) for side in ("height", "width"))
        frames = ((call.get("num_frames") or 49) - 1) // self.frames_per_token + 1 if self.makes_video else 1
        if (degrees := self.options.degrees) and degrees.ranks == degrees.data_parallel_degree:
            heads, guided = 1, False  # Nothing is divided, so a model with no plan will do.
        else:
            plan = plan_of(self.denoiser)
            heads = 1 if plan.layers else head_count(self_attention(self.denoiser)[0])  # Bands trade no heads.
            guided = bool(plan.pipelines) and self.is_guided(call)
        return Workload(heads, frames * rows * columns, guided, prompts)

    def degrees(self, workload: Workload, ranks: int) -> Degrees:
        degrees = self.options.degrees or workload.layouts(ranks)[0]
        replica = degrees.ranks // degrees.data_parallel_degree
        if self.options.fully_shard_degree not in (None, 1, replica):
            raise UsageError(f"Weights are sharded over a replica, so --fully_shard_degree must be {replica}.")
        return degrees


def self_attention(model: nn.Module) -> list[nn.Module]:
    """The attention layers that communicate."""
    paths = [path for path, rule in plan_of(model).attention.items() if rule is not LOCAL]
    layers = [layer for path in paths for layer in find(model, path)]
    return [layer for layer in layers if not getattr(layer, "is_cross_attention", False)]


def head_count(layer: nn.Module) -> int:
    return _first(layer, "heads", "num_heads", "num_attention_heads") or 1


@functools.cache
def defaults_of(function: Callable[..., object]) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [item for item in parameters if item.kind is not item.VAR_KEYWORD]
    return {item.name: None if item.default is item.empty else item.default for item in named}


def _first(module: nn.Module | None, *names: str) -> Any:
    """Models have several names for the same thing, in their attributes or their configuration."""
    known = {} if module is None else {**getattr(module, "config", {}), **vars(module)}
    return next(filter(None, map(known.get, names)), None)


def _diffusers_class(name: str) -> type:
    found = getattr(diffusers, name, None)
    if not (isinstance(found, type) and issubclass(found, DiffusionPipeline | ModularPipeline)):
        raise UsageError(f"diffusers {diffusers.__version__} has no {name}. Name its pipeline with --pipeline.")
    return found


def _classic_shell(model: str, asked: type) -> DiffusionPipeline:
    """It is not constructed, because many constructors try their tokenizers out."""
    index = DiffusionPipeline.load_config(model)
    shell: Any = object.__new__(_diffusers_class(index["_class_name"]) if asked is DiffusionPipeline else asked)
    vars(shell)["_internal_dict"] = FrozenDict(defaults_of(type(shell).__init__) | index)
    vars(shell).update({name: None for name, entry in index.items() if isinstance(entry, list)})
    for name in {*DENOISERS, "vae", "guider"} & index.keys():
        if class_name := index[name][1]:
            vars(shell)[name] = _empty(getattr(diffusers, class_name), model, name)
    return shell


def _modular_shell(model: str) -> ModularPipeline:
    shell = ModularPipeline.from_pretrained(model)
    for name, spec in saved_components(shell).items():
        if name in (*DENOISERS, "vae"):
            vars(shell)[name] = _empty(spec.type_hint, spec.pretrained_model_name_or_path, spec.subfolder)
    return shell


def _empty(model_class: Any, repository: str, subfolder: str) -> Any:
    with torch.device("meta"):
        return model_class.from_config(model_class.load_config(repository, subfolder=subfolder))


def _register_own_plan(file: str, model_class: type) -> None:
    names = runpy.run_path(file)
    if (plan := names.get("PLAN", names.get("plan"))) is None:
        raise UsageError(f"--plan {file} must define PLAN = wrapper.Plan(...).")
    check_is_plan(plan)
    register_plan(model_class, plan)
