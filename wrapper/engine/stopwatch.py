"""Timing a call's stages on a rank. On a card it only puts events into the stream, so nothing waits for it."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..devices.current import platform
from ..devices.host import Mark
from ..runtime.watching import Step


class Stopwatch:
    """What belongs to no other stage before the last step is denoising, and what follows that step is decoding."""

    def __init__(self) -> None:
        self._platform = platform()
        self._marks: list[tuple[str, Mark]] = []  # each stage that has begun, and when
        self._seconds: dict[str, float] = defaultdict(float)
        self._has_steps_left = True
        self._begin("denoising")

    @property
    def stage(self) -> str:
        """The one that is under way."""
        return "denoising" if self._has_steps_left and self._marks[-1][0] == "decoding" else self._marks[-1][0]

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
        self._has_steps_left = step.done < step.total
        self._begin("decoding")

    def stop(self) -> dict[str, float]:
        """For when the pixels have reached the host, and the card is idle. Another window's time then adds to it."""
        self._begin("denoising")
        for (stage, start), (_, end) in itertools.pairwise(self._marks):
            self._seconds[stage] += self._platform.seconds_between(start, end)
        self._marks, self._has_steps_left = self._marks[-1:], True
        return dict(self._seconds)

    def _begin(self, stage: str) -> None:
        self._marks.append((stage, self._platform.mark()))
