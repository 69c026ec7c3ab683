"""All that can be refused, or found to have no effect, before any weight is read."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName

from ..attention.backends import is_approximate, processors_in
from ..degrees import Degrees, check_shares
from ..errors import UsageError
from ..hub import EXPERTS
from ..inputs.files import CONTINUED, is_still, is_video
from ..inputs.media import size_of
from ..loading.checkpoint import check_nothing_is_dropped
from ..loading.schedulers import scheduler_named
from ..traits import NEEDED_INPUTS, TAKING_ONE_PICTURE, ignored_inputs
from ..wrapping.division import plan_of
from .calls import PipelineCall, would_stretch
from .config import EngineConfig
from .pipeline_spec import PipelineSpec
from .request import RequestError, Settings, UnknownArgumentError
from .variants import defaults_of
from .windows import check_windows

FOR_SEVERAL_RANKS = ("use_parallel_vae", "shard_dit", "use_fp8_comms", "exchange", "unet_mode")


def check_config(spec: PipelineSpec) -> None:
    config, model = spec.config, type(spec.denoiser).__name__
    spec.checkpoint.check()
    backends = [backend.value for backend in AttentionBackendName]
    if config.attention_backend not in (None, *backends):
        message = f"--attention_backend {config.attention_backend} is not one of {', '.join(backends)}."
        raise UsageError(message, setting="attention_backend")
    if config.use_torch_compile and not getattr(spec.denoiser, "_repeated_blocks", None):
        message = f"diffusers cannot compile the blocks of {model}. Leave out --use_torch_compile."
        raise UsageError(message, setting="use_torch_compile")
    if spec.is_modular and config.offload in ("model", "sequential"):
        message = "A modular pipeline has only --enable_group_cpu_offload. Use that, or --shard_dit."
        raise UsageError(message, setting="offload", mentions=["shard_dit"])


def check_call(spec: PipelineSpec, call: PipelineCall) -> None:
    settings, name, unit = call.settings, call.pipeline_class.__name__, spec.token_side
    check_nothing_is_dropped(call.pipeline_class, spec.components)
    _check_kinds_of_inputs(settings)
    if CONTINUED in call.arguments:
        raise RequestError("Give the clip to continue as a file, or its last frame as `image`.", setting=CONTINUED)
    unknown = sorted({*settings.inputs, *call.arguments} - {*call.pipeline_defaults, CONTINUED})
    if unknown and not spec.takes_any_argument:
        raise UnknownArgumentError(f"{name} takes no `{unknown[0]}`. Leave it out.", setting=unknown[0])
    for side in ("height", "width"):
        if isinstance(length := call.arguments.get(side), int) and length < unit:
            raise RequestError(f"The {side} must be at least {unit} for this model, not {length}.", setting=side)
    _check_size(spec, call)
    _check_inputs_are_read(spec, call)
    if settings.scheduler:
        scheduler_named(settings.scheduler)
    if settings.cache and not plan_of(spec.denoiser, spec.shell).blocks:
        message = "A step cache skips a transformer's blocks, which this model's plan lacks."
        raise RequestError(message, setting="cache_method")
    if spec.makes_sound and settings.fps not in (None, call.fps):
        message = f"This model's sound keeps time only at {call.fps} frames a second. Leave out --fps."
        raise RequestError(message, setting="fps")
    if (count := len(settings.inputs.get("image", ()))) > 1 and _takes_one_picture(spec, call):
        message = f"{name} takes one picture for each result, and was given {count}. Give only one."
        raise RequestError(message, setting="image")
    for argument, files in settings.inputs.items():
        for file in files:
            size_of(argument, file)
    if settings.exact_attention_steps and not is_approximate(spec.config.attention_backend):
        message = "--exact_attention_steps is for an approximate --attention_backend, such as sage. Leave it out."
        raise RequestError(message, setting="exact_attention_steps", mentions=["attention_backend"])
    if call.windows is not None:
        check_windows(settings, call.windows)


def check_nothing_is_lacking(spec: PipelineSpec, call: PipelineCall) -> None:
    """A pipeline would find out only in the middle of its call."""
    name, given = call.pipeline_class.__name__, {*call.settings.inputs, *call.arguments}
    if spec.is_modular or given & {"latents", CONTINUED}:
        return
    needed = [argument for part, argument in NEEDED_INPUTS.items() if part in name]
    if lacking := [argument for argument in needed if argument in call.pipeline_defaults.keys() - given]:
        raise RequestError(f"This model needs an input as its `{lacking[0]}`. Give one.", setting=lacking[0])


def _check_kinds_of_inputs(settings: Settings) -> None:
    for name, files in settings.inputs.items():
        for file in files:
            if name in ("image", "last_image") and is_video(name, file):
                remedy = "Use --continue_video to go on from it, or --input_video to redraw it."
                raise RequestError(f"{file} is a clip, and `{name}` takes a picture. {remedy}", setting=name)
            if name in ("video", CONTINUED) and is_still(file):
                raise RequestError(f"{file} is a picture, and `{name}` takes a clip. Use --input_images.", setting=name)


def _check_inputs_are_read(spec: PipelineSpec, call: PipelineCall) -> None:
    if spec.is_modular:
        return
    name, settings = call.pipeline_class.__name__, spec.shell.config
    if not spec.can_read_a_picture(call.pipeline_class):
        message = "This model makes video from text or from video, and takes no picture. Take its I2V checkpoint."
        raise RequestError(message, setting="image")
    given = {*call.settings.inputs, *(key for key, value in call.arguments.items() if value is not None)}
    unread = {*ignored_inputs(name, settings), *_never_read(call.pipeline_class.__call__) & call.settings.input_names}
    if ignored := sorted(given & unread):
        raise RequestError(f"This model would not read `{ignored[0]}`. Leave it out.", setting=ignored[0])


@functools.cache
def _never_read(call: Callable[..., object]) -> set[str]:
    """The arguments that its code names only in its signature."""
    function = inspect.unwrap(call)
    loaded = [item.argval for item in dis.get_instructions(function) if item.opname.startswith("LOAD")]
    names = {name for each in loaded for name in (each if isinstance(each, tuple) else [each]) if isinstance(name, str)}
    return defaults_of(call).keys() - names


def _check_size(spec: PipelineSpec, call: PipelineCall) -> None:
    """Most pipelines round an odd size down. Those that refuse it do so in `check_inputs`, which needs no weights."""
    whole, unit = call.whole() | {"prompt": "a"}, spec.token_side
    odd = {side: length for side in ("height", "width") if type(length := whole.get(side)) is int and length % unit}
    if not odd or not hasattr(call.pipeline_class, "check_inputs"):
        return
    stand_in: Any = object.__new__(call.pipeline_class)
    scales = dict.fromkeys(("vae_scale_factor", "vae_scale_factor_spatial"), spec.geometry.latent_side)
    vars(stand_in).update(vars(spec.shell), **scales)

    def complaint(sides: dict[str, int]) -> str:
        try:
            stand_in.check_inputs(
                **{name: (whole | sides).get(name) for name in defaults_of(type(stand_in).check_inputs)}
            )
        except Exception as error:  # It may need what a stand-in lacks.
            return str(error) if isinstance(error, ValueError) else ""
        return ""

    if complaint(odd) not in ("", complaint({side: length - length % unit for side, length in odd.items()})):
        side, length = next(iter(odd.items()))
        nearest = f"{length - length % unit} or {length - length % unit + unit}"
        raise RequestError(
            f"This model's sizes are multiples of {unit}. For a {side} of {length}, give {nearest}.", setting=side
        )


def check_guidance(spec: PipelineSpec, call: PipelineCall, negative_prompt: str | None) -> None:
    """Guidance takes a negative prompt and a scale. Given one alone, a pipeline drops it."""
    whole = call.whole(negative_prompt)
    if negative_prompt is not None and "negative_prompt" not in call.pipeline_defaults and not spec.takes_any_argument:
        message = f"{call.pipeline_class.__name__} takes no `negative_prompt`. Leave it out."
        raise RequestError(message, setting="negative_prompt")
    scale = next((name for name in ("true_cfg_scale", "guidance_scale") if name in whole), None)
    if scale is None or spec.is_guided(whole):
        return
    if negative_prompt and not negative_prompt.isspace():
        raise RequestError(
            f"The negative prompt would not be read, because the call is not guided. Give --{scale} above 1, "
            "or leave the negative prompt out.",
            setting="negative_prompt",
            mentions=[scale],
        )
    if (call.settings.true_cfg_scale or 0) > 1 and whole.get("negative_prompt") is None:
        raise RequestError(
            "--true_cfg_scale has no effect without a --negative_prompt, which may be a space. Give both, or neither.",
            setting="true_cfg_scale",
            mentions=["negative_prompt"],
        )


def idle_settings(spec: PipelineSpec, asked: Settings) -> Iterator[tuple[str, str]]:
    """Each that would have no effect, and when that is so."""
    if not spec.makes_video:
        yield from (
            (name, "on pictures") for name in ("fps", "crf", "lossless_frames", "windows") if getattr(asked, name)
        )
    if asked.resize_input_images and not asked.inputs:
        yield "resize_input_images", "without an input"


def notices_for_call(
    spec: PipelineSpec, asked: Settings, call: PipelineCall, negative_prompt: str | None
) -> Iterator[str]:
    whole, unit = call.whole(negative_prompt), spec.token_side
    is_embedded = "true_cfg_scale" in whole and call.pipeline_defaults.get("guidance_scale") is not None
    if asked.guidance_scale and is_embedded and spec.denoiser.config.get("guidance_embeds") is False:
        yield "--guidance_scale has no effect on this model. Use --true_cfg_scale with a --negative_prompt."
    if (whole.get("true_cfg_scale") or 0) > 1 and whole.get("negative_prompt") is None:
        yield "This pipeline runs unguided without a --negative_prompt, which may be a space."
    yield from (f"--{name} has no effect {when}." for name, when in idle_settings(spec, asked))
    is_stretched = would_stretch(spec, asked) and "max_area" not in whole  # With that, it is only a reference.
    if is_stretched and (asked.height or asked.width) and not asked.resize_input_images:
        yield "The input is stretched to --height and --width. Leave them out, or crop it with --resize_input_images."
    if any(side and side % unit for side in (asked.height, asked.width)):
        yield f"This model's sizes are multiples of {unit}. Its pipeline will round yours down."


def needs_several_ranks(config: EngineConfig) -> bool:
    """Whether a flag would have no effect with one rank for each call."""
    return bool(config.is_sharded or config.shares or any(getattr(config, name) for name in FOR_SEVERAL_RANKS))


def check_layout(spec: PipelineSpec, degrees: Degrees) -> None:
    check_shares(spec.config.shares or None, degrees)
    if spec.config.fully_shard_degree not in (None, 1, degrees.replica_ranks):
        raise UsageError(
            f"Weights are sharded over a replica, so --fully_shard_degree must be {degrees.replica_ranks}."
        )


def notices_for_layout(spec: PipelineSpec, degrees: Degrees) -> Iterator[str]:
    config = spec.config
    if degrees.ranks == degrees.data_parallel_degree:
        for name in filter(lambda name: getattr(config, name), FOR_SEVERAL_RANKS):
            yield f"--{name} has no effect with one rank for each call."
    if config.attention_backend and not list(processors_in([spec.denoiser])):
        yield "--attention_backend has no effect on this model, whose attention calls torch's own kernel."
    if config.memory_limit and not config.places_itself:
        yield "--memory_limit has no effect beside a flag for sharding or offloading."
    kept = [name for name in EXPERTS if not getattr(config, name)]
    if len(kept) == 1 and all(name in spec.components for name in EXPERTS):
        yield f"This model has two experts, and one keeps the checkpoint's weights. --{kept[0]} replaces it."


def _takes_one_picture(spec: PipelineSpec, call: PipelineCall) -> bool:
    if "num_images_per_prompt" in call.arguments:  # A batch is what was asked for.
        return False
    is_redrawing = not spec.is_modular and (spec.makes_video or "strength" in call.pipeline_defaults)
    return is_redrawing or call.pipeline_class.__name__.startswith(TAKING_ONE_PICTURE)
