"""From a request's settings to a call of the pipeline: the model's defaults, and what follows from the inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

from diffusers import DiffusionPipeline

from ..aliases import with_recipes_loras
from ..hub import commit_of, is_hub_file, looks_like_hub_id, split_expert
from ..inputs.media import size_of
from ..results.videos import USUAL_FPS
from ..traits import SIZED_BY_THEIR_INPUT, frame_rate_of
from .declarations import declarations_of
from .pipeline_spec import PipelineSpec
from .request import NUMBERS, Settings
from .windows import Windows, windows_for

RATES = ("frame_rate", "fps")  # as pipelines name the argument
_ARGUMENTS = [name for name, declared in declarations_of(Settings).items() if declared.is_argument]
_SHAPING_INPUTS = ("image", "video", "control_image")  # The first that is there gives the result its shape.


@dataclass(frozen=True)
class PipelineCall:
    """All that the ranks need for requests with the same settings, but their prompts and seeds."""

    settings: Settings  # with the defaults filled in
    pipeline_class: type[DiffusionPipeline]
    arguments: dict[str, Any]  # but for the inputs, which the ranks read
    pipeline_defaults: dict[str, Any]
    negative_prompt: str | None  # for a request that has none
    fps: int
    makes_video: bool
    has_alpha: bool
    commits: dict[str, str | None]  # of each LoRA's source on the hub
    windows: Windows | None  # unless it is one call that goes on from nothing

    def whole(self, negative_prompt: str | None = None) -> dict[str, Any]:
        """Every argument, with the pipeline's defaults, and with the inputs' names for their contents."""
        negative = self.negative_prompt if negative_prompt is None else negative_prompt
        own = {} if negative is None else {"negative_prompt": negative}
        return {**self.pipeline_defaults, **self.settings.inputs, **self.arguments, **own}


def call_for(spec: PipelineSpec, asked: Settings) -> PipelineCall:
    defaults, model_defaults = spec.defaults(asked.input_names), spec.config.defaults
    settings = with_size(
        spec, asked, with_defaults(_with_recipe(asked, model_defaults), _usable(model_defaults, asked, defaults))
    )
    fps = _frame_rate(spec, settings)
    settings, windows = windows_for(spec, asked, settings, fps) if settings.has_windows else (settings, None)
    arguments = _arguments(settings, defaults)
    negative = model_defaults.get("negative_prompt")
    is_read = "negative_prompt" in defaults and not any(name.endswith("prompt_embeds") for name in arguments)
    if not (
        negative is not None and is_read and spec.is_guided({**defaults, **arguments, "negative_prompt": negative})
    ):
        negative = None
    sources = [split_expert(lora)[1] for lora in settings.lora]
    return PipelineCall(
        settings,
        spec.pipeline_class(settings.input_names),
        arguments,
        defaults,
        negative,
        fps,
        spec.makes_video,
        spec.geometry.has_alpha,
        {source: commit_of(source) for source in sources if is_hub_file(source) or looks_like_hub_id(source)},
        windows,
    )


def with_defaults(asked: Settings, defaults: Mapping[str, Any]) -> Settings:
    return replace(
        asked, **{name: defaults[name] for name in NUMBERS.keys() & defaults if getattr(asked, name) is None}
    )


def with_size(spec: PipelineSpec, asked: Settings, settings: Settings) -> Settings:
    """Where no size was asked for, a default one says only how large a result in the input's shape may be."""
    defaults, name = spec.defaults(settings.input_names), next(filter(settings.inputs.get, _SHAPING_INPUTS), None)
    usual_height, usual_width = spec.geometry.usual_size(defaults)
    height, width = settings.height or usual_height, settings.width or usual_width
    if settings.resize_input_images:
        return replace(settings, height=height, width=width)
    is_asked = asked.height or asked.width or {"height", "width"} & (asked.pipeline_arguments or {}).keys()
    if name is None or is_asked or "height" not in defaults:
        return settings
    if not (settings.height or settings.width or would_stretch(spec, settings)):
        return settings
    if spec.has_one_size:
        return replace(settings, height=height, width=width, resize_input_images=True)
    own_width, own_height = size_of(name, settings.inputs[name][0])
    scale, unit = sqrt(height * width / (own_width * own_height)), spec.token_side
    if not spec.makes_video and ("strength" in defaults or name == "control_image"):
        scale = min(scale, 1)  # It is redrawn in place, and enlarging it would only blur what is kept.
    height, width = (max(1, round(side * scale / unit)) * unit for side in (own_height, own_width))
    return replace(settings, height=height, width=width)


def would_stretch(spec: PipelineSpec, settings: Settings) -> bool:
    """Whether the pipeline would force an input into its own size."""
    has_input = any(map(settings.inputs.get, _SHAPING_INPUTS))
    return has_input and not spec.pipeline_class(settings.input_names).__name__.startswith(SIZED_BY_THEIR_INPUT)


def _frame_rate(spec: PipelineSpec, settings: Settings) -> int:
    """Sound keeps time only at the rate that the model was given or, if it takes none, at its own."""
    defaults, fixed = spec.defaults(settings.input_names), getattr(spec.shell, "fps", None)
    rates = [
        *map((settings.pipeline_arguments or {}).get, RATES),
        fixed if spec.makes_sound and not defaults.keys() & RATES else None,
        settings.fps,
        frame_rate_of(type(spec.denoiser).__name__, spec.denoiser.config),
        *map(defaults.get, RATES),
        fixed,
    ]
    return round(next(filter(None, rates), USUAL_FPS))


def _with_recipe(asked: Settings, recipe: Mapping[str, Any]) -> Settings:
    """Its schedule holds unless another scheduler is asked for, and its sigmas only for as many steps."""
    lora, lora_scale = with_recipes_loras(recipe, asked.lora, asked.lora_scale)
    own: dict[str, Any] = {"lora": lora, "lora_scale": lora_scale}
    if asked.scheduler in (None, recipe.get("scheduler")):
        settings = {**recipe.get("scheduler_config", {}), **(asked.scheduler_config or {})}
        own |= {"scheduler": recipe.get("scheduler"), "scheduler_config": settings or None}
        steps = asked.num_inference_steps or recipe.get("num_inference_steps")
        if not asked.sigmas and steps == len(recipe.get("sigmas", ())):
            own["sigmas"] = recipe["sigmas"]
    if asked.sigmas:
        own["num_inference_steps"] = len(asked.sigmas)
    return replace(asked, **own)


def _usable(model_defaults: Mapping[str, Any], asked: Settings, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A default is dropped where the pipeline has no such argument, as video to video has no `num_frames`."""
    taken = {*defaults, "guidance_scale"} if "true_cfg_scale" in defaults else set(defaults)
    taken |= {"height", "width"} if asked.resize_input_images else set()
    return {name: value for name, value in model_defaults.items() if name in taken or name not in _ARGUMENTS}


def _arguments(settings: Settings, defaults: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name in _ARGUMENTS if (value := getattr(settings, name)) is not None}
    # As in xDiT: where a pipeline has only true guidance, --guidance_scale means that.
    if "guidance_scale" in arguments and "true_cfg_scale" in defaults and defaults.get("guidance_scale") is None:
        arguments.setdefault("true_cfg_scale", arguments.pop("guidance_scale"))
    if settings.resize_input_images and "height" not in defaults:  # The inputs carry the size.
        del arguments["height"], arguments["width"]
    if "video" in settings.inputs and "num_frames" not in defaults:  # And the length.
        arguments.pop("num_frames", None)
    if "max_area" in defaults and settings.height and settings.width:  # Otherwise only their ratio would count.
        arguments["max_area"] = settings.height * settings.width
    if settings.fps:
        arguments |= {name: settings.fps for name in RATES if name in defaults}
    return arguments | dict(settings.pipeline_arguments or {})
