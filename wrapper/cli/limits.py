"""The numbers that describe one call, and their limits. Flags, a sheet's columns and requests all pass through here."""

import math
import re
from argparse import Namespace
from typing import NamedTuple

from ..errors import UsageError

LARGEST_SEED = 2**64 - 1
MOST_PIXELS = 8192**2  # of a picture or a frame
MOST_VIDEO_PIXELS = 2**32


class Range(NamedTuple):
    kind: type[int] | type[float]
    least: float
    most: float = math.inf

    def read(self, word: str) -> float:
        """Raises UsageError with what is expected."""
        if word.isdecimal() and len(word) < 19 and self.least <= (plain := self.kind(word)) <= self.most:
            return plain  # A sheet may have a million of these.
        text = word.strip()
        if self.kind is int:
            text = text.removesuffix(".0")  # pandas writes 7 as 7.0.
        elif re.fullmatch(r"\d+,\d\d?", text):  # So few digits can only follow a decimal comma.
            text = text.replace(",", ".")
        try:
            value = self.kind(text)
        except ValueError:
            kind = "whole number in plain digits" if self.kind is int else "number"
            raise UsageError(f"must be a {kind}, not {word!r:.60}") from None
        if not self.least <= value < math.inf:
            raise UsageError(f"must be at least {self.least}, not {word:.60}")
        if value > self.most:
            raise UsageError(f"must be at most {self.most:,}, not {word:.60}")
        return value


SEED = Range(int, 0, LARGEST_SEED)
CALL_NUMBERS = {
    "height": Range(int, 8, 16_384),
    "width": Range(int, 8, 16_384),
    "num_frames": Range(int, 1, 10_000),
    "num_inference_steps": Range(int, 1, 10_000),
    "max_sequence_length": Range(int, 1, 100_000),
    "guidance_scale": Range(float, 0),
    "guidance_scale_2": Range(float, 0),
    "true_cfg_scale": Range(float, 0),
    "strength": Range(float, 0, 1),
}
NUMBERS = {**CALL_NUMBERS, "flow_shift": Range(float, 0), "fps": Range(int, 1, 1000)}


def check_size(options: Namespace) -> None:
    pixels = (options.height or 1) * (options.width or 1)
    if pixels > MOST_PIXELS or pixels * (options.num_frames or 1) > MOST_VIDEO_PIXELS:
        raise UsageError(
            f"The limit is {MOST_PIXELS:,} pixels in a picture, and {MOST_VIDEO_PIXELS:,} in all frames of a video. "
            "Lower the height, the width or the number of frames."
        )
