"""A pipeline on several cards, for a process that is not a rank."""

import itertools
import os
import queue
import secrets
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from tqdm.auto import tqdm

from ..aliases import resolve_model
from ..costs import Exchange
from ..degrees import Degrees, Workload, check_settings, check_shares, why_idle
from ..devices.current import card_count
from ..errors import ArgumentTypeError, UsageError, WrapperError
from ..hub import commit_of
from ..memory.choice import checked_limit
from ..pool.dispatcher import Dispatcher
from ..pool.ranks import StartedRanks
from ..pool.tasks import Progress, Task, message_for
from ..processes import is_rank
from ..reports import note_fallback
from . import calls
from .choices import Choices, Lora, LoraNames, checked_loras
from .futures import CallFuture
from .records import Origin

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_News = queue.SimpleQueue[tuple[int, Progress | None]]  # of each call: a step, or None for its end


class _Failed(NamedTuple):
    error: BaseException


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
        self._loras: tuple[Lora, ...] | None = None
        self._numbers = itertools.count(1)  # of the applies
        self._flags: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch."), "quantize": quantize}
        self._name = None if callable(model) else resolve_model(os.fspath(model))[0]
        self._has_changed = False
        self._dispatcher = Dispatcher(partial(StartedRanks, degrees.ranks))
        self._close = weakref.finalize(self, self._dispatcher.close)
        try:
            speeds: Sequence[float] = ()
            if degrees.ranks > 1 and not (any(given) or shares) and (workload or not callable(source)):
                hardware = self._dispatcher.measure_hardware(timeout)
                if workload is None:
                    flags = self._flags | {"memory_limit": memory_limit}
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

        A callback runs on each rank. A rank's error is raised here, with its traceback as the cause. `image`,
        `mask_image` or `video` choose the pipeline's form that takes them. These hold for this call alone:

        Args:
            lora: A hub id, a folder or a file, or a list of them, in place of any others. An empty list is for none.
            lora_scale: One, or one for each.
            scheduler: One, or a class or its name, which then gets the present one's settings.
            cache: Such as `wrapper.FirstBlockCache()`, or False for none.
        """
        (outcome,) = self._call_all([(args, kwargs)], stops_on_error=True)
        if isinstance(outcome, _Failed):
            raise outcome.error
        return outcome

    def submit(
        self,
        /,
        *args: Any,
        on_progress: Callable[[int, int], object] | None = None,
        on_preview: Callable[[Any], object] | None = None,
        previews: int = 3,
        **kwargs: Any,
    ) -> Future[Any]:
        """Queue a call, and return its future, which can also be awaited. Cancelling it stops the ranks after a step.

        Args:
            on_progress: Gets the steps that are done and all steps, on a thread of this process.
            on_preview: Likewise gets an output like the pipeline's, with an estimate of the result.
            previews: How many of those. Each costs a step and a decoding, and none is made unless all weights are on
                the card.

        Example:
            >>> future = pool.submit("A fox in the snow", on_progress=lambda done, total: print(done, "of", total))
        """

        def pass_on(event: object) -> None:
            if isinstance(event, Progress) and on_progress:
                future.later(partial(on_progress, *event))
            elif isinstance(event, calls.Preview) and on_preview:
                future.later(partial(on_preview, event.output))

        task, generators = (
            self._task_for(args, kwargs, previews if on_preview else 0),
            calls.generators_in(args, kwargs),
        )
        future, task.on_event = CallFuture(partial(self._dispatcher.cancel, task)), pass_on
        self._dispatcher.submit(task)
        task.future.add_done_callback(
            lambda ended: future.later(lambda: future.set_result(_result_of(ended, generators)))
        )
        return future

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise UsageError(
                f"Setting `{name}` on a pool would not reach its pipelines, which are on the ranks. "
                f'Use pool.apply(lambda pipe: setattr(pipe, "{name}", ...)).'
            )
        super().__setattr__(name, value)

    def map(self, calls: Iterable[Mapping[str, Any] | str], return_exceptions: bool = False) -> list[Any]:
        """The results of several calls, in order. Each goes to the next data-parallel replica that is free.

        Args:
            calls: For each, its arguments by name, or a prompt.
            return_exceptions: Whether a call's error takes its result's place. Otherwise the rest are cancelled, and
                the error is raised with its `index`, and with the `results` so far, which have None for the others.

        Raises:
            ArgumentTypeError: One is neither.
            UsageError: Two share a generator, so that their noise would depend on their order.
        """
        items = [calls] if isinstance(calls, str | Mapping) else list(calls)
        if isinstance(calls, str | Mapping) or not all(isinstance(item, str | Mapping) for item in items):
            raise ArgumentTypeError('map takes a list of prompts, or of dictionaries such as {"prompt": "A fox"}.')
        arguments: list[_Arguments] = [
            ((), {"prompt": item} if isinstance(item, str) else dict(item)) for item in items
        ]
        outcomes = self._call_all(arguments, stops_on_error=not return_exceptions)
        failures = {index: outcome.error for index, outcome in enumerate(outcomes) if isinstance(outcome, _Failed)}
        if return_exceptions or not failures:
            return [failures.get(index, outcome) for index, outcome in enumerate(outcomes)]
        index, error = next(iter(failures.items()))
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"Item {index} of map: {error.args[0]}",)
        vars(error).update(index=index, results=[None if isinstance(item, _Failed) else item for item in outcomes])
        raise error

    def set_lora(self, lora: LoraNames | None, scale: float | Sequence[float] | None = None) -> None:
        """The LoRAs of each later call that names none. With None, those are again the pipeline's own, if it has any.

        Unlike an `apply`, it leaves nothing that a restart must repeat.

        Raises:
            UsageError: One is neither a file, a folder nor a hub id.
        """
        self._loras = None if lora is None else checked_loras(lora, scale)

    def apply(self, function: Callable[[Any], Any], *, name: str | None = None, once: bool = False) -> Any:
        """Run `function(pipe)` on every rank, once the earlier calls have ended, and again after each restart.

        If it raises, the ranks start again, so that nothing of what it had done is left.

        Args:
            function: It gets the pipeline.
            name: For `forget`. It takes the place of an earlier one of that name in restarts.
            once: For one that changes nothing. It is then neither kept nor repeated, and its error restarts nothing.

        Returns:
            The first rank's result, or None if that is the pipeline or a model.

        Example:
            >>> pool.apply(lambda pipe: pipe.vae.enable_tiling(), name="tiling")
        """
        message = message_for(partial(calls.apply, function, secrets.randbits(62)))
        name = name or f"{getattr(function, '__name__', 'function')} {next(self._numbers)}"
        task = self._dispatcher.submit(Task(message, is_for_all=True, is_lasting=not once, name=name))
        self._has_changed |= not once
        try:
            return task.future.result()
        finally:
            self._dispatcher.cancel(task)

    @property
    def applied(self) -> list[str]:
        """The names of the applies that a restart would repeat, in order."""
        return self._dispatcher.lasting_names

    def forget(self, name: str) -> None:
        """Leave an apply out of later restarts. What it has done to the present ranks stays.

        Raises:
            UsageError: `applied` has no such name.
        """
        if name not in self.applied:
            raise UsageError(f"There is no apply named {name!r}. These exist: {', '.join(self.applied) or 'none'}.")
        self._dispatcher.forget(name)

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

    def _task_for(self, args: tuple[Any, ...], kwargs: dict[str, Any], previews: int = 0) -> Task:
        choices = Choices.taken_from(kwargs := dict(kwargs), self._loras)
        unrecorded = ("the model",) * (self._name is None) + ("what was applied",) * self._has_changed
        origin = Origin({"model": self._name, **self._flags}, unrecorded)
        return Task(message_for(calls.Call(args, kwargs, choices, origin, previews)))

    def _call_all(self, arguments: list[_Arguments], stops_on_error: bool) -> list[Any]:
        """For each, its result, a `_Failed`, or None if it was cancelled."""
        generators = [calls.generators_in(*item) for item in arguments]
        if len({generator for own in generators for generator in own}) < sum(map(len, generators)):
            raise UsageError("Several calls share a generator, but they run side by side. Give each its own.")
        news: _News = queue.SimpleQueue()

        def report(index: int, event: object) -> None:
            news.put((index, event if isinstance(event, Progress) else None))

        outcomes: list[Any] = [None] * len(arguments)
        tasks: dict[int, Task] = {}
        for index, item in enumerate(arguments):
            try:
                tasks[index] = replace(self._task_for(*item), on_event=partial(report, index))
            except WrapperError as error:
                outcomes[index] = _Failed(error)
                if stops_on_error:
                    return outcomes
        try:
            for task in tasks.values():
                self._dispatcher.submit(task).future.add_done_callback(task.on_event)
            with closing(self._as_they_end(len(tasks), news)) as ended:
                for index in ended:
                    if stops_on_error and tasks[index].future.exception():
                        break
            for index, task in tasks.items():
                if task.future.done():
                    failure = task.future.exception()
                    outcomes[index] = _Failed(failure) if failure else _result_of(task.future, generators[index])
        finally:
            for task in tasks.values():
                self._dispatcher.cancel(task)
        return outcomes

    def _as_they_end(self, count: int, news: _News) -> Generator[int, None, None]:
        """It shows one call's steps, or how many have ended. A notebook needs that on the caller's thread."""
        is_alone, left = count == 1, count
        with tqdm(total=None if is_alone else count, **self._bar_settings) as bar:
            while left:
                index, progress = news.get()
                if progress is None:
                    yield index
                    left -= 1
                    bar.update(not is_alone)
                elif is_alone:
                    bar.total = progress.total
                    bar.update(progress.done - bar.n)


def _result_of(ended: Future[Any], generators: list[torch.Generator]) -> Any:
    """The generators then go on from where the call has left them."""
    result, states = ended.result()
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    return result


def _degrees(given: tuple[int | None, ...]) -> Degrees:
    if any(degree is not None for degree in given):
        return Degrees(*(1 if degree is None else degree for degree in given))
    return Degrees(card_count() or 1)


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
