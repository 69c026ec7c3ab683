"""On the ranks: making a video's windows in turn."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..distributed.mesh import current_mesh
from ..errors import UsageError
from ..inputs.files import CONTINUED, Upload
from ..inputs.media import read_inputs
from ..inputs.videos import fitted, frames_at_rate
from ..results.long_videos import Handover, Window
from .calls import PipelineCall
from .runner import Job, Listeners, Runner
from .windows import Windows

_GREY = (128, 128, 128)  # which stands for a frame that is to be made


def make_windows(runner: Runner, job: Job, listeners: Listeners, handover: Handover | None = None) -> Iterator[Window]:
    """From the start, or from where an earlier run has got to. The job's generator runs on through all of them."""
    settings, windows, generator, mesh = job.call.settings, job.call.windows, job.own.get("generator"), current_mesh()
    assert windows is not None
    # They are read once, so that every window gets the same bytes.
    files = {name: tuple(map(Upload.from_disk, own)) for name, own in settings.inputs.items()}
    call, skipped = replace(job.call, settings=replace(settings, inputs=files)), (0, 0)
    recipe = None  # of the first window that is made here
    handover = handover or _at_the_start(call, windows)
    if generator is not None and handover.noise.size:
        generator.set_state(torch.from_numpy(handover.noise.copy()))
    while (index := handover.windows) < windows.count:
        prompts = settings.window_prompts[:index]
        own = replace(
            job,
            call=replace(call, pipeline_class=windows.pipeline_class) if len(handover.frames) else call,
            own={**job.own, "prompt": prompts[-1]} if prompts else job.own,
            seed=(job.seed + index) % 2**64,
            later_prompts=settings.window_prompts[index:],
            inputs=_inputs(call, windows, handover),
            window=index,
        )
        (result,) = runner.results_of(own, listeners)
        if result.recipe != (recipe := recipe or result.recipe):
            raise UsageError("A LoRA's file has changed between two windows. Make the video again.", setting="lora")
        listeners.stopwatch.stop()
        skipped = skipped[0] + result.skipped_steps[0], skipped[1] + result.skipped_steps[1]
        new = result.pixels[len(handover.frames) :]
        noise = np.empty(0, np.uint8) if generator is None else generator.get_state().numpy()
        last = np.array([*handover.frames, *new][-windows.overlap :])
        ours = Handover(index + 1, handover.length + len(new), last, noise)
        # Cards of two kinds may round a level differently, and the ranks must start from the same frames.
        (handover,) = filter(None, mesh.all_gather_object(None if mesh.replica_grid.ranks.rank else ours))
        yield Window(replace(result, pixels=new, skipped_steps=skipped), handover)


def _at_the_start(call: PipelineCall, windows: Windows) -> Handover:
    last = deque[Any](maxlen=windows.overlap)
    for frame, times in frames_at_rate(clip, call.fps) if (clip := call.settings.continued_clip) else ():
        last.extend([frame] * min(times, windows.overlap))
    frames = np.array([fitted(frame, windows.size) for frame in last])
    return Handover(0, windows.clip_frames, frames, np.empty(0, np.uint8))


def _inputs(call: PipelineCall, windows: Windows, handover: Handover) -> dict[str, Any]:
    """A clip among them runs beside the result, so each window gets its own stretch."""
    settings, given = call.settings, list(map(Image.fromarray, handover.frames))
    files = {name: own for name, own in settings.inputs.items() if name != CONTINUED}
    crop_to = windows.size if settings.resize_input_images else None
    inputs = read_inputs(files, crop_to, windows.frames, call.has_alpha, handover.length - len(given))
    for name in inputs.keys() & {"video", "mask"}:
        inputs[name] = [frame.resize(windows.size, Image.Resampling.LANCZOS) for frame in inputs[name]]
    if handover.windows < windows.count - 1 and "last_image" in {*inputs, *call.arguments}:
        inputs["last_image"] = None
    if given and windows.takes_a_mask:
        grey, black, white = (Image.new("RGB", windows.size, colour) for colour in (_GREY, "black", "white"))
        inputs["video"] = given + inputs.get("video", [grey] * windows.frames)[len(given) :]
        inputs["mask"] = [black] * len(given) + inputs.get("mask", [white] * windows.frames)[len(given) :]
    elif given:
        inputs["image"] = given[-1]
    return inputs
