"""The fields of a request, from JSON or from a form."""

import asyncio
import base64
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.types import Message

from ..engine.declarations import declarations_of
from ..engine.request import NUMBERS, SEED, Settings
from ..errors import UsageError
from ..inputs.files import CONTINUED
from .refusals import Refusal, invalid

MOST_BODY_BYTES = 64 * 2**20
MOST_CHARACTERS = 32_000
MOST_IMAGES = 16  # in one edit
MOST_RESULTS = 10
_UPLOAD_SECONDS = 120
# OpenAI's, which ask for nothing that a diffusers pipeline has.
_IGNORED = frozenset(
    {"quality", "style", "moderation", "user", "safety_identifier", "complexity", "input_fidelity", "store"}
)

_Fields = TypeVar("_Fields", bound="Fields")


def _content(value: Any) -> bytes:
    """Of an upload or a data URL. The server opens no path or address that a request names."""
    while isinstance(value, dict) and len(value) == 1:
        value = value.get("image_url", value.get("url"))
    if isinstance(value, bytes):
        return value
    if isinstance(value, str) and (start := re.match(r"data:[\w/+.-]*;base64,", value)):
        return base64.b64decode(value[start.end() :])
    raise UsageError("must be an uploaded file or a data: URL. No other address, path or file id is opened")


def _json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise UsageError("is nested too deeply") from None


def _size(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"auto|[0-9]{1,9}x[0-9]{1,9}", size := value.strip().lower())):
        raise UsageError('must be "auto", or a width and a height such as "1024x768"')
    return size


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _listed(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("[", "{")):  # A form's values are all text.
        value = _json(value)
    return _as_list(value)


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


_File = Annotated[bytes, BeforeValidator(_content)]
# Others could make a scheduler take any amount of memory.
_Sigma = Annotated[float, Field(ge=0, le=1e6)]
_Shift = Literal["shift", "flow_shift", "base_shift", "max_shift", "shift_terminal", "use_dynamic_shifting"]
_Amount = Annotated[float, Field(ge=0, le=1000, strict=True)]
_Text = Annotated[str, Field(max_length=MOST_CHARACTERS, pattern=r"^[^\x00]*$")]


class Lora(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    name: str
    scale: float = Field(1.0, ge=-1000, le=1000)


def _numbers(for_videos: bool) -> dict[str, Any]:
    """A field for each of the settings that is a number, with its declared type and limits."""
    return {
        name: (
            limit.kind | None,
            Field(
                None,
                ge=limit.least,
                le=limit.most if limit.most < math.inf else None,
                description=declarations_of(Settings)[name].help,
            ),
        )
        for name, limit in NUMBERS.items()
        if declarations_of(Settings)[name].is_for_videos == for_videos
    }


_Numbers: Any = create_model("Numbers", **_numbers(for_videos=False))
_VideoNumbers: Any = create_model("VideoNumbers", **_numbers(for_videos=True))


class Fields(_Numbers):
    """An unknown one is refused, since a misspelt one would give another picture without a word."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    prompt: _Text
    negative_prompt: _Text | None = None
    model: Annotated[str, BeforeValidator(str)] = ""
    size: Annotated[str, BeforeValidator(_size)] = "auto"
    scheduler: Annotated[str, Field(max_length=100)] | None = None
    scheduler_config: Annotated[dict[_Shift, _Amount | bool | None], BeforeValidator(_json)] | None = None
    sigmas: Annotated[list[_Sigma], BeforeValidator(_listed), Field(max_length=10_000)] | None = None
    cache_method: Annotated[str, Field(max_length=100)] | None = None
    cache_config: Annotated[dict[str, int | float | None], BeforeValidator(_json)] | None = None
    seed: int | None = Field(None, ge=0, le=int(SEED.most) - MOST_RESULTS)
    truncate_prompts: bool = False
    lora: Annotated[list[Annotated[Lora, BeforeValidator(_named)]], BeforeValidator(_listed)] | None = None

    def files(self) -> dict[str, list[bytes]]:
        return {}


class ImageFields(Fields):
    n: int = Field(1, ge=1, le=MOST_RESULTS)
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    background: Literal["auto", "opaque", "transparent"] = "auto"
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=3)
    control_image: _File | None = None

    def files(self) -> dict[str, list[bytes]]:
        return {} if self.control_image is None else {"control_image": [self.control_image]}


class EditFields(ImageFields):
    image: Annotated[list[_File], BeforeValidator(_listed), Field(min_length=1, max_length=MOST_IMAGES)]
    mask: _File | None = None

    def files(self) -> dict[str, list[bytes]]:
        return super().files() | {"image": self.image} | ({} if self.mask is None else {"mask_image": [self.mask]})


class VideoFields(Fields, _VideoNumbers):
    seconds: float | None = Field(None, gt=0, le=3600)
    input_reference: _File | None = None
    last_image: _File | None = None
    continue_video: _File | None = None
    # A prompt that looks like JSON is still a text.
    window_prompts: Annotated[list[_Text], BeforeValidator(_as_list), Field(max_length=999)] | None = None

    def files(self) -> dict[str, list[bytes]]:
        kind = "video" if (self.input_reference or b"")[4:8] == b"ftyp" else "image"
        given = {kind: self.input_reference, "last_image": self.last_image, CONTINUED: self.continue_video}
        return {name: [content] for name, content in given.items() if content is not None}


async def read_fields(request: Request, kind: type[_Fields], note_bytes: Callable[[int], None]) -> _Fields:
    """`note_bytes` is told how many have arrived, and may refuse more."""
    try:
        given = await asyncio.wait_for(_read(Request(request.scope, _Limited(request, note_bytes))), _UPLOAD_SECONDS)
    except asyncio.TimeoutError:
        raise Refusal(408, f"The request did not arrive within {_UPLOAD_SECONDS} s.", "timeout") from None
    given = {"image" if name == "images" else name: value for name, value in given.items() if value is not None}
    try:
        return kind.model_validate({name: value for name, value in given.items() if name not in _IGNORED})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])[:80] if first["loc"] else None
        if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
            raise invalid(f"There is no field `{name}`. These exist: {', '.join(kind.model_fields)}.", name) from None
        raise invalid(f"`{name}`: {first['msg'].removeprefix('Value error, ')}.", name) from None


class _Limited:
    """Receives a request's body, up to the limit."""

    def __init__(self, request: Request, note_bytes: Callable[[int], None]) -> None:
        self._request, self._note_bytes, self._bytes = request, note_bytes, 0

    async def __call__(self) -> Message:
        if max(self._bytes, int(self._request.headers.get("content-length", 0))) <= MOST_BODY_BYTES:
            message = await self._request.receive()
            self._bytes += len(message.get("body", b""))
            if self._bytes <= MOST_BODY_BYTES:
                self._note_bytes(self._bytes)
                return message
        raise Refusal(413, f"A request may have {MOST_BODY_BYTES >> 20} MiB. Send smaller files.", "too_large")


async def _read(request: Request) -> dict[str, Any]:
    kind = request.headers.get("content-type", "")
    is_form = kind.startswith("multipart/") or (
        kind.startswith("application/x-www-form") and not (await request.body()).lstrip().startswith(b"{")
    )  # curl's -d gives JSON the type of a form.
    if not is_form:
        try:
            return {**await request.json()}
        except (ValueError, TypeError, RecursionError):
            raise invalid('The body must be a JSON object, such as {"prompt": "A fox"}, or a form.') from None
    try:
        async with request.form(max_files=MOST_IMAGES + 1, max_fields=100, max_part_size=MOST_BODY_BYTES) as form:
            pairs = [
                (key, await item.read() if isinstance(item, UploadFile) else item) for key, item in form.multi_items()
            ]
    except HTTPException as error:
        raise invalid(f"The form cannot be read: {error.detail}") from None
    except ValueError as error:
        raise invalid(f"The form cannot be read: {error}") from None
    return _nested(pairs)


def _nested(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A form spells a list as `name[]`, an object as `name[key]`, and a list of objects as `name[][key]`.

    A list's brackets may hold a number. Without one, the nth value of each key belongs to the nth object.
    """
    given: dict[str, dict[int, Any]] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for key, value in pairs:
        name, *parts = re.split(r"\]?\[|\]$", key)
        inner, items = next((part for part in parts if part and not part.isdecimal()), ""), given.setdefault(name, {})
        if parts and parts[0].isdecimal():
            place = int(parts[0][:9])
        else:
            place = counts[name, inner]
            counts[name, inner] += 1
        earlier = items.get(place)
        items[place] = {**(earlier if isinstance(earlier, dict) else {}), inner: value} if inner else value
    for (name, inner), count in counts.items():
        if count < len(given[name]):
            message = f"Only some of `{name:.40}` have `{inner:.40}`, and a form cannot say which. Give it for each."
            raise invalid(message, name[:40])
    lists = {name: [items[place] for place in sorted(items)] for name, items in given.items()}
    return {name: items if len(items) > 1 else items[0] for name, items in lists.items()}
