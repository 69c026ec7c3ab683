"""From the options of one result to the arguments of the pipeline's call, and all that can be refused on the way."""

import copy
from argparse import Namespace
from collections.abc import Iterator, Sequence
from math import sqrt
from typing import Any

import diffusers
from diffusers.models.attention_dispatch import AttentionBackendName

from ..aliases import KEEPING_THE_PICTURES_SHAPE
from ..degrees import Degrees
from ..errors import UsageError
from .limits import CALL_NUMBERS
from .media import size_of
from .outline import Outline
from .prompts import Prompt
from .settings import near_miss, with_settings

_SIDES = ("height", "width")


def completed(outline: Outline, options: Namespace) -> Namespace:
    """With the size that follows from the input, where the pipeline would stretch the picture to its default."""
    if options.is_size_given or options.resize_input_images or not _would_stretch(outline, options):
        return options
    defaults, unit = outline.defaults(options.inputs), outline.token_side
    area = (options.height or defaults["height"]) * (options.width or defaults["width"])
    width, height = size_of("image", options.inputs["image"][0])
    own, scale = copy.copy(options), sqrt(area / (width * height))
    own.height, own.width = (max(1, round(side * scale / unit)) * unit for side in (height, width))
    return own


def call_arguments(outline: Outline, options: Namespace) -> dict[str, Any]:
    """All but the prompts and the input files."""
    options, defaults = completed(outline, options), outline.defaults(options.inputs)
    arguments = {name: getattr(options, name) for name in CALL_NUMBERS if getattr(options, name) is not None}
    # As in xDiT: where a pipeline has only true guidance, --guidance_scale means that.
    if "guidance_scale" in arguments and "true_cfg_scale" in defaults and defaults.get("guidance_scale") is None:
        arguments.setdefault("true_cfg_scale", arguments.pop("guidance_scale"))
    if options.resize_input_images and "height" not in defaults:  # The inputs carry the size.
        del arguments["height"], arguments["width"]
    if "max_area" in defaults and options.height and options.width:  # Otherwise only their ratio would count.
        arguments["max_area"] = options.height * options.width
    return arguments | (options.pipeline_arguments or {})


def whole_call(outline: Outline, prompt: Prompt) -> dict[str, Any]:
    """With the pipeline's defaults, and with the inputs' names for their contents. Raises if it cannot be made."""
    options = with_settings(outline.options, prompt.settings)
    negative = {} if prompt.negative_prompt is None else {"negative_prompt": prompt.negative_prompt}
    given, defaults = (
        {**options.inputs, **call_arguments(outline, options), **negative},
        outline.defaults(options.inputs),
    )
    name = outline.pipeline_class(options.inputs).__name__
    for unknown in sorted(given.keys() - defaults.keys()):
        if f"arguments.{unknown}" not in dict(prompt.settings):
            raise UsageError(f"{name} takes no `{unknown}`. Leave it out, or give another --pipeline.")
        hint = (
            f"Did you mean `{near_miss(unknown)}`?" if near_miss(unknown) else "List the others in --dataset_columns."
        )
        raise UsageError(f"{name} takes no `{unknown}`, which is a column of the sheet. {hint}")
    for own in given.keys() & {"output_type", "generator"}:
        raise UsageError(f"The command sets `{own}` itself. Leave it out.")
    for side in _SIDES:
        if isinstance(given.get(side), int) and given[side] < outline.token_side:
            raise UsageError(f"The {side} must be at least {outline.token_side} for this model, not {given[side]}.")
    if options.lora and not hasattr(outline.shell, "load_lora_weights"):
        raise UsageError(f"{name} takes no LoRA. Leave it out.")
    for argument, files in options.inputs.items():
        for file in files:
            size_of(argument, file)
    return defaults | given


def check_setup(outline: Outline) -> None:
    """The flags that hold for the whole run."""
    options, model = outline.options, type(outline.denoiser).__name__
    backends = [backend.value for backend in AttentionBackendName]
    if options.attention_backend not in (None, *backends):
        raise UsageError(f"--attention_backend {options.attention_backend} is not one of {', '.join(backends)}.")
    if options.use_torch_compile and not getattr(outline.denoiser, "_repeated_blocks", None):
        raise UsageError(f"diffusers cannot compile the blocks of {model}. Leave out --use_torch_compile.")
    if options.scheduler and not (options.scheduler.endswith("Scheduler") and hasattr(diffusers, options.scheduler)):
        raise UsageError(f"diffusers has no {options.scheduler}. Give a class such as UniPCMultistepScheduler.")
    if options.transformer and not hasattr(outline.denoiser, "from_single_file"):
        raise UsageError(f"diffusers cannot load a {model} from a single file. Leave out --transformer.")
    if outline.is_modular and options.offload in ("model", "sequential"):
        raise UsageError("A modular pipeline has only --enable_group_cpu_offload. Use that, or --shard_dit.")


def one_of_each_kind(prompts: Sequence[Prompt]) -> list[Prompt]:
    return list({(prompt.settings, prompt.negative_prompt is None): prompt for prompt in prompts}.values())


def idle_flags(outline: Outline, calls: Sequence[dict[str, Any]], degrees: Degrees) -> Iterator[str]:
    """A notice for each flag that will have no effect."""
    options = outline.options
    for call in calls:
        scale = "true_cfg_scale" if "true_cfg_scale" in call else "guidance_scale"
        if call.get("negative_prompt") and not outline.is_guided(call):
            yield f"The negative prompt has no effect unless the call is guided, with --{scale} above 1."
        if options.true_cfg_scale and options.true_cfg_scale > 1 and call.get("negative_prompt") is None:
            yield "--true_cfg_scale has no effect without a --negative_prompt, which may be a space."
        is_embedded = "true_cfg_scale" in call and outline.defaults(options.inputs).get("guidance_scale") is not None
        if options.guidance_scale and is_embedded and outline.denoiser.config.get("guidance_embeds") is False:
            yield "--guidance_scale has no effect on this model. Use --true_cfg_scale with a --negative_prompt."
    if options.fps and not outline.makes_video:
        yield "--fps has no effect on pictures."
    if options.resize_input_images and not any(
        name.endswith(("image", "video")) and call[name] for call in calls for name in call
    ):
        yield "--resize_input_images has no effect without an input."
    if options.is_size_given and not options.resize_input_images and _would_stretch(outline, options):
        yield "The picture is stretched to --height and --width. Leave them out, or crop it with --resize_input_images."
    if degrees.ranks == degrees.data_parallel_degree:
        for name in ("use_parallel_vae", "shard_dit", "use_fp8_comms", "exchange", "unet_mode"):
            if getattr(options, name):
                yield f"--{name} has no effect with one rank for each call."


def _would_stretch(outline: Outline, options: Namespace) -> bool:
    return "image" in options.inputs and outline.pipeline_class(options.inputs).__name__ in KEEPING_THE_PICTURES_SHAPE
