"""Lanes: parts of a rank's tokens that each run the stock forward, so that one computes while the other's travel.

Each lane is a thread, because it has to stop in the middle of that forward. Only one runs at a time, and they hand over
in a fixed order, so every rank starts its transfers in the same order.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch

from ..costs import LANES
from ..devices.current import autocasts, platform
from ..errors import PlanError

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")
_OUT_OF_STEP = "The lanes of a forward make different transfers. Leave `lanes` out of this model's plan."


class _Abandoned(BaseException):
    """Another lane has raised."""


class Lanes:
    """Those of one forward."""

    def __init__(self) -> None:
        self._turns = [threading.Semaphore(0) for _ in LANES]
        self._values: list[Any] = []  # of the lanes that wait in `combine`
        self._results: list[Any] = [None for _ in LANES]
        self._has_ended = self._has_failed = False

    def run(self, functions: Sequence[Callable[[], _Result]]) -> _Result:
        """The first lane's result. It runs on this thread, and no other is left running when it returns or raises."""
        others = [
            _threads().submit(contextvars.copy_context().run, self._in_turn, lane, _as_on_this_thread(function))
            for lane, function in enumerate(functions)
            if lane > 0
        ]
        try:
            with suppress(_Abandoned):  # The cause is raised below.
                result = self._in_turn(0, functions[0])
            while others:
                with suppress(_Abandoned):
                    others[0].result()
                others.pop(0)
            return result
        finally:
            wait(others)
            others.clear()  # Their errors refer to this frame, and the cycle would keep the lanes' tensors.

    def combine(self, lane: int, value: _Value, function: Callable[[list[_Value]], Sequence[_Result]]) -> _Result:
        """Wait until every lane has come with a value. The last calls `function`, which gives a result for each."""
        if self._has_ended:
            raise PlanError(_OUT_OF_STEP)
        self._values.append(value)
        if len(self._values) == len(LANES):
            values, self._values = self._values, []
            self._results = list(function(values))
            del values
        del value
        self._hand_over(lane)
        self._wait_for_turn(lane)
        result, self._results[lane] = self._results[lane], None
        return result

    def _in_turn(self, lane: int, function: Callable[[], _Result]) -> _Result:
        try:
            if lane > 0:
                self._wait_for_turn(lane)
            result = function()
            if self._values:
                raise PlanError(_OUT_OF_STEP)
            self._has_ended = True
            return result
        except BaseException:
            self._has_failed = True
            raise
        finally:
            self._hand_over(lane)

    def _hand_over(self, lane: int) -> None:
        self._turns[(lane + 1) % len(LANES)].release()

    def _wait_for_turn(self, lane: int) -> None:
        self._turns[lane].acquire()
        if self._has_failed:
            raise _Abandoned


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """They last, since cuDNN keeps its plans for each thread."""
    return ThreadPoolExecutor(len(LANES) - 1, "dit-wrapper lane")


def _as_on_this_thread(function: Callable[[], _Result]) -> Callable[[], _Result]:
    """torch keeps these settings for each thread. Lanes never have gradients."""
    is_inference, default_device = torch.is_inference_mode_enabled(), torch.get_default_device()
    dtypes, stream = autocasts(), platform().on_this_stream()

    def run() -> _Result:
        with torch.inference_mode(is_inference), torch.no_grad(), stream, ExitStack() as stack:
            for kind, dtype in dtypes.items():
                stack.enter_context(torch.autocast(kind, dtype))
            if default_device.type != "cpu":
                stack.enter_context(default_device)
            return function()

    return run
