"""One thing to make. Nothing here needs torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from ..cache.settings import CACHES, Cache
from ..errors import UsageError
from ..inputs.files import CONTINUED
from .declarations import Range, declarations_of, declaring, json_object

SEED = Range(int, 0, 2**64 - 1)
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
MOST_STEPS = 10_000
_INPUTS = frozenset({"image", "mask_image", "video"})  # that choose among a checkpoint's pipelines
_MOST_PIXELS = 8192**2  # of a picture or a frame
_MOST_VIDEO_PIXELS = 2**32
_SIDE, _SCALE = Range(int, 8, 16_384), Range(float, 0, 1e38)  # Pipelines keep a scale in fp32.

WHAT_TO_MAKE = "what to make (unless given, the model's own defaults)"
_setting = declaring(WHAT_TO_MAKE, is_decisive=True)
_argument = declaring(WHAT_TO_MAKE, is_decisive=True, is_argument=True)
_approximation = declaring("approximations", is_decisive=True)


@dataclass(frozen=True, eq=False)
class Settings:
    """What requests may share. They share the object too, and all that follows from it is looked up by its identity."""

    height: int | None = _argument(None, "in pixels", limit=_SIDE)
    width: int | None = _argument(None, "in pixels", limit=_SIDE)
    num_frames: int | None = _argument(None, "to make, or to read", limit=Range(int, 1, 10_000), is_for_videos=True)
    windows: int | None = _setting(
        None, "runs of --num_frames, each from the end of the last", limit=Range(int, 1, 1000), is_for_videos=True
    )
    window_prompts: tuple[str, ...] = _setting(
        (), "for the second window and those after it. The last one holds to the end", metavar="TEXT"
    )
    num_inference_steps: int | None = _argument(None, "of denoising", limit=Range(int, 1, MOST_STEPS))
    max_sequence_length: int | None = _argument(None, "tokens at which a prompt is cut", limit=Range(int, 1, 100_000))
    guidance_scale: float | None = _argument(None, "how closely to follow the prompt", limit=_SCALE)
    guidance_scale_2: float | None = _argument(None, "the same for a second expert", limit=_SCALE)
    true_cfg_scale: float | None = _argument(None, "above 1, it guides away from the negative prompt", limit=_SCALE)
    strength: float | None = _argument(None, "how much of an input to redraw", limit=Range(float, 0, 1))
    flow_shift: float | None = _setting(None, "of the scheduler", limit=Range(float, 0.01, 1000))
    scheduler: str | None = _setting(None, "one of diffusers', with the model's settings", metavar="CLASS")
    scheduler_config: Mapping[str, Any] | None = _setting(
        None, 'its own settings, as in {"shift_terminal": null}', read=json_object, metavar="JSON"
    )
    sigmas: tuple[float, ...] = _setting(
        (), "one for each step, before the scheduler's shift", limit=Range(float, 0, 1e6)
    )
    fps: int | None = _setting(None, "frames a second", limit=Range(int, 1, 1000), is_for_videos=True)
    crf: int | None = _setting(
        None, "a video's loss, of which 0 is the least (17)", limit=Range(int, 0, 51), is_for_videos=True
    )
    lossless_frames: bool = _setting(False, "also save each frame of a video as a PNG")
    lora: tuple[str, ...] = _setting(
        (), "files, folders or hub ids. transformer:LORA and transformer_2:LORA are for one expert", metavar="LORA"
    )
    lora_scale: tuple[float, ...] = _setting((), "one for each LoRA", limit=Range(float, -1000, 1000))
    resize_input_images: bool = _setting(False, "scale and crop the inputs to --height and --width")
    truncate_prompts: bool = _setting(False, "cut a prompt that is too long for the model, and do not refuse it")
    pipeline_arguments: Mapping[str, Any] | None = _setting(
        None, 'more arguments, as in {"eta": 0.5}', read=json_object, metavar="JSON"
    )
    cache_method: str | None = _approximation(
        None, f"one of {', '.join(CACHES)}, or none", metavar="NAME", shortcuts={"use_fbcache": "fbcache"}
    )
    cache_config: Mapping[str, Any] | None = _approximation(
        None, "with our names or cache-dit's", read=json_object, metavar="JSON"
    )
    exact_attention_steps: int | None = _approximation(
        None,
        "first steps that an approximate --attention_backend leaves exact",
        limit=Range(int, 0, MOST_STEPS),
    )
    inputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the files for each picture or video argument

    def __post_init__(self) -> None:
        """Checks those that are wrong only together."""
        pixels = (self.height or 1) * (self.width or 1)
        if pixels > _MOST_PIXELS or pixels * (self.num_frames or 1) > _MOST_VIDEO_PIXELS:
            raise UsageError(
                f"The limit is {_MOST_PIXELS:,} pixels in a picture, and {_MOST_VIDEO_PIXELS:,} in all frames of a "
                "video. Lower the height, the width or the number of frames."
            )
        if len(self.lora_scale) not in (0, len(self.lora)):
            raise UsageError("Give one `lora_scale` for each `lora`.")
        if own := sorted((self.pipeline_arguments or {}).keys() & {"output_type", "generator"}):
            raise UsageError(f"The command sets `{own[0]}` itself. Leave it out.", setting=own[0])
        if self.sigmas and self.num_inference_steps not in (None, len(self.sigmas)):
            raise UsageError("Give one of --sigmas for each step.", setting="sigmas")
        if (count := len(self.window_prompts)) >= self.window_count:
            message = f"--prompt is the first window's, so {count} --window_prompts need {count + 1} --windows."
            raise UsageError(message, setting="window_prompts", mentions=["windows", "prompt"])
        for text in (text for text in self.window_prompts if type(text) is not str or NOT_TEXT.search(text)):
            raise UsageError(
                f"Each of --window_prompts must be text in UTF-8, not {text!r:.60}.", setting="window_prompts"
            )
        _ = self.cache  # For its errors.

    @property
    def may_share_a_call(self) -> bool:
        """A list of pictures means something else to each pipeline, and a cache decides for a whole batch."""
        has_several = any(name.endswith("_per_prompt") for name in self.pipeline_arguments or ())
        return not (self.inputs or self.cache or has_several or self.has_windows)

    @property
    def window_count(self) -> int:
        return self.windows or 1 + len(self.window_prompts)

    @property
    def continued_clip(self) -> str | None:
        return next(iter(self.inputs.get(CONTINUED, ())), None)

    @property
    def has_windows(self) -> bool:
        """Whether any call goes on from earlier frames."""
        return self.window_count > 1 or CONTINUED in self.inputs

    @property
    def input_names(self) -> set[str]:
        """With those that a pool's call gives as objects."""
        return {*self.inputs, *(_INPUTS & (self.pipeline_arguments or {}).keys())}

    @cached_property
    def cache(self) -> Cache | None:
        settings = self.cache_config or {}
        if self.cache_method == "none" or (self.cache_method is None and not settings):
            return None
        if (kind := CACHES.get(self.cache_method or "")) is None:
            raise UsageError(
                f"--cache_method must be one of {', '.join(CACHES)}, not {self.cache_method!r:.40}.",
                setting="cache_method",
            )
        known = [item.name for item in fields(kind)]
        if unknown := sorted(settings.keys() - known):
            message = f"--cache_config has {unknown[0]:.40}, but {self.cache_method} takes only {', '.join(known)}."
            raise UsageError(message, setting="cache_config")
        return kind(**settings)


# The settings that are a single number, which a sheet's row and a request's body give as the flags do.
NUMBERS = {name: item.limit for name, item in declarations_of(Settings).items() if item.limit and item.default is None}


class Request(NamedTuple):
    """A tuple, because a sheet may have a million."""

    prompt: str
    negative_prompt: str | None
    seed: int
    settings: Settings
    name: str = ""  # with which its file's name starts, in place of its number
    line: int = 0  # in its prompt file


class RequestError(UsageError):
    """A request cannot be made as it stands."""

    request: Request | None = None


class UnknownArgumentError(RequestError):
    """Its `setting` is an argument that the pipeline does not take."""
