"""A pipeline on several cards, for a process that is not a rank."""

import itertools
import os
import queue
import secrets
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from ..aliases import recipe_named, resolve_model
from ..degrees import Degrees, Workload, check_settings
from ..engine.config import EngineConfig
from ..engine.declarations import declarations_of
from ..engine.request import Request, Settings
from ..errors import ArgumentTypeError, UsageError, WrapperError
from ..hub import is_file
from ..memory.choice import checked_limit
from ..pool.dispatcher import Dispatcher
from ..pool.ranks import StartedRanks
from ..pool.tasks import Progress, Task, message_for
from ..processes import is_rank
from ..reports import note_fallback
from ..screen import Forgiving
from .arguments import (
    Asked,
    GeneratorsInUse,
    LoraNames,
    Loras,
    generators_in,
    in_pythons_words,
    whole_loras,
    whole_path,
)
from .futures import CallFuture

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_News = queue.SimpleQueue[tuple[Task, Progress | None]]  # of each task: a step, or None for its end


class _Failed(NamedTuple):
    error: BaseException


class _Waiting(NamedTuple):
    """A call that has its generators."""

    asked: Asked
    generators: list[torch.Generator]
    marks: list[torch.Tensor]


class Pool:
    """Starts ranks, loads a pipeline on them, and is called as that pipeline is. It needs no torchrun.

    It returns when the pipeline is loaded. Threads may share it. If a rank dies or the ranks fall out of step, the
    call that was running raises, and the pool starts them again.

    Args:
        model: As the command's `--model`, or a function that returns a pipeline.
        dtype: Of the weights, unless `model` is a function.
        workload: For which the degrees are chosen, in place of the model's default call.
        settings: The command's flags for the model, the ranks, memory and speed, such as `transformer="high.gguf"`,
            `memory_limit="20GB"` or `ulysses_degree=2`. There are as many ranks as the degrees multiply to or, with no
            degree, as there are cards.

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
        workload: Workload | None = None,
        **settings: Any,
    ) -> None:
        if is_rank():
            raise UsageError("This process is a rank already. Use wrapper.parallelize(pipe), or leave out torchrun.")
        with in_pythons_words():
            config = _config_for(model, dtype, settings)
        self._bar_settings: dict[str, Any] = {}
        self._loras: Loras | None = None
        self._numbers = itertools.count(1)  # of the applies
        self._generators = GeneratorsInUse()
        self._unrecorded: tuple[str, ...] = ("the model",) if config.loader else ()
        count = config.rank_count or config.nnodes
        self._dispatcher = Dispatcher(partial(StartedRanks, count, config.nodes))
        self._close = weakref.finalize(self, self._dispatcher.close)
        try:
            from ..engine.engine import Engine  # Only now, so that the ranks' imports take the same seconds.
            from . import calls

            self._calls = calls
            with in_pythons_words():
                engine, example = Engine(config, self._dispatcher, count), Request("", None, 0, Settings())
                if config.loader is None:
                    engine.check([example], are_whole=False)
                is_own = workload is not None or config.loader is not None
                for notice in engine.choose_layout_for(workload) if is_own else engine.choose_layout(example, 1):
                    note_fallback(notice)
                engine.load(example, is_command=False)
        except BaseException:
            self.close()
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The pipeline's result, with any tensor on the CPU. Ctrl-C cancels the call at its next step.

        A callback runs on each rank. A rank's error is raised here, with its traceback as the cause. `image`,
        `mask_image` or `video` choose the pipeline's form that takes them, and may be paths. The command's settings,
        such as `flow_shift` and `seed`, are arguments too. They hold for this call alone, as do these:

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
            on_preview: Likewise gets an output like the pipeline's, with a rough estimate of the result. A video's
                is small, with a pixel and a frame for each latent.
            previews: How many of those, evenly spaced. They are nearly free.

        Example:
            >>> future = pool.submit("A fox in the snow", on_progress=lambda done, total: print(done, "of", total))
        """

        def pass_on(event: object) -> None:
            if isinstance(event, Progress) and on_progress:
                future.later(partial(on_progress, *event))
            elif isinstance(event, self._calls.Glimpse) and on_preview:
                future.later(lambda: on_preview(event.output()))

        def finish(ended: Future[Any]) -> None:
            (outcome,) = self._outcomes_of(ended, [waiting])
            future.later(partial(_settle, future, outcome))

        task = self._task_for([waiting := self._waiting(args, kwargs)], previews if on_preview else 0)
        future, task.on_event = CallFuture(partial(self._dispatcher.cancel, task)), pass_on
        task.future.add_done_callback(finish)
        try:
            self._dispatcher.submit(task)
        except BaseException:
            task.future.cancel()
            raise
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

        Where the cards would wait for streamed blocks, calls that are alike share a batch.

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
        self._loras = None if lora is None else whole_loras(lora, scale)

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
        message = message_for(partial(self._calls.apply, function, secrets.randbits(62)))
        name = name or f"{getattr(function, '__name__', 'function')} {next(self._numbers)}"
        task = self._dispatcher.submit(Task(message, is_for_all=True, is_lasting=not once, name=name))
        if not once:
            self._unrecorded = tuple(dict.fromkeys([*self._unrecorded, "what was applied"]))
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

    def _waiting(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Waiting:
        generators = generators_in(args, kwargs)
        with self._generators.lock, in_pythons_words():
            self._generators.check(generators)
            asked = Asked.of(args, kwargs, self._loras, self._unrecorded)
            return _Waiting(asked, generators, self._generators.take(generators))

    def _task_for(self, batch: Sequence[_Waiting], previews: int = 0) -> Task:
        try:
            return Task(message_for(self._calls.Calling([waiting.asked for waiting in batch], previews)))
        except BaseException:
            self._give_back(batch)
            raise

    def _give_back(self, batch: Sequence[_Waiting], answers: Sequence[Any] = ()) -> None:
        """The generators go on from where their calls have left them or, with no answers, from where they were."""
        for waiting, answer in itertools.zip_longest(batch, answers):
            states = [state for _, state in waiting.asked.states] if answer is None else answer.states
            self._generators.give_back(waiting.generators, waiting.marks, states[: len(waiting.generators)])

    def _outcomes_of(self, ended: Future[Any], batch: Sequence[_Waiting]) -> list[Any]:
        error = CancelledError() if ended.cancelled() else ended.exception()
        self._give_back(batch, () if error else ended.result())
        return [_Failed(error)] * len(batch) if error else [answer.output for answer in ended.result()]

    def _call_all(self, arguments: list[_Arguments], stops_on_error: bool) -> list[Any]:
        """For each, its result, a `_Failed`, or None if it was cancelled."""
        generators = [generators_in(*item) for item in arguments]
        if len({generator for own in generators for generator in own}) < sum(map(len, generators)):
            raise UsageError("Several calls share a generator, but they run side by side. Give each its own.")
        outcomes: list[Any] = [None] * len(arguments)
        waiting: dict[int, _Waiting] = {}
        try:
            for index, item in enumerate(arguments):
                try:
                    waiting[index] = self._waiting(*item)
                except WrapperError as error:
                    outcomes[index] = _Failed(error)
                    if stops_on_error:
                        return outcomes
            self._run(self._batches(waiting), waiting, outcomes, stops_on_error)
        finally:
            self._give_back(list(waiting.values()))
        return outcomes

    def _batches(self, waiting: Mapping[int, _Waiting]) -> list[list[int]]:
        """Of neighbours that are alike."""
        batches: list[list[int]] = []
        for kind, run in itertools.groupby(waiting, lambda index: waiting[index].asked.kind):
            indices, size = list(run), 1
            if kind is not None and len(indices) > 1:
                asking = Task(message_for(partial(self._calls.batch_size, waiting[indices[0]].asked, len(indices))))
                size = self._dispatcher.submit(asking).future.result()
            batches += [indices[start : start + size] for start in range(0, len(indices), size)]
        return batches

    def _run(
        self, batches: list[list[int]], waiting: Mapping[int, _Waiting], outcomes: list[Any], stops_on_error: bool
    ) -> None:
        """It shows one call's steps, or how many have ended. A notebook needs that on the caller's thread."""
        news: _News = queue.SimpleQueue()
        tasks: dict[Task, list[int]] = {}

        def queue_up(indices: list[int]) -> None:
            try:
                task = self._task_for([waiting[index] for index in indices])
            except WrapperError as error:
                (task := Task(())).future.set_exception(error)
            else:
                task.on_event = lambda event: news.put((task, event))
                self._dispatcher.submit(task)
            tasks[task] = indices
            task.future.add_done_callback(lambda _: news.put((task, None)))

        is_alone, settings = len(waiting) == 1, {"file": Forgiving(sys.stderr), **self._bar_settings}
        try:
            for indices in batches:
                queue_up(indices)
            with tqdm(total=None if is_alone else len(waiting), **settings) as bar:
                while tasks:
                    task, progress = news.get()
                    if progress is not None:
                        if is_alone:
                            bar.total = progress.total
                            bar.update(progress.done - bar.n)
                        continue
                    indices = tasks.pop(task)
                    if task.future.exception() and len(indices) > 1:  # One of them may be the cause.
                        for index in indices:
                            queue_up([index])
                        continue
                    own = self._outcomes_of(task.future, [waiting[index] for index in indices])
                    for index, outcome in zip(indices, own, strict=True):
                        outcomes[index] = outcome
                    if stops_on_error and task.future.exception():
                        break
                    bar.update(0 if is_alone else len(indices))
        finally:
            for task in tasks:
                self._dispatcher.cancel(task)


def _settle(future: Future[Any], outcome: object) -> None:
    if isinstance(outcome, _Failed):
        raise outcome.error
    future.set_result(outcome)


def _config_for(model: object, dtype: torch.dtype, settings: dict[str, Any]) -> EngineConfig:
    declared = declarations_of(EngineConfig)
    if unknown := sorted(settings.keys() - declared):
        raise ArgumentTypeError(f"A pool has no setting `{unknown[0]}`. These exist: {', '.join(declared)}.")
    settings = {name: value for name, value in settings.items() if value is not None}
    check_settings(settings.get("timeout", 1), settings.get("exchange"))
    Degrees(**{name: value for name, value in settings.items() if name in vars(Degrees())})  # For its errors.
    limit = checked_limit(settings.pop("memory_limit", "auto"))
    own: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch."), "memory_limit": limit}
    for name, value in settings.items():
        if declared[name].is_part or name in ("model_config", "plan"):
            own[name] = whole_path(os.fspath(value))
        elif declared[name].choices and value not in declared[name].choices:  # type: ignore[operator]
            raise UsageError(f"{name} must be one of {', '.join(declared[name].choices or ())}, not {value!r:.60}.")
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        # xDiT's aliases give only the model, whose defaults are then its publisher's.
        source = name if is_file(name) or recipe_named(name) else resolve_model(name)[0]
        return EngineConfig(os.path.abspath(source) if os.path.exists(source) else source, **settings | own)
    if not callable(model) or hasattr(model, "components"):
        raise ArgumentTypeError(
            f"A pool takes a hub id, a folder, or a function that loads a pipeline, not a {type(model).__name__}. "
            "Each rank loads its own."
        )
    for_loading = ("quantize", "pipeline", "variant", "revision", "model_config")
    if idle := [name for name in settings if declared[name].is_part or name in for_loading]:
        raise UsageError(f"`{idle[0]}` is for a model that the pool loads itself. Do that in your function.")
    return EngineConfig("", **settings | own, loader=model)
