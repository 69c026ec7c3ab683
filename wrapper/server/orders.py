"""From a request's fields to the results that it asks for. Every limit is checked here, before a rank sees it."""

import io
import itertools
import secrets
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import av
from PIL import Image, ImageOps

from ..cli.arguments import completed, whole_call
from ..cli.limits import NUMBERS
from ..cli.media import USUAL_FPS, frames_of
from ..cli.outline import Outline
from ..cli.prompts import Prompt
from ..cli.records import Records
from ..cli.settings import check_settings, with_settings
from ..cli.sources import Upload
from ..degrees import Degrees
from ..errors import UsageError
from .fields import Fields, VideoFields
from .refusals import Refusal, invalid

MOST_UPLOADED_PIXELS = 50_000_000  # in all pictures of a request
_FORMATS = ("PNG", "JPEG", "WEBP")


@dataclass(frozen=True)
class Order:
    """One result."""

    prompt: Prompt
    record: dict[str, Any]
    size: str  # as far as it is known before
    seconds: float


def orders_for(fields: Fields, count: int, outline: Outline, degrees: Degrees) -> list[Order]:
    options = outline.options
    if isinstance(fields, VideoFields) != outline.makes_video:
        made, route = ("videos", "/v1/videos") if outline.makes_video else ("pictures", "/v1/images/generations")
        raise invalid(f"This model makes {made}. Use {route}.")
    uploads, input_pixels = _uploads(fields, options)
    settings = {**_numbers(fields, outline), **_loras(fields, options), **uploads}
    sized = with_settings(options, tuple(settings.items()))
    if uploads and sized.is_size_given and sized.height and sized.width:
        settings["resize_input_images"] = _is_cropped(outline, uploads) or options.resize_input_images
    first = next(seed for seed in (fields.seed, options.seed, secrets.randbelow(2**31)) if seed is not None)
    negative = fields.negative_prompt if fields.negative_prompt is not None else (options.negative_prompt or [None])[0]
    prompts = [Prompt(fields.prompt, negative, first + place, tuple(settings.items())) for place in range(count)]
    own = with_settings(options, prompts[0].settings)
    try:
        check_settings(own)
        call = whole_call(outline, prompts[0])
    except ValueError as error:
        raise invalid(str(error)) from None
    _check_limits(call, own, 0 if "height" in call or own.resize_input_images else input_pixels)
    records = Records(options, degrees, partial(completed, outline))
    size = f"{call['width']}x{call['height']}" if call.get("height") and call.get("width") else "auto"
    seconds = (call.get("num_frames") or 0) / _rate(outline, own.fps)
    return [Order(prompt, records.record(prompt), size, seconds) for prompt in prompts]


def _numbers(fields: Fields, outline: Outline) -> dict[str, Any]:
    given = {name: value for name in NUMBERS if (value := getattr(fields, name, None)) is not None}
    if fields.size != "auto":
        given = dict(zip(("width", "height"), map(int, fields.size.split("x")), strict=True)) | given
    if isinstance(fields, VideoFields) and fields.seconds:
        stride = outline.frames_per_token  # A video has one frame, and then whole tokens.
        given.setdefault("num_frames", 1 + stride * round(fields.seconds * _rate(outline, fields.fps) / stride))
    for name, value in given.items():
        try:
            NUMBERS[name].read(str(value))
        except ValueError as error:
            raise invalid(f"`{name}` {error}.", name) from None
    return given


def _rate(outline: Outline, asked: int | None) -> float:
    defaults = outline.defaults(outline.options.inputs)
    return asked or outline.options.fps or outline.rate_with_sound(defaults) or USUAL_FPS


def _loras(fields: Fields, options: Namespace) -> dict[str, Any]:
    if fields.lora is None:
        return {}
    names = [lora.name for lora in fields.lora]
    if not set(names) <= options.named_loras.keys() or len(set(names)) < len(names):
        known = ", ".join(options.named_loras) or "none, since it was started without --lora_modules"
        raise invalid(f"Name each LoRA once. This server has: {known}.", "lora")
    scales = tuple(lora.scale for lora in fields.lora)
    sources = tuple(options.named_loras[name] for name in names)
    return {"lora": sources, "lora_scale": scales if set(scales) != {1} else ()}


def _is_cropped(outline: Outline, uploads: dict[str, Any]) -> bool:
    """An edit model takes pictures of any shape. Others would stretch theirs to the size, or take the size from it."""
    defaults = outline.defaults([key.removeprefix("inputs.") for key in uploads])
    return outline.makes_video or "strength" in defaults or "height" not in defaults


def _check_limits(call: dict[str, Any], options: Namespace, input_pixels: int) -> None:
    """`input_pixels` are those of an input that sets the result's size."""
    height, width = (call.get(side) or getattr(options, side) for side in ("height", "width"))
    amounts = {
        "size": (max(input_pixels, (height or 1024) * (width or 1024) if height or width else 0), options.max_pixels),
        "num_inference_steps": (call.get("num_inference_steps") or 0, options.max_steps),
        "num_frames": (call.get("num_frames") or 0, options.max_frames),
    }
    for name, (amount, most) in amounts.items():
        if amount > most:
            unit = " pixels" * (name == "size")
            raise invalid(f"`{name}` is {amount:,}{unit}, and this server's limit is {most:,}{unit}.", name)


def _uploads(fields: Fields, options: Namespace) -> tuple[dict[str, tuple[Upload, ...]], int]:
    """As settings, with the pixels of the largest picture or frame."""
    uploads, pixels = {}, [0]
    for name, contents in fields.files().items():
        try:
            uploads[f"inputs.{name}"] = tuple(
                _video(content, options, pixels) if name == "video" else _picture(name, content, pixels)
                for content in contents
            )
        except Image.DecompressionBombError:
            raise _too_many_pixels() from None
        except (OSError, SyntaxError, ValueError, IndexError, av.FFmpegError):
            raise invalid(f"The {name} is not a whole PNG, JPEG, WebP or, for a video, MP4 file.", name) from None
    return uploads, max(pixels)


def _picture(name: str, content: bytes, pixels: list[int]) -> Upload:
    picture = Image.open(io.BytesIO(content), formats=_FORMATS)
    pixels.append(picture.width * picture.height)
    if sum(pixels) > MOST_UPLOADED_PIXELS:
        raise _too_many_pixels()
    picture.load()
    if name != "mask_image":
        return Upload.of(content, f".{(picture.format or '').lower()}")
    if picture.has_transparency_data:  # OpenAI's masks are clear where diffusers' are white.
        alpha = picture.convert("RGBA").getchannel("A")
        if alpha.getextrema() != (255, 255):
            ImageOps.invert(alpha).save(file := io.BytesIO(), "png")
            content = file.getvalue()
    return Upload.of(content, ".png")


def _video(content: bytes, options: Namespace, pixels: list[int]) -> Upload:
    upload, count = Upload.of(content, ".mp4"), 0
    with av.open(io.BytesIO(content), "r", "mp4") as video:
        stream = video.streams.video[0]
        sizes: Iterable[Any] = itertools.chain(
            [stream.codec_context], frames_of(upload)
        )  # What it says, and then what it has.
        for count, size in enumerate(sizes):
            if size.width * size.height > options.max_pixels or count > options.max_frames:
                limits = f"{options.max_frames:,} frames of {options.max_pixels:,} pixels"
                raise Refusal(413, f"A video may have {limits}. Send a smaller one.", "too_large", "input_reference")
            pixels.append(size.width * size.height)
    if not count:
        raise UsageError("It has no frames.")
    return upload


def _too_many_pixels() -> Refusal:
    return Refusal(413, f"A request's pictures may have {MOST_UPLOADED_PIXELS:,} pixels in all.", "too_large", "image")
