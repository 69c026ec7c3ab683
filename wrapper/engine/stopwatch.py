"""Timing a call's stages on a rank. On a card it only puts events into the stream, so nothing waits for it."""

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..runtime.watching import Step


class Stopwatch:
    """What belongs to no other stage before the last step is denoising, and what follows that step is decoding."""

    def __init__(self, device: torch.device) -> None:
        self._is_on_a_card = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []  # each stage that has begun, and when
        self._begin("denoising")

    @contextmanager
    def during(self, stage: str) -> Iterator[None]:
        outer = self._marks[-1][0]
        self._begin(stage)
        yield
        self._begin(outer)

    def timing(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self.during(stage):
                return function(*args, **kwargs)

        return timed

    def after_step(self, step: Step) -> None:
        """A watcher. Only later does it show whether a step was the last, since some loops run several times."""
        self._marks = [("denoising" if stage == "decoding" else stage, mark) for stage, mark in self._marks]
        self._begin("decoding")

    def stop(self) -> dict[str, float]:
        """For when the pixels have reached the host, and the card is idle."""
        self._begin("")
        if self._is_on_a_card:
            self._marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (stage, start), (_, end) in itertools.pairwise(self._marks):
            seconds[stage] += start.elapsed_time(end) / 1000 if self._is_on_a_card else end - start
        return dict(seconds)

    def _begin(self, stage: str) -> None:
        mark: Any = torch.cuda.Event(enable_timing=True) if self._is_on_a_card else time.perf_counter()
        if self._is_on_a_card:
            mark.record()
        self._marks.append((stage, mark))
