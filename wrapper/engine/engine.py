"""The engine: it checks requests, loads the model on its ranks, and queues, runs and cancels calls."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..degrees import Degrees, why_idle
from ..errors import UsageError
from ..memory.activations import Demand
from ..memory.components import check_packages
from ..memory.quantising import check_quantisation
from ..pool.dispatcher import Dispatcher
from ..pool.tasks import Task, message_for
from ..results.records import FORMAT, Recipe, versions
from ..screen import say
from . import checks, comparison, on_ranks
from .advice import advising
from .calls import Call, call_for
from .config import EngineConfig
from .layouts import Layouts
from .pipeline_spec import PipelineSpec
from .preparing import Checkpoint
from .prompt_lengths import PromptLengths
from .recording import Recorder
from .request import Request, RequestError, Settings, split_expert
from .runner import Text


class Engine:
    """`start_engine` makes one. Call `choose_layout` and `load`, and then `submit` from any thread."""

    degrees: Degrees

    def __init__(self, config: EngineConfig, pool: Dispatcher, rank_count: int) -> None:
        self.config, self._pool, self._rank_count = config, pool, rank_count
        self.spec = PipelineSpec(config)
        self._speeds: Sequence[float] = ()  # of the ranks, if they were measured
        check_packages(self.spec.components)
        check_quantisation(config.quantize)
        checks.check_config(self.spec)
        self._lengths = PromptLengths(self.spec)
        self._calls: WeakKeyDictionary[Settings, Call] = WeakKeyDictionary()
        self._recipes: WeakKeyDictionary[Settings, Recipe] = WeakKeyDictionary()
        self.recorder, self._recorded_restarts = Recorder(self.spec), 0

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Ranks that another process has started end with the same error."""
        reason = "" if error is None else str(error) or type(error).__name__
        self._pool.close(reason, hurry=not isinstance(error, Exception | None))

    def close(self) -> None:
        self._pool.close()

    @property
    def is_ready(self) -> bool:
        return self._pool.is_ready

    @property
    def restarts(self) -> int:
        return self._pool.restarts

    def when_ready(self) -> Future[None]:
        """It fails with the reason if the ranks cannot start again."""
        return self._pool.when_ready().future

    def call_for(self, settings: Settings) -> Call:
        if (call := self._calls.get(settings)) is None:
            call = self._calls[settings] = call_for(self.spec, settings)
        return call

    def check(self, requests: Iterable[Request]) -> list[str]:
        """Raise for the first that cannot be made as it stands. Returns a notice for each flag that has no effect."""
        groups: dict[Settings, list[Request]] = defaultdict(list)
        for request in requests:
            groups[request.settings].append(request)
        notices: dict[str, None] = {}
        for settings, alike in groups.items():
            request = alike[0]
            try:
                checks.check_call(self.spec, call := self.call_for(settings))
                for request in _one_for_each_kind_of_negative_prompt(alike):
                    checks.check_guidance(self.spec, call, request.negative_prompt)
                    notices |= dict.fromkeys(
                        checks.notices_for_call(self.spec, settings, call, request.negative_prompt)
                    )
            except UsageError as cause:
                error = cause if isinstance(cause, RequestError) else RequestError(str(cause))
                error.request = request
                raise error from None
            self._lengths.check(call, alike)
        return list(notices)

    def choose_layout(self, example: Request, count: int, notices: Iterable[str], must_divide: bool = False) -> None:
        """For `count` requests like this one. It says what it has chosen, and then the notices."""
        self._example = self.call_for(example.settings).whole(example.negative_prompt)
        layouts, self.degrees, how = Layouts(self.spec, self._example, count), self.config.degrees or Degrees(), ""
        if self.config.degrees is None and self._rank_count > 1:
            hardware = self._pool.measure_hardware(self.config.timeout)
            self.degrees, self._speeds = layouts.best(hardware, must_divide), hardware.speeds
            how = " (chosen; `dit-wrapper plan` lists the others)"
            notices = filter(None, [*notices, why_idle(layouts.workload, self.degrees, hardware)])
        checks.check_layout(self.spec, self.degrees)
        say(f"Layout: {self.degrees}{how}")
        for notice in dict.fromkeys([*notices, *checks.notices_for_layout(self.spec, self.degrees)]):
            say(f"Note: {notice}")

    def load(
        self,
        settings: Settings,
        more_loras: Sequence[str] = (),
        divide: bool = True,
        largest: Mapping[str, int] | None = None,
    ) -> None:
        """Wait until the ranks can make requests. They load the pipeline for these settings, and derive any other.

        `largest` has the arguments of the largest call that may come, where they differ.
        """
        config, loras = self.config, (*settings.lora, *more_loras)
        checkpoint = Checkpoint(
            self.spec.pipeline_class(settings.inputs),
            self.spec.denoiser_classes,
            loras,
            settings.scheduler,
            settings.flow_shift or config.defaults.get("flow_shift"),
            config.commits(*(split_expert(lora)[1] for lora in loras)),
            tuple(Demand.of(self._example | dict(more), self.spec.geometry) for more in [{}, *filter(None, [largest])]),
        )
        with self.advising():
            options = {"timeout": config.timeout, "exchange": config.exchange, "shares": config.shares or None}
            self._pool.set_up(self.degrees, options, partial(on_ranks.load, config, checkpoint, divide), self._speeds)

    def advising(self, batch_size: int = 1) -> AbstractContextManager[None]:
        """Turns running out of memory into an error that says which flags to try."""
        return advising(self.spec, self.degrees, batch_size)

    def submit(
        self,
        requests: Sequence[Request],
        on_event: Callable[[Any], None],
        previews: int = 0,
        iterations: int = 1,
        topic: Hashable = None,
    ) -> Task:
        """Queue one call, for requests with the same settings, on the next replica that is free.

        The task's future gives their `Result`s in order. `on_event` gets each step's `Progress`, and each preview.
        """
        function = partial(on_ranks.make, *self._for_ranks(requests), previews, iterations)
        return self._pool.submit(Task(message_for(function), on_event=on_event, topic=topic))

    def cancel(self, task: Task) -> None:
        """A call that has begun stops after its present step."""
        self._pool.cancel(task)

    def stages_of(self, task: Task) -> dict[str, float]:
        """Of one that has ended well, up to the arrival of its pixels."""
        result = task.future.result()[0]
        transfer = max(0, task.ended_at - task.begun_at - sum(result.seconds))
        return {"waiting": task.begun_at - task.made_at, **result.stages, "transfer": transfer}

    def warm_up(self, request: Request, calls: int) -> None:
        """On every replica, and again after each restart."""
        if calls:
            task = Task(message_for(partial(on_ranks.warm_up, *self._for_ranks([request]), calls)), is_for_all=True)
            self._pool.submit(task).future.result()
            self._pool.repeat_after_restarts(task)

    def compare(self, request: Request) -> comparison.Comparison:
        """One rank's result with the divided one. The model must have been loaded undivided."""
        return self._pool.run_on_all(partial(comparison.compare, *self._for_ranks([request])))

    def recipe(self, settings: Settings) -> Recipe:
        if self._recorded_restarts != self.restarts:  # New ranks have read the files as they are now.
            self.recorder, self._recorded_restarts = Recorder(self.spec), self.restarts
            self._recipes.clear()
        if (recipe := self._recipes.get(settings)) is None:
            recipe = self._recipes[settings] = self.recorder.recipe(self.call_for(settings))
        return recipe

    def record(self, request: Request) -> dict[str, Any]:
        return (
            self.recipe(request.settings).record(request.prompt, request.negative_prompt, request.seed) | self.context
        )

    @property
    def context(self) -> dict[str, Any]:
        """What every record of this run has."""
        return {"format": FORMAT, "layout": asdict(self.degrees), "versions": versions()}

    def _for_ranks(self, requests: Sequence[Request]) -> tuple[Call, list[Text]]:
        call = self.call_for(requests[0].settings)
        negatives = [
            call.negative_prompt if item.negative_prompt is None else item.negative_prompt for item in requests
        ]
        return call, [
            Text(item.prompt, negative, item.seed) for item, negative in zip(requests, negatives, strict=True)
        ]


def _one_for_each_kind_of_negative_prompt(requests: Sequence[Request]) -> Iterable[Request]:
    """The first with none, with a blank one, and with text."""
    texts = ((request.negative_prompt, request) for request in reversed(requests))
    return {None if text is None else bool(text.strip()): request for text, request in texts}.values()
