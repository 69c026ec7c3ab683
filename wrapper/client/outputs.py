"""Previews and joined windows, in the form of a pipeline's own output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers.utils import BaseOutput
from PIL import Image

from ..results.previews import Preview


@dataclass
class Output(BaseOutput):
    images: Any = None
    frames: Any = None


def output_of_videos(videos: Sequence[np.ndarray], output_type: str) -> Output:
    """Each is bytes (frames, rows, columns, channels)."""
    if output_type == "pil":
        return Output(frames=[list(map(Image.fromarray, video)) for video in videos])
    return Output(frames=_as_numbers(np.stack(videos), output_type))


def output_of_preview(preview: Preview, output_type: str) -> Output:
    """A video stays small, since at its full size it would take hundreds of megabytes."""
    if preview.fps:
        return output_of_videos(list(preview.pixels), output_type)
    pictures = [preview.picture(result) for result in range(len(preview.pixels))]
    return Output(images=pictures if output_type == "pil" else _as_numbers(np.array(pictures), output_type))


def _as_numbers(levels: np.ndarray, output_type: str) -> Any:
    numbers = np.divide(levels, 255, dtype=np.float32)
    return numbers if output_type == "np" else torch.from_numpy(numbers).movedim(-1, -3)
