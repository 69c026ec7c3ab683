"""A pipeline on several cards, for a process that is not a rank."""

import os
import queue
import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from ..aliases import resolve_model
from ..costs import Exchange
from ..degrees import Degrees, Workload, check_settings, check_shares, why_idle
from ..errors import ArgumentTypeError, UsageError
from ..hub import commit_of
from ..memory.choice import checked_limit
from ..pool.dispatcher import Dispatcher
from ..pool.ranks import StartedRanks
from ..pool.tasks import Progress, Task, message_for
from ..processes import is_rank
from ..reports import note_fallback
from . import calls

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Pool:
    """Starts ranks, loads a pipeline on them, and is called as that pipeline is. It needs no torchrun.

    It returns when the pipeline is loaded. Threads may share it. If a rank dies or the ranks fall out of step, the
    call that was running raises, and the pool starts them again.

    Args:
        model: A hub id, a folder, one of the command's aliases, or a function that returns a pipeline.
        dtype: Of the weights, unless `model` is a function.
        memory_limit: What a rank may take of its card, such as "20GB". By default it is what the card has free.
        quantize: "fp8" or "int8", an approximation, for the denoisers' blocks. Not where `model` is a function.
        ulysses_degree: As in `initialize`, like the rest. There are as many ranks as the degrees multiply to or, with
            no degree, as there are cards. The degrees are then chosen for `workload`, or for the model's default call.

    Raises:
        UsageError: `model` is none of these, or the degrees make no sense.
        Exception: Whatever a rank raises while it loads.

    Example:
        >>> with wrapper.Pool("black-forest-labs/FLUX.1-dev", ulysses_degree=4) as pipe:
        ...     image = pipe("A fox in the snow").images[0]
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Callable[[], Any],
        *,
        dtype: torch.dtype = torch.bfloat16,
        memory_limit: str | int = "auto",
        quantize: Literal["fp8", "int8"] | None = None,
        ulysses_degree: int | None = None,
        ring_degree: int | None = None,
        cfg_degree: int | None = None,
        data_parallel_degree: int | None = None,
        workload: Workload | None = None,
        timeout: float = 600,
        exchange: Exchange | None = None,
        shares: Sequence[int] | None = None,
    ) -> None:
        if is_rank():
            raise UsageError("This process is a rank already. Use wrapper.parallelize(pipe), or leave out torchrun.")
        check_settings(timeout, exchange)
        given = ulysses_degree, ring_degree, cfg_degree, data_parallel_degree
        degrees = _degrees(given)
        check_shares(shares, degrees)
        source = _source(model)
        if quantize and callable(source):
            raise UsageError("A pool quantises only what it loads itself. Quantise the pipeline in your function.")
        revision = None if callable(source) else commit_of(source)
        load = partial(calls.load, source, revision, dtype, checked_limit(memory_limit), quantize)
        self._bar_settings: dict[str, Any] = {}
        self._dispatcher = Dispatcher(partial(StartedRanks, degrees.ranks))
        self._close = weakref.finalize(self, self._dispatcher.close)
        try:
            speeds: Sequence[float] = ()
            if degrees.ranks > 1 and not (any(given) or shares) and (workload or not callable(source)):
                hardware = self._dispatcher.measure_hardware(timeout)
                if workload is None:
                    flags = {
                        "dtype": str(dtype).removeprefix("torch."),
                        "memory_limit": memory_limit,
                        "quantize": quantize,
                    }
                    workload, degrees = self._dispatcher.run_on_all(
                        partial(calls.choose_layout, source, flags, hardware)
                    )
                else:
                    degrees = workload.best_layout(hardware)
                if reason := why_idle(workload, degrees, hardware):
                    note_fallback(reason)
                speeds = hardware.speeds
            self._dispatcher.set_up(degrees, {"timeout": timeout, "exchange": exchange, "shares": shares}, load, speeds)
        except BaseException:
            self.close()
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The pipeline's result, with any tensor on the CPU. Ctrl-C cancels the call at its next step.

        A callback runs on each rank. A rank's error is raised here, with its traceback as the cause.
        """
        return self._call_all([(args, kwargs)])[0]

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise UsageError(
                f"Setting `{name}` on a pool would not reach its pipelines, which are on the ranks. "
                f'Use pool.apply(lambda pipe: setattr(pipe, "{name}", ...)).'
            )
        super().__setattr__(name, value)

    def map(self, calls: Iterable[Mapping[str, Any] | str]) -> list[Any]:
        """The results of several calls, in order. Each goes to the next data-parallel replica that is free.

        Args:
            calls: For each, its arguments by name, or a prompt. If one fails, the others are cancelled.

        Raises:
            ArgumentTypeError: One is neither.
            UsageError: Two share a generator, so that their noise would depend on their order.
        """
        items = [calls] if isinstance(calls, str | Mapping) else list(calls)
        if isinstance(calls, str | Mapping) or not all(isinstance(item, str | Mapping) for item in items):
            raise ArgumentTypeError('map takes a list of prompts, or of dictionaries such as {"prompt": "A fox"}.')
        return self._call_all([((), {"prompt": item} if isinstance(item, str) else dict(item)) for item in items])

    def apply(self, function: Callable[[Any], Any]) -> Any:
        """Run `function(pipe)` on every rank, once the earlier calls have ended, and again after each restart.

        If it raises, the ranks start again, so that nothing of what it had done is left.

        Returns:
            The first rank's result, or None if that is the pipeline or a model.

        Example:
            >>> pool.apply(lambda pipe: pipe.load_lora_weights("style.safetensors"))
        """
        message = message_for(partial(calls.apply, function, secrets.randbits(62)))
        task = self._dispatcher.submit(Task(message, is_for_all=True, is_lasting=True))
        try:
            return task.future.result()
        finally:
            self._dispatcher.cancel(task)

    def set_progress_bar_config(self, **settings: Any) -> None:
        """tqdm's arguments for the bar that a call shows, such as `disable=True`."""
        self._bar_settings = settings

    def close(self) -> None:
        """End the ranks. It also happens at the end of a `with`, and when the pool or the process is gone."""
        self._close()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_all(self, arguments: list[_Arguments]) -> list[Any]:
        generators = [calls.generators_in(*item) for item in arguments]
        if len({generator for own in generators for generator in own}) < sum(map(len, generators)):
            raise UsageError("Several calls share a generator, but they run side by side. Give each its own.")
        news: queue.SimpleQueue[tuple[int, Progress | None]] = queue.SimpleQueue()

        def report(index: int, event: object) -> None:
            news.put((index, event if isinstance(event, Progress) else None))

        messages = [message_for(calls.Call(*item)) for item in arguments]
        tasks = [Task(message, on_event=partial(report, index)) for index, message in enumerate(messages)]
        try:
            for task in tasks:
                self._dispatcher.submit(task).future.add_done_callback(task.on_event)
            self._follow(tasks, news)
        finally:
            for task in tasks:
                self._dispatcher.cancel(task)
        for task, own in zip(tasks, generators, strict=True):
            for generator, state in zip(own, task.future.result()[1], strict=True):
                generator.set_state(state)
        return [task.future.result()[0] for task in tasks]

    def _follow(self, tasks: list[Task], news: queue.SimpleQueue[tuple[int, Progress | None]]) -> None:
        """Show one call's steps, or how many of several have ended. A notebook needs that on the caller's thread."""
        is_alone, left = len(tasks) == 1, len(tasks)
        with tqdm(total=None if is_alone else left, **self._bar_settings) as bar:
            while left:
                index, progress = news.get()
                if progress is None:
                    tasks[index].future.result()  # It raises the call's error.
                    left -= 1
                    bar.update(not is_alone)
                elif is_alone:
                    bar.total = progress.total
                    bar.update(progress.done - bar.n)


def _degrees(given: tuple[int | None, ...]) -> Degrees:
    if any(degree is not None for degree in given):
        return Degrees(*(1 if degree is None else degree for degree in given))
    return Degrees(torch.cuda.device_count() or 1)  # This asks the driver's management library, and opens no card.


def _source(model: object) -> str | Callable[[], Any]:
    if isinstance(model, str | os.PathLike):
        name = resolve_model(os.fspath(model))[0]
        return os.path.abspath(name) if os.path.isdir(name) else name  # A restart may come after a change of folder.
    if not callable(model) or hasattr(model, "components"):
        raise ArgumentTypeError(
            f"A pool takes a hub id, a folder, or a function that loads a pipeline, not a {type(model).__name__}. "
            "Each rank loads its own."
        )
    return model
