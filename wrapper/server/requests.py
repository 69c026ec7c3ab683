"""From a body's fields to the engine's requests. Every limit is checked here, before a rank sees them."""

import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..engine.request import NUMBERS, Request, Settings
from ..inputs.files import CONTINUED
from .config import ServerConfig
from .fields import Fields, ImageFields, VideoFields
from .refusals import Refusal, invalid
from .service import Service
from .uploads import Uploads

if TYPE_CHECKING:
    from ..engine.calls import PipelineCall
    from ..engine.pipeline_spec import PipelineSpec

_LONGEST_SEQUENCE = 2048


def requests_for(fields: Fields, count: int, service: Service) -> list[Request]:
    spec = service.engine.spec
    if isinstance(fields, VideoFields) != spec.makes_video:
        made, route = ("videos", "/v1/videos") if spec.makes_video else ("pictures", "/v1/images/generations")
        raise invalid(f"This model makes {made}. Use {route}.")
    if isinstance(fields, ImageFields) and fields.background == "transparent":
        _check_transparency(fields, spec)
    if not (fields.model in service.config.named_loras or service.names.means_the_model(fields.model)):
        known = ", ".join([service.names.model, *service.config.named_loras])
        raise Refusal(404, f"This server has only {known}.", "model_not_found", "model")
    uploads = Uploads(_files(fields, spec), service.config)
    first_seed = next(seed for seed in (fields.seed, service.seed, secrets.randbelow(2**31)) if seed is not None)
    try:
        settings = _settings(fields, uploads, service)
        requests = [
            Request(fields.prompt, fields.negative_prompt, first_seed + place, settings) for place in range(count)
        ]
        if not spec.is_modular and "control_image" in spec.defaults(settings.inputs).keys() - settings.inputs:
            raise invalid("This model needs a `control_image`.", "control_image")
        _check_limits(service.engine.call_for(settings), uploads, service.config, fields)
        service.engine.check(requests[:1])
    except ValueError as error:
        raise service.refusal_for(error) from None
    return requests


def _files(fields: Fields, spec: "PipelineSpec") -> dict[str, list[bytes]]:
    """A model that starts from a picture goes on from a clip, unless a `strength` asks for that to be redrawn."""
    files, needs_a_picture = fields.files(), spec.defaults(()).keys() & {"image", "video"} == {"image"}
    is_continued = needs_a_picture and fields.strength is None and CONTINUED not in files
    return {CONTINUED if name == "video" and is_continued else name: own for name, own in files.items()}


def _settings(fields: Fields, uploads: Uploads, service: Service) -> Settings:
    """The numbers among the flags are the engine's defaults, so that a pipeline which lacks one can do without."""
    flags, spec = service.flags.settings, service.engine.spec
    own: dict[str, Any] = {name: getattr(fields, name, None) for name in NUMBERS} | _size(fields, spec)
    if spec.makes_video and not (own["height"] or own["width"]):  # Many video models are good at only a few sizes.
        own |= {"height": flags.height, "width": flags.width}
    if isinstance(fields, VideoFields) and fields.seconds and not own["num_frames"]:
        stride, rate = spec.geometry.frames_per_token, service.engine.call_for(replace(flags, fps=own["fps"])).fps
        own["num_frames"] = 1 + stride * round(fields.seconds * rate / stride)  # One frame, and then whole tokens.
    if isinstance(fields, VideoFields) and (fields.windows or fields.window_prompts):
        own["window_prompts"] = tuple(fields.window_prompts or ())
        own["windows"] = fields.windows or 1 + len(own["window_prompts"])
    own["inputs"] = {**flags.inputs, **uploads.inputs}
    if uploads.clear_part and "mask_image" not in own["inputs"] and not (spec.makes_video or spec.geometry.has_alpha):
        own["inputs"]["mask_image"] = (uploads.clear_part,)
        if "mask_image" not in (defaults := spec.defaults(own["inputs"])):
            message = "The picture's transparent part asks for only that to be redrawn, which this model cannot do."
            raise invalid(f"{message} Send it with a background.", "image")
        if "strength" in defaults and own["strength"] is None:  # Nothing is there that a part of could be kept.
            own["strength"] = 1.0
    if uploads.inputs and (own["height"] or own["width"]):
        own["resize_input_images"] = flags.resize_input_images or _is_cropped(spec, own["inputs"])
    own["truncate_prompts"] = fields.truncate_prompts or flags.truncate_prompts or bool(flags.max_sequence_length)
    own["scheduler"] = fields.scheduler or flags.scheduler
    if fields.scheduler and fields.scheduler != flags.scheduler:  # The flags' settings were for another.
        own |= {"scheduler_config": None, "sigmas": ()}
    elif own["num_inference_steps"] not in (None, len(flags.sigmas)):
        own["sigmas"] = ()
    own["scheduler_config"] = fields.scheduler_config or own.get("scheduler_config", flags.scheduler_config)
    own["sigmas"] = tuple(fields.sigmas or ()) or own.get("sigmas", flags.sigmas)
    if fields.cache_method or fields.cache_config:
        own |= {"cache_method": fields.cache_method or flags.cache_method, "cache_config": fields.cache_config}
    return replace(flags, **own, **_loras(fields, service.config))


def _size(fields: Fields, spec: "PipelineSpec") -> dict[str, int | None]:
    sides = {"width": fields.width, "height": fields.height}
    if fields.size != "auto":
        sides = {name: sides[name] or int(side) for name, side in zip(sides, fields.size.split("x"), strict=True)}
    for name, length in sides.items():
        if length is None:
            continue
        try:
            NUMBERS[name].read(str(length))
        except ValueError as error:
            raise invalid(f"`{name}` {error}.", name) from None
        if rest := length % (unit := spec.token_side):
            nearest = " or ".join(str(side) for side in (length - rest, length - rest + unit) if side)
            raise invalid(
                f"This model's sizes are multiples of {unit}. For a {name} of {length}, ask for {nearest}.", "size"
            )
    return sides


def _loras(fields: Fields, config: ServerConfig) -> dict[str, Any]:
    """A `model` that is a LoRA's name chooses it. `lora` may add others, or give it a scale."""
    named = config.named_loras
    if fields.lora is None and fields.model not in named:
        return {}
    scales = {lora.name: lora.scale for lora in fields.lora or ()}
    if not scales.keys() <= named.keys() or len(scales) < len(fields.lora or ()):
        known = ", ".join(named) or "none, since it was started without --lora_modules"
        raise invalid(f"Name each LoRA once. This server has: {known}.", "lora")
    if fields.model in named:
        scales = {fields.model: 1.0} | scales
    each = [(lora, scale) for name, scale in scales.items() for lora in named[name]]
    has_scales = any(scale != 1 for _, scale in each)
    return {"lora": tuple(lora for lora, _ in each), "lora_scale": tuple(scale for _, scale in each if has_scales)}


def _is_cropped(spec: "PipelineSpec", inputs: dict[str, Any]) -> bool:
    """An edit model takes pictures of any shape. Others would stretch theirs to the size, or take the size from it."""
    defaults = spec.defaults(inputs)
    return spec.makes_video or "strength" in defaults or "height" not in defaults


def _check_transparency(fields: ImageFields, spec: "PipelineSpec") -> None:
    if not spec.geometry.has_alpha:
        raise invalid("This model makes only opaque pictures. Ask for the `background` opaque or auto.", "background")
    if fields.output_format == "jpeg":
        raise invalid("A JPEG has no transparency. Ask for the `output_format` png or webp.", "output_format")


def _check_limits(call: "PipelineCall", uploads: Uploads, config: ServerConfig, fields: Fields) -> None:
    whole = call.whole()
    height, width = (whole.get(side) or getattr(call.settings, side) for side in ("height", "width"))
    made = (height or 1024) * (width or 1024) if height or width else 0
    # With no size of its own, the result may have the input's.
    read = 0 if height or width or ("height" in whole and "strength" not in whole) else uploads.most_pixels
    amounts = {
        "size": (max(made, read), config.max_pixels),
        "num_inference_steps": (whole.get("num_inference_steps") or 0, config.max_steps),
        "num_frames": (whole.get("num_frames") or 0, config.max_frames),
        "windows": (call.windows.length - call.windows.clip_frames if call.windows else 0, config.max_frames),
        CONTINUED: (call.windows.clip_frames if call.windows else 0, config.max_frames),
        "max_sequence_length": (fields.max_sequence_length or 0, _LONGEST_SEQUENCE),
    }
    for name, (amount, most) in amounts.items():
        if amount > most:
            unit = {"size": " pixels", "windows": " frames", CONTINUED: " frames"}.get(name, "")
            raise invalid(f"`{name}` is {amount:,}{unit}, and this server's limit is {most:,}{unit}.", name)
