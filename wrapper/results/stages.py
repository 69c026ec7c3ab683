"""The stages of a request, as they are timed and shown. Nothing here needs torch."""

import statistics
from collections.abc import Iterable, Mapping

STAGES = ("waiting", "text", "inputs", "denoising", "decoding", "transfer", "file")

Stages = Mapping[str, float]  # seconds


def medians(each: Iterable[Stages]) -> dict[str, float]:
    each = list(each)
    return {stage: statistics.median(stages.get(stage, 0) for stages in each) for stage in STAGES}


def in_words(stages: Stages) -> str:
    return ", ".join(f"{stage} {stages[stage]:.2f}" for stage in STAGES if stages.get(stage))


def as_server_timing(stages: Stages) -> dict[str, str]:
    """The HTTP header."""
    return {"Server-Timing": ", ".join(f"{stage};dur={1000 * stages.get(stage, 0):.1f}" for stage in STAGES)}
