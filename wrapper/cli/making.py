"""Keeping the engine's replicas busy with a run's requests, while other commands may work in the same folder."""

import itertools
import json
import os
import queue
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from ..engine.recording import context_of
from ..engine.request import Request
from ..errors import RankError, RankTimeoutError, StateError, UsageError
from ..pool.tasks import Progress, Task
from ..results.folder import Folder, claiming, key, write_whole
from ..results.long_videos import Handover, LongVideo, Window
from ..results.page import write_page
from ..results.previews import Preview
from ..results.result import Result, encode
from ..results.stages import Stages, in_words, medians
from ..screen import say
from .batch import Batch
from .progress import Bar
from .requests import place_of
from .resuming import Ledger
from .showing import Showing

if TYPE_CHECKING:
    from ..engine.engine import Engine

_CALLS_FOR_A_REPLICA = 2  # One runs while the one before it is encoded and saved.
_FORESEEN = 256  # requests, among which the next prompts are looked for
_MOST_FIRST_FAILURES = 20  # before any result, after which the cause is taken to be the flags
_News = queue.SimpleQueue[Progress | Preview | Window | None]


class Making:
    """A request is known by its place in `requests`."""

    def __init__(
        self, engine: "Engine", batch: Batch, requests: Sequence[Request], ledger: Ledger, folder: Folder
    ) -> None:
        self._engine, self._batch, self._requests, self._ledger, self._folder = engine, batch, requests, ledger, folder
        self._batch_size = batch.batch_size or 1
        self._waiting: deque[int] = deque()
        self._taken: list[int] = []  # by another command
        self._alone: set[int] = set()  # whose batch has failed
        self._failures: dict[int, str] = {}  # where each came from
        self._skipped_steps: list[tuple[int, int]] = []
        self._dealing = threading.Lock()  # Calls are queued in the order of `_waiting`.
        self._timings: dict[str, Sequence[float]] = {}  # the seconds of each call, by the result's name
        self._stages: dict[str, Stages] = {}
        self._places: dict[str, int] = {}
        self._began_at, self._showing = time.time(), Showing(folder)

    def run(self, places: list[int], threads: Executor) -> None:
        """What another command is making is left to it, unless it has died by the end."""
        deadline, self._count = None, len(places)
        with closing(Bar(len(places))) as self._bar, closing(self._showing), self._engine.advising(self._batch_size):
            self._engine.warm_up(self._requests[places[0]], self._batch.warmup_calls or 0)
            while places := self._make_free(places, threads):
                deadline = deadline or time.monotonic() + self._engine.config.timeout
                if time.monotonic() > deadline:
                    say(f"Note: Another command is still at work on {len(places):,} of the results.")
                    break
                time.sleep(0.2)
        if self._failures:
            named = "; ".join([self._failures[place] for place in sorted(self._failures)][:3])
            raise UsageError(
                f"{len(self._failures):,} of {self._count:,} failed, and the rest are made. "
                f"The causes are above, from: {named}."
            )

    def write_timings(self) -> str:
        """Returns a line that sums them up. The page learns from this file which run has made what, and where."""
        if not (names := sorted(self._timings, key=self._places.__getitem__)):
            return "Another command has made them all."
        median = statistics.median(seconds for name in names for seconds in self._timings[name])
        stages = medians(self._stages[name] for name in names)
        summary = {
            **{"median_seconds": median, "seconds": {name: self._timings[name] for name in names}},
            **{"median_stages": stages, "stages": {name: self._stages[name] for name in names}},
            **{"began_at": self._began_at, "working_directory": os.getcwd(), **context_of(self._engine.degrees)},
        }
        path = self._folder.write_new("timings", json.dumps(summary, indent=1).encode(), ".json")
        skipped, steps = map(sum, zip(*self._skipped_steps, strict=True))
        cache = f" The cache skipped blocks in {skipped:,} of {steps:,} forwards." if steps else ""
        times = f"The median call took {median:.2f} s ({in_words(stages)}); {path} has them all."
        return f"Made {len(names):,}.{cache} {times}"

    def leave_unfinished(self) -> None:
        with suppress(UsageError):  # The disk may be what has failed.
            self._folder.check_is_in_place()
            if self._timings:
                say(self.write_timings())
            if self._timings or self._showing.has_written:
                write_page(self._folder)

    def _make_free(self, places: list[int], threads: Executor) -> list[int]:
        """Returns those that another command has claimed."""
        replicas = self._engine.degrees.data_parallel_degree
        self._waiting = deque(self._side_by_side(places, replicas) if self._batch_size == 1 else places)
        self._taken = []
        workers = {threads.submit(self._work) for _ in range(_CALLS_FOR_A_REPLICA * replicas)}
        while workers:
            ended, workers = wait(workers, 1, FIRST_EXCEPTION)
            for worker in ended:
                worker.result()
            # A replica of one rank has no partner to notice that it has stopped.
            is_last = replicas > 1 and not self._waiting and 0 < len(workers) < replicas
            if is_last and time.monotonic() - self._bar.last_news > self._engine.config.timeout:
                raise RankTimeoutError("A replica has stopped. Run the same command again to make the rest.")
        return self._taken

    def _side_by_side(self, places: list[int], replicas: int) -> Iterator[int]:
        """The seeds of as many prompts as there are replicas, in turn, so that each prompt is encoded on only one."""
        runs = (list(run) for _, run in itertools.groupby(places, lambda place: self._requests[place].prompt))
        while together := list(itertools.islice(runs, replicas)):
            yield from (place for turn in itertools.zip_longest(*together) for place in turn if place is not None)

    def _work(self) -> None:
        while True:
            with ExitStack() as claims:
                with self._dealing:
                    if not (places := self._next_call(claims)):
                        return
                    requests = [self._requests[place] for place in places]
                    video, news = self._long_video(requests[0], claims), _News()
                    task = self._engine.submit(
                        requests,
                        news.put,
                        previews="now and then",
                        iterations=self._batch.num_iterations,
                        topic=requests[0].prompt,
                        later=self._later_prompts(requests[0]),
                        handover=self._resumed(requests[0], video) if video else None,
                    )
                try:
                    self._follow(places, task, news, video)
                    with self._engine.advising(self._batch_size):
                        results = task.future.result()
                    if video is not None:
                        self._check_is_as_planned(requests[0], results[0])
                except Exception as error:
                    self._engine.cancel(task)
                    self._note_failure(places, error)
                    continue
                finally:
                    self._showing.after_call(places[0])
                each, stages = len(results) // len(places), self._engine.stages_of(task)
                for number, place in enumerate(places):
                    self._save(place, results[number * each : (number + 1) * each], stages, video)
                self._bar.after_results(places[0], len(places))

    def _follow(self, places: list[int], task: Task, news: _News, video: LongVideo | None) -> None:
        """A call's events, until it has ended."""
        task.future.add_done_callback(lambda _: news.put(None))
        while (event := news.get()) is not None:
            if isinstance(event, Preview):
                self._showing.after_preview(places[0], event)
            elif isinstance(event, Window):
                assert video is not None
                self._check_is_as_planned(self._requests[places[0]], event.result)
                self._folder.check_is_in_place()
                video.add(event)
            else:
                self._bar.after_step(places[0], len(places), event)

    def _long_video(self, request: Request, claims: ExitStack) -> LongVideo | None:
        if not (settings := request.settings).has_windows:
            return None
        folder = self._folder.path / f"{key(request.name, self._ledger.fingerprint(request))}.unfinished"
        video = LongVideo(folder, settings.window_count, settings.continued_clip)
        claims.callback(video.remove_if_empty)
        return video

    def _resumed(self, request: Request, video: LongVideo) -> Handover | None:
        if (handover := video.handover()) is not None:
            count = request.settings.window_count
            say(f"{place_of(request, self._batch)} goes on at window {handover.windows + 1} of {count}.")
        return handover

    def _check_is_as_planned(self, request: Request, window: Result) -> None:
        """A video must not join windows of different weights or inputs."""
        assert window.recipe is not None
        if self._ledger.fingerprint_as_made(request, window.recipe) != self._ledger.fingerprint(request):
            raise UsageError("An input or a LoRA has changed since this run began. Run the command again.")

    def _later_prompts(self, request: Request) -> list[list[str]]:
        """Of the next calls with this one's settings, as far as they can be foreseen."""
        later = (self._requests[place] for place in itertools.islice(self._waiting, _FORESEEN))
        prompts = [item.prompt for item in itertools.takewhile(lambda item: item.settings is request.settings, later)]
        return [prompts[start : start + self._batch_size] for start in range(0, len(prompts), self._batch_size)]

    def _note_failure(self, places: list[int], error: Exception) -> None:
        """The run goes on, unless the ranks cannot, or nothing has worked so far."""
        is_hopeless = not self._timings and len(self._failures) + len(places) >= min(self._count, _MOST_FIRST_FAILURES)
        if not self._engine.is_ready or isinstance(error, RankError | StateError) or (is_hopeless and len(places) == 1):
            raise error
        with self._dealing:
            if len(places) > 1:  # One of them may be the cause.
                self._alone.update(places)
                self._waiting.extendleft(reversed(places))
                self._bar.after_results(places[0], 0)
                return
            self._failures[places[0]] = place_of(self._requests[places[0]], self._batch)
        say(f"Failed: {self._failures[places[0]]}: {error}")
        self._bar.after_results(places[0], 1)

    def _next_call(self, claims: ExitStack) -> list[int]:
        """The next neighbours that can share a call, and that are still to be made. `claims` gets theirs."""
        places: list[int] = []
        self._folder.check_is_in_place()
        while self._waiting and self._fits(places, self._waiting[0]):
            place = self._waiting.popleft()
            request = self._requests[place]
            own = key(request.name, self._ledger.fingerprint(request))
            with ExitStack() as claim:
                if not claim.enter_context(claiming(self._folder.path, own)):
                    self._taken.append(place)
                elif self._folder.has(self._stem(place)) or own in self._folder.finished():
                    self._bar.after_results(place, 1)
                else:
                    claims.enter_context(claim.pop_all())
                    places.append(place)
        return places

    def _fits(self, places: list[int], place: int) -> bool:
        if not places:
            return True
        first, other = self._requests[places[0]], self._requests[place]
        is_alike = first.settings is other.settings and (first.negative_prompt is None) == (
            other.negative_prompt is None
        )
        may_share = first.settings.may_share_a_call and not self._alone & {places[0], place}
        return len(places) < self._batch_size and is_alike and may_share

    def _save(self, place: int, results: Sequence[Result], stages: Stages, video: LongVideo | None) -> None:
        """The first of a request's results marks it as finished, so it is written last."""
        request, recipe = self._requests[place], results[0].recipe
        assert recipe is not None
        stem = self._stem(place, self._ledger.fingerprint_as_made(request, recipe))
        record = results[0].record(request.prompt, request.negative_prompt, request.seed)
        self._folder.check_is_in_place()
        start = time.perf_counter()
        if self._requests[place].settings.lossless_frames and results[0].pixels.ndim == 4:
            for number, frame in enumerate(video.frames(results[0]) if video else results[0].pixels, 1):
                write_whole(Folder(self._folder.path / stem).path / f"{number:05}.png", encode(Result(frame), {})[0])
        if video is not None:
            self._folder.write_new(stem, partial(video.write, results[0], json.dumps(record)), ".mp4")
            video.remove()
        elif not self._folder.has(stem):  # With a file that has changed, it may be a result that is there already.
            for number, result in reversed(list(enumerate(results))):
                self._folder.write_new(f"{stem}.{number + 1}" if number else stem, *encode(result, record))
        self._places[stem], self._stages[stem] = place, {**stages, "file": time.perf_counter() - start}
        self._skipped_steps.append(results[0].skipped_steps)
        self._timings[stem] = results[0].seconds

    def _stem(self, place: int, fingerprint: str = "") -> str:
        request = self._requests[place]
        return f"{request.name or f'{place + 1:06}'}-{fingerprint or self._ledger.fingerprint(request)}"
