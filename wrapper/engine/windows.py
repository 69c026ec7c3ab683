"""Planning and checking a video of several windows, each a stock call that starts from the end of the last."""

from dataclasses import dataclass, replace
from math import sqrt

from diffusers import DiffusionPipeline

from ..inputs.files import CONTINUED, is_video
from ..inputs.media import length_of, size_of
from ..traits import can_go_on_from_frames
from .pipeline_spec import PipelineSpec
from .request import RequestError, Settings

_MOST_OVERLAP = 9  # frames: half a second, which is enough to carry a motion on
_HD_PIXELS = 1280 * 720  # A continued clip keeps its size up to this, whatever the model's default.


@dataclass(frozen=True)
class Windows:
    count: int
    frames: int  # of each, with those that it is given
    overlap: int  # the frames that it is given
    size: tuple[int, int]  # the width and the height
    pipeline_class: type[DiffusionPipeline]  # of those that are given any
    takes_a_mask: bool  # to mark those frames in a video, or else one as its picture
    clip_frames: int  # of the clip that is continued, at the result's rate

    @property
    def length(self) -> int:
        """The result's frames."""
        return max(self.clip_frames, self.overlap) + self.count * (self.frames - self.overlap)


def windows_for(spec: PipelineSpec, asked: Settings, settings: Settings, fps: int) -> tuple[Settings, Windows]:
    """With the settings in which nothing is left to each window's own pipeline. Raises if the model cannot go on."""
    names = {*settings.input_names, CONTINUED}
    kind, defaults = spec.pipeline_class(names), spec.defaults(names)
    setting = CONTINUED if CONTINUED in settings.inputs else "windows"
    takes_frames = {"height", *spec.inputs_to_go_on} <= defaults.keys() and spec.can_read_a_picture(kind)
    if not (takes_frames and can_go_on_from_frames(kind.__name__)):
        message = f"This model cannot go on from a frame, as --{setting} needs. Take an image-to-video or VACE model."
        raise RequestError(message, setting=setting)
    if spec.makes_sound:
        raise RequestError(f"This model's sound would break at each window. Leave out --{setting}.", setting=setting)
    stride = spec.geometry.frames_per_token
    usual = spec.config.defaults.get("num_frames") or spec.defaults([CONTINUED])["num_frames"]
    if (frames := ((settings.num_frames or usual) - 1) // stride * stride + 1) == 1:
        raise RequestError(f"A window needs at least {stride + 1} frames. Raise --num_frames.", setting="num_frames")
    overlap = min(_MOST_OVERLAP - 1, frames // 2) // stride * stride + 1 if spec.keeps_several_frames else 1
    width, height = _size(spec, asked, settings, spec.geometry.usual_size(defaults))
    before = length_of(CONTINUED, clip, fps) if (clip := settings.continued_clip) else 0
    windows = Windows(settings.window_count, frames, overlap, (width, height), kind, spec.keeps_several_frames, before)
    return replace(settings, height=height, width=width, num_frames=frames), windows


def check_windows(settings: Settings, windows: Windows) -> None:
    objects = settings.pipeline_arguments or {}
    if CONTINUED in settings.inputs and "image" in settings.input_names:
        raise RequestError("A picture and a clip to continue would both give the start. Give one.", setting=CONTINUED)
    if len(settings.inputs.get(CONTINUED, ())) > 1:
        raise RequestError("Only one clip can be continued. Give one.", setting=CONTINUED)
    if objects.get("num_videos_per_prompt", 1) != 1:
        raise RequestError(
            "Windows make one video in each call. Make a call for each.", setting="num_videos_per_prompt"
        )
    for name in objects.keys() & {"height", "width", "num_frames", "latents", "video", "mask"}:
        raise RequestError(f"With windows, `{name}` must be a setting or a file of its own.", setting=name)
    for name, files in settings.inputs.items():
        for file in (file for file in files if name != CONTINUED and is_video(name, file)):
            if (length := length_of(name, file)) < windows.length:
                raise RequestError(
                    f"{file} runs beside the result, which has {windows.length:,} frames, and has only {length:,}. "
                    "Give a longer clip, or fewer --windows.",
                    setting=name,
                    mentions=["windows"],
                )


def _size(spec: PipelineSpec, asked: Settings, settings: Settings, usual: tuple[int, int]) -> tuple[int, int]:
    height, width = settings.height or usual[0], settings.width or usual[1]
    if settings.continued_clip and not (asked.height or asked.width or spec.has_one_size):
        own_width, own_height = size_of(CONTINUED, settings.continued_clip)
        scale = min(1, sqrt(max(height * width, _HD_PIXELS) / (own_width * own_height)))
        height, width = round(own_height * scale), round(own_width * scale)
    unit = spec.token_side
    return max(unit, width - width % unit), max(unit, height - height % unit)
