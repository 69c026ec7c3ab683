"""The engine: it checks requests, loads the model on its ranks, and queues, runs and cancels calls."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..costs import Hardware
from ..degrees import Degrees, Workload, why_idle
from ..errors import UsageError, WrapperError
from ..inputs.files import digest_of
from ..loading.loras import Loras
from ..pool.dispatcher import Dispatcher
from ..pool.tasks import Task, message_for
from ..results.long_videos import Handover
from ..results.previews import Pace
from ..results.records import Recipe
from . import checks, comparison, on_ranks
from .advice import advising
from .calls import PipelineCall, call_for
from .config import EngineConfig
from .layouts import Choice, Layouts
from .pipeline_spec import PipelineSpec
from .preparing import Start
from .prompt_lengths import PromptLengths
from .recording import content_now, recipe_of
from .request import Request, RequestError, Settings

_LOOK_AHEAD = 16  # calls whose prompts are encoded together


class Engine:
    """`start_engine` makes one. Call `choose_layout` and `load`, and then `submit` from any thread."""

    degrees: Degrees
    spec: PipelineSpec  # unless a pool's function loads the pipeline

    def __init__(self, config: EngineConfig, dispatcher: Dispatcher, rank_count: int) -> None:
        self.config, self.dispatcher, self._rank_count = config, dispatcher, rank_count
        self._commits, self._shares = config.commits(), config.shares or None
        self._hardware: Hardware | None = None  # once it has been measured
        self._calls: WeakKeyDictionary[Settings, PipelineCall] = WeakKeyDictionary()
        self._checked_loras: set[str] = set()
        # Each file is looked at once, so that a run's fingerprints do not change while it plans.
        self._content_of = functools.cache(lambda source: content_now(source, self._commits.get(source)))
        self._digest_of = functools.cache(digest_of)
        if config.loader is None:
            self.spec = PipelineSpec(config, self._commits)
            checks.check_config(self.spec)
            self._lengths = PromptLengths(self.spec)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Ranks that another process has started end with the same error."""
        reason = "" if error is None else str(error) or type(error).__name__
        self.dispatcher.close(reason, hurry=not isinstance(error, Exception | None))

    def close(self) -> None:
        self.dispatcher.close()

    @property
    def is_ready(self) -> bool:
        return self.dispatcher.is_ready

    @property
    def restarts(self) -> int:
        return self.dispatcher.restarts

    def when_ready(self) -> Future[None]:
        """It fails with the reason if the ranks cannot start again."""
        return self.dispatcher.when_ready().future

    def call_for(self, settings: Settings) -> PipelineCall:
        if (call := self._calls.get(settings)) is None:
            call = self._calls[settings] = call_for(self.spec, settings)
        return call

    def check(self, requests: Iterable[Request], are_whole: bool = True) -> list[str]:
        """Raise for the first that cannot be made as it stands. Returns a notice for each flag that has no effect.

        A server's flags are not whole, since each request brings its inputs.
        """
        groups: dict[Settings, list[Request]] = defaultdict(list)
        for request in requests:
            groups[request.settings].append(request)
        notices: dict[str, None] = {}
        for settings, alike in groups.items():
            request = alike[0]
            try:
                checks.check_call(self.spec, call := self.call_for(settings))
                if are_whole:
                    checks.check_nothing_is_lacking(self.spec, call)
                for request in _one_for_each_kind_of_negative_prompt(alike):
                    checks.check_guidance(self.spec, call, request.negative_prompt)
                    notices |= dict.fromkeys(
                        checks.notices_for_call(self.spec, settings, call, request.negative_prompt)
                    )
                self._check_loras(call)
            except WrapperError as cause:
                own = RequestError(*cause.args, setting=cause.setting, mentions=cause.mentions)
                error = cause if isinstance(cause, RequestError) else own
                error.request, error.fault = request, cause.fault
                raise error from None
            self._lengths.check(call, alike)
        return list(notices)

    def choose_layout(
        self, example: Request, count: int, must_divide: bool = False, may_batch: bool = False
    ) -> list[str]:
        """For `count` requests like this one. Returns the notices."""
        config, layouts = self.config, self._layouts(example, count)
        self.degrees, notices = config.degrees or Degrees(), list[str]()
        if config.degrees is None and not self._replays_the_record(notices) and self._rank_count > 1:
            hardware = self._hardware = self.dispatcher.measure_hardware(config.timeout)
            must_divide |= checks.needs_several_ranks(config)
            self.degrees = layouts.best(hardware, must_divide=must_divide, may_batch=may_batch).degrees
            notices += filter(None, [why_idle(layouts.workload, self.degrees, hardware)])
        checks.check_layout(self.spec, self.degrees)
        return [*notices, *checks.notices_for_layout(self.spec, self.degrees)]

    def choose_layout_for(self, workload: Workload | None) -> list[str]:
        """For a pool that is given one, or whose pipeline only its function knows."""
        self.degrees = self.config.degrees or Degrees(self._rank_count)
        if workload is None or self.config.degrees or self._shares or self._rank_count == 1:
            return []
        hardware = self._hardware = self.dispatcher.measure_hardware(self.config.timeout)
        self.degrees = workload.best_layout(hardware)
        return list(filter(None, [why_idle(workload, self.degrees, hardware)]))

    @property
    def layout_in_words(self) -> str:
        is_chosen = self._hardware is not None and self.config.degrees is None
        return f"Layout: {self.degrees}{' (chosen; `dit-wrapper plan` lists the others)' if is_chosen else ''}"

    def load(
        self, example: Request, lasting_loras: Sequence[str] = (), divide: bool = True, is_command: bool = True
    ) -> None:
        """Wait until the ranks can make requests. They load the pipeline for this one, and derive any other."""
        config, start = self.config, Start(self._commits, may_reload=self.dispatcher.may_restart, divides=divide)
        if config.loader is None:
            call = self.call_for(
                replace(example.settings, lora=(*example.settings.lora, *lasting_loras), lora_scale=())
            )
            own = call.settings
            start = replace(
                start,
                commits={**self._commits, **call.commits},
                pipeline_class=call.pipeline_class,
                loras=own.lora,
                # A pool's calls may all be smaller than the model's default one.
                demand=self.spec.demand(call.whole(example.negative_prompt)) if is_command else start.demand,
                schedule={
                    "chosen": own.scheduler,
                    "settings": own.scheduler_config,
                    "shift": own.flow_shift,
                    "sigmas": own.sigmas,
                },
            )
            self.spec.checkpoint.digests()  # They are remembered, so that each replica need not read the files.
        options = {"timeout": config.timeout, "exchange": config.exchange, "shares": self._shares}
        speeds = self._hardware.speeds if self._hardware else ()
        self._hardware = self.dispatcher.set_up(
            self.degrees, options, partial(on_ranks.load, config, start, is_command), speeds
        )

    def batch_size(self, example: Request, count: int) -> int:
        """For `count` requests like this one, once the model is loaded. It is 1 unless the cards wait for weights."""
        if self._hardware is None or count == 1 or not example.settings.may_share_a_call:
            return 1
        return self._layouts(example, count).best(self._hardware, self.degrees, may_batch=True).batch

    def advice(self, example: Request, count: int, batch_size: int) -> str:
        """Once the model is loaded: the flags that would make these requests much faster, if there are any."""
        if self._hardware is None:
            return ""
        return self._layouts(example, count).advice(Choice(self.degrees, batch_size), self._hardware)

    def why_too_large(self, example: Request, changes: Mapping[str, int]) -> str:
        """Once the model is loaded: the error that a call with these other arguments would get, if any."""
        layouts = self.spec.layouts(self.call_for(example.settings).whole(example.negative_prompt) | dict(changes), 1)
        try:
            _ = self._hardware and layouts.placement(Choice(self.degrees), self._hardware)
        except UsageError as error:
            return str(error)
        return ""

    def advising(self, batch_size: int = 1) -> AbstractContextManager[None]:
        """Turns running out of memory into an error that says which flags to try."""
        return advising(self.config, self.degrees, batch_size)

    def submit(
        self,
        requests: Sequence[Request],
        on_event: Callable[[Any], None],
        previews: Pace = 0,
        iterations: int = 1,
        topic: Hashable = None,
        later: Iterable[Sequence[str]] = (),
        handover: Handover | None = None,
    ) -> Task:
        """Queue one call, for requests with the same settings, on the next replica that is free.

        The task's future gives their `Result`s in order. `on_event` gets each step's `Progress`, each `Preview`, and
        each `Window` before the last. `later` has the prompts of the next calls, and `handover` resumes a long video.
        """
        prompts = [list(own) if len(own) > 1 else own[0] for own in dict.fromkeys(map(tuple, later))][:_LOOK_AHEAD]
        function = partial(
            on_ranks.make,
            *self._for_ranks(requests),
            later_prompts=prompts,
            previews=previews,
            iterations=iterations,
            handover=handover,
        )
        return self.dispatcher.submit(Task(message_for(function), on_event=on_event, topic=topic))

    def cancel(self, task: Task) -> None:
        """A call that has begun stops after its present step."""
        self.dispatcher.cancel(task)

    def stages_of(self, task: Task) -> dict[str, float]:
        """Of one that has ended well, up to the arrival of its pixels."""
        result = task.future.result()[0]
        transfer = max(0, task.ended_at - task.begun_at - sum(result.seconds))
        return {"waiting": task.begun_at - task.made_at, **result.stages, "transfer": transfer}

    def warm_up(self, request: Request, calls: int) -> None:
        """On every replica, and again after each restart."""
        if calls:
            function = partial(on_ranks.make, *self._for_ranks([request]), iterations=calls)
            task = Task(message_for(function), is_for_all=True)
            self.dispatcher.submit(task).future.result()
            self.dispatcher.repeat_after_restarts(task)

    def compare(self, request: Request) -> comparison.Comparison:
        """One rank's result with the divided one. The model must have been loaded undivided."""
        return self.dispatcher.run_on_all(partial(comparison.compare, *self._for_ranks([request])))

    def compare_unquantised(self, request: Request, pixels: Any) -> comparison.QuantisingEffect:
        """The ranks load the model again for it, and keep that one."""
        return self.dispatcher.run_on_all(partial(comparison.against_unquantised, *self._for_ranks([request]), pixels))

    def planned_recipe(self, settings: Settings) -> Recipe:
        """With each file as this engine first saw it. A result has the recipe of what the ranks read."""
        return recipe_of(self.config, self.call_for(settings), self._content_of, self._digest_of)

    def _layouts(self, example: Request, count: int) -> Layouts:
        return self.spec.layouts(self.call_for(example.settings).whole(example.negative_prompt), count)

    def _replays_the_record(self, notices: list[str]) -> bool:
        """In bf16, another division rounds in another way."""
        if self.config.recorded_layout is None or self._shares:
            return False
        degrees, shares = self.config.recorded_layout
        replicas, left_over = divmod(self._rank_count, degrees.replica_ranks)
        if left_over:
            notices.append(
                f"The record's result had {replace(degrees, data_parallel_degree=1)}, which {self._rank_count} "
                "ranks cannot repeat. This one may differ from it by rounding."
            )
            return False
        self.degrees, self._shares = replace(degrees, data_parallel_degree=replicas), shares
        return True

    def _check_loras(self, call: PipelineCall) -> None:
        """By loading each into a pipeline with no weights."""
        for lora in call.settings.lora:
            if lora not in self._checked_loras:
                self._trial_loras.use([lora], (), call.commits)
                self._trial_loras.unload_all()
                self._checked_loras.add(lora)

    @functools.cached_property
    def _trial_loras(self) -> Loras:
        return Loras(self.spec.new_shell())

    def _for_ranks(self, requests: Sequence[Request]) -> tuple[PipelineCall, list[on_ranks.Text]]:
        call = self.call_for(requests[0].settings)
        return call, [
            on_ranks.Text(prompt, call.negative_prompt if negative is None else negative, seed)
            for prompt, negative, seed, *_ in requests
        ]


def _one_for_each_kind_of_negative_prompt(requests: Sequence[Request]) -> Iterable[Request]:
    """The first with none, with a blank one, and with text."""
    texts = ((request.negative_prompt, request) for request in reversed(requests))
    return {None if text is None else bool(text.strip()): request for text, request in texts}.values()
