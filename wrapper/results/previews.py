"""A rough picture of a result that is still being made. Nothing here needs torch."""

import io
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

# So many, evenly spaced over a call's steps; or one every few seconds.
Pace = int | Literal["now and then"]


class Preview(NamedTuple):
    pixels: np.ndarray  # bytes (results, frames, rows, columns, 3), with one pixel for each latent
    scale: int  # of the result's sides, over these
    fps: float | None  # of these frames, unless it is of a picture

    def picture(self, result: int = 0) -> Image.Image:
        """At the result's size. Of a video, it is the middle frame."""
        small = Image.fromarray(self.pixels[result, self.pixels.shape[1] // 2])
        return small.resize((self.scale * small.width, self.scale * small.height), Image.Resampling.BILINEAR)

    def as_webp(self) -> bytes:
        """The first result, small, and moving if it is a video."""
        first, *others = map(Image.fromarray, self.pixels[0])
        moving = {"save_all": True, "append_images": others, "duration": round(1000 / self.fps)} if self.fps else {}
        first.save(file := io.BytesIO(), "webp", quality=90, method=0, **moving)
        return file.getvalue()
