"""All that can be refused, or found to have no effect, before any weight is read."""

from collections.abc import Iterator
from typing import Any

import diffusers
from diffusers.models.attention_dispatch import AttentionBackendName

from ..degrees import Degrees, check_shares
from ..errors import UsageError
from ..inputs.media import size_of
from ..memory.components import check_nothing_is_dropped
from ..traits import TAKING_ONE_PICTURE
from ..wrapping.division import plan_of
from .calls import Call, would_stretch
from .pipeline_spec import PipelineSpec
from .request import EXPERTS, RequestError, Settings, split_expert
from .variants import check_can_run, defaults_of

FOR_SEVERAL_RANKS = ("use_parallel_vae", "shard_dit", "use_fp8_comms", "exchange", "unet_mode")


def check_config(spec: PipelineSpec) -> None:
    config, model = spec.config, type(spec.denoiser).__name__
    backends = [backend.value for backend in AttentionBackendName]
    if config.attention_backend not in (None, *backends):
        raise UsageError(f"--attention_backend {config.attention_backend} is not one of {', '.join(backends)}.")
    if config.use_torch_compile and not getattr(spec.denoiser, "_repeated_blocks", None):
        raise UsageError(f"diffusers cannot compile the blocks of {model}. Leave out --use_torch_compile.")
    if config.vae and "vae" not in spec.components:
        raise UsageError("This model has no VAE. Leave out --vae.")
    if (config.transformer or config.transformer_2) and not hasattr(spec.denoiser, "from_single_file"):
        raise UsageError(f"diffusers cannot load a {model} from a single file. Leave out --transformer.")
    if config.transformer_2 and "transformer_2" not in spec.denoiser_classes:
        raise UsageError("This model has no second expert. Leave out --transformer_2.")
    if spec.is_modular and config.offload in ("model", "sequential"):
        raise UsageError("A modular pipeline has only --enable_group_cpu_offload. Use that, or --shard_dit.")


def check_call(spec: PipelineSpec, call: Call) -> None:
    settings, name, unit = call.settings, call.pipeline_class.__name__, spec.token_side
    check_nothing_is_dropped(call.pipeline_class, spec.components)
    for unknown in sorted({*settings.inputs, *call.arguments} - call.pipeline_defaults.keys()):
        raise RequestError(f"{name} takes no `{unknown}`. Leave it out.", unknown)
    for side in ("height", "width"):
        if isinstance(length := call.arguments.get(side), int) and length < unit:
            raise RequestError(f"The {side} must be at least {unit} for this model, not {length}.", side)
    _check_size(spec, call)
    if not spec.is_modular:
        try:
            check_can_run(call.pipeline_class, spec.index, spec.denoiser.config)
        except UsageError as error:
            raise RequestError(str(error), "image") from None
    if (scheduler := settings.scheduler) and not (scheduler.endswith("Scheduler") and hasattr(diffusers, scheduler)):
        message = f"diffusers has no {scheduler:.60}. Give a class such as UniPCMultistepScheduler."
        raise RequestError(message, "scheduler")
    if settings.cache and not plan_of(spec.denoiser).blocks:
        raise RequestError("A step cache skips a transformer's blocks, which this model's plan lacks.", "cache_method")
    if spec.makes_sound and settings.fps not in (None, call.fps):
        raise RequestError(f"This model's sound keeps time only at {call.fps} frames a second. Leave out --fps.", "fps")
    if settings.lora and not hasattr(spec.shell, "load_lora_weights"):
        raise RequestError(f"{name} takes no LoRA. Leave it out.", "lora")
    for expert in filter(None, (split_expert(lora)[0] for lora in settings.lora)):
        if expert not in spec.denoiser_classes:
            raise RequestError(f"This model has no `{expert}`. Name the LoRA without it.", "lora")
    if (count := len(settings.inputs.get("image", ()))) > 1 and _takes_one_picture(spec, call):
        raise RequestError(f"{name} takes one picture for each result, and was given {count}. Give only one.", "image")
    for argument, files in settings.inputs.items():
        for file in files:
            size_of(argument, file)


def _check_size(spec: PipelineSpec, call: Call) -> None:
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
            f"This model's sizes are multiples of {unit}. For a {side} of {length}, give {nearest}.", side
        )


def check_guidance(spec: PipelineSpec, call: Call, negative_prompt: str | None) -> None:
    """Guidance takes a negative prompt and a scale. Given one alone, a pipeline drops it."""
    whole = call.whole(negative_prompt)
    if negative_prompt is not None and "negative_prompt" not in call.pipeline_defaults:
        message = f"{call.pipeline_class.__name__} takes no `negative_prompt`. Leave it out."
        raise RequestError(message, "negative_prompt")
    scale = next((name for name in ("true_cfg_scale", "guidance_scale") if name in whole), None)
    if scale is None or spec.is_guided(whole):
        return
    if negative_prompt and not negative_prompt.isspace():
        raise RequestError(
            f"The negative prompt would not be read, because the call is not guided. Give --{scale} above 1, "
            "or leave the negative prompt out.",
            "negative_prompt",
        )
    if (call.settings.true_cfg_scale or 0) > 1 and whole.get("negative_prompt") is None:
        raise RequestError(
            "--true_cfg_scale has no effect without a --negative_prompt, which may be a space. Give both, or neither.",
            "true_cfg_scale",
        )


def notices_for_call(spec: PipelineSpec, asked: Settings, call: Call, negative_prompt: str | None) -> Iterator[str]:
    whole, unit = call.whole(negative_prompt), spec.token_side
    is_embedded = "true_cfg_scale" in whole and call.pipeline_defaults.get("guidance_scale") is not None
    if asked.guidance_scale and is_embedded and spec.denoiser.config.get("guidance_embeds") is False:
        yield "--guidance_scale has no effect on this model. Use --true_cfg_scale with a --negative_prompt."
    if (whole.get("true_cfg_scale") or 0) > 1 and whole.get("negative_prompt") is None:
        yield "This pipeline runs unguided without a --negative_prompt, which may be a space."
    for name in () if spec.makes_video else ("fps", "crf", "lossless_frames"):
        if getattr(asked, name):
            yield f"--{name} has no effect on pictures."
    if asked.resize_input_images and not asked.inputs:
        yield "--resize_input_images has no effect without an input."
    is_stretched = would_stretch(spec, asked) and "max_area" not in whole  # With that, it is only a reference.
    if is_stretched and (asked.height or asked.width) and not asked.resize_input_images:
        yield "The input is stretched to --height and --width. Leave them out, or crop it with --resize_input_images."
    if any(side and side % unit for side in (asked.height, asked.width)):
        yield f"This model's sizes are multiples of {unit}. Its pipeline will round yours down."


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
    if config.memory_limit and not config.places_itself:
        yield "--memory_limit has no effect beside a flag for sharding or offloading."
    kept = [name for name in EXPERTS if not getattr(config, name)]
    if len(kept) == 1 and spec.denoiser_classes.keys() >= set(EXPERTS):
        yield f"This model has two experts, and one keeps the checkpoint's weights. --{kept[0]} replaces it."


def _takes_one_picture(spec: PipelineSpec, call: Call) -> bool:
    if "num_images_per_prompt" in call.arguments:  # A batch is what was asked for.
        return False
    is_redrawing = not spec.is_modular and (spec.makes_video or "strength" in call.pipeline_defaults)
    return is_redrawing or call.pipeline_class.__name__.startswith(TAKING_ONE_PICTURE)
