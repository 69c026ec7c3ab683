"""Pictures of a call that is still running. No model runs for one, so they are nearly free in every placement."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image
from torch import Tensor, nn

from ..compat import tree_leaves
from ..distributed.world import World
from ..plans.geometry import Geometry
from ..reports import note_fallback
from ..results.previews import Pace, Preview
from ..runtime.adapter import denoisers_of
from ..runtime.generation import IN_CALLBACK, as_current
from ..runtime.watching import Step, Watcher
from ..traits import SIZED_BY_THEIR_INPUT, STACKING_PICTURES
from .calls import PipelineCall
from .latents import as_maps, finished_latents, fit_colours

_PAUSE_SECONDS = 2  # between those that come now and then
_NONE = "This pipeline has no previews, since only it can read its latents."


class Previewer:
    """For all of a rank's calls."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._colours: WeakKeyDictionary[nn.Module, Tensor | None] = WeakKeyDictionary()  # for each VAE
        self._last_at = -math.inf

    def watcher(
        self, pipe: DiffusionPipeline, call: PipelineCall, arguments: Mapping[str, Any], show: Callable[[Preview], None]
    ) -> Watcher:
        """All ranks come here before the call. What it returns shows a step, on the rank that is heard."""
        geometry = Geometry(denoisers_of(pipe)[0], getattr(pipe, "vae", None))
        whole, name = {**call.pipeline_defaults, **arguments}, call.pipeline_class.__name__
        colours = (
            None if geometry.vae is None or name.startswith(STACKING_PICTURES) else self._colours_of(pipe, geometry)
        )
        frames, shapes = whole.get("num_frames") if call.makes_video else 1, _shapes(name, whole, geometry)
        fps = call.fps / geometry.frames_per_token if call.makes_video else None

        def show_step(step: Step) -> None:
            if not self._world.should_save:
                return
            if colours is None:
                return note_fallback(_NONE)
            try:
                maps = as_maps(finished_latents(step).float(), geometry, frames, shapes)
                mixed = maps.movedim(2, -1) @ colours[:-1] + colours[-1]  # (results, frames, rows, columns, 3)
                pixels = (127.5 * (mixed + 1)).clamp(0, 255).round().to(torch.uint8).cpu().numpy()
            except Exception:  # They lie in a way of this pipeline's own, which is no reason to lose the result.
                return note_fallback(_NONE)
            show(Preview(pixels, geometry.latent_side, fps))
            self._last_at = time.monotonic()

        return show_step

    def is_due(self, done: int, total: int, pace: Pace) -> bool:
        if done >= total:  # The result itself is near.
            return False
        if pace == "now and then":
            return time.monotonic() - self._last_at > _PAUSE_SECONDS
        return done * (pace + 1) // total > (done - 1) * (pace + 1) // total

    def _colours_of(self, pipe: DiffusionPipeline, geometry: Geometry) -> Tensor | None:
        if geometry.vae not in self._colours:
            try:
                with as_current(IN_CALLBACK):  # Each rank decodes alone, so that a failure is its own.
                    self._colours[geometry.vae] = fit_colours(geometry, self._world.device)
            except Exception:  # The VAE needs more than latents.
                self._colours[geometry.vae] = None
            if isinstance(pipe, DiffusionPipeline):
                pipe.maybe_free_model_hooks()  # Model offloading would leave the VAE on the card.
        return self._colours[geometry.vae]


def _shapes(pipeline: str, arguments: Mapping[str, Any], geometry: Geometry) -> list[float]:
    """The heights over the widths that the result may have."""
    pictures = [leaf for leaf in tree_leaves(arguments.get("image")) if isinstance(leaf, Image)]
    if pictures and pipeline.startswith(SIZED_BY_THEIR_INPUT) and not arguments.get("height"):
        return [picture.height / picture.width for picture in pictures]
    height, width = geometry.usual_size(arguments)
    return [height / width]
