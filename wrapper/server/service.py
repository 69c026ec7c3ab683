"""The server's state, and the engine as the event loop sees it. Importing this needs no torch."""

import asyncio
import io
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import Request as HttpRequest
from PIL import Image

from ..devices.out_of_memory import is_out_of_memory
from ..engine.config import EngineConfig
from ..engine.request import NUMBERS, Request
from ..engine.starting import start_engine
from ..errors import RankError, StateError, WrapperError, fault_of
from ..inputs.files import Upload
from ..results.previews import Pace
from ..results.result import Result
from ..results.stages import Stages
from ..screen import announce
from .config import ServerConfig
from .fields import MOST_BODY_BYTES, Fields, read_fields
from .public_names import PublicNames
from .refusals import Refusal, invalid

if TYPE_CHECKING:
    from ..engine.engine import Engine

_Value = TypeVar("_Value")
_Fields = TypeVar("_Fields", bound=Fields)
_RETRY_SECONDS = 5
_SHORT_CALL_STEPS = 2  # one for each of two experts
_logger = logging.getLogger("wrapper")


class Service:
    engine: "Engine"  # from `start` on

    def __init__(
        self,
        config: ServerConfig,
        engine_config: EngineConfig,
        flags: Request,
        seed: int | None,
        warmup_calls: int | None,
        notices: Sequence[str],
    ) -> None:
        """`flags` is the request that the command's flags describe. With no `seed`, one is drawn for each request."""
        self.config, self.flags, self.seed, self._notices = config, flags, seed, notices
        self._warmup_calls = warmup_calls
        self.note_stages: Callable[[Stages], None] = lambda _: None
        numbers = {name: getattr(flags.settings, name) for name in NUMBERS}
        defaults = {**numbers, "negative_prompt": flags.negative_prompt}.items()
        self.engine_config = replace(
            engine_config,
            own_defaults={name: item for name, item in defaults if item is not None},
            expects_any_size=True,
        )
        self.names = PublicNames(engine_config, [*flags.settings.lora, *config.all_loras], flags.settings.inputs)
        self.has_loaded = self.is_draining = False
        self.jobs: set[asyncio.Task[Any]] = set()  # one for each request that is being read, waiting or running
        self._arriving: dict[object, int] = {}  # the bytes that those which are being read have so far
        self._queued: set[object] = set()  # the others

    @property
    def status(self) -> str:
        if self.is_draining:
            return "draining"
        if not self.has_loaded:
            return "loading"
        return "ready" if self.engine.is_ready else "restarting"

    def start(self) -> None:
        """On a thread. Afterwards the engine must be closed."""
        self.engine = start_engine(self.engine_config, may_restart=True)

    def load(self) -> None:
        """On a thread. Closing the engine ends it."""
        engine, loras = self.engine, self.config.all_loras
        # With a text, it also loads the tokenizers.
        notices = [*self._notices, *engine.check([self.flags._replace(prompt="a")], are_whole=False)]
        for each in self.config.named_loras.values():
            settings = replace(self.flags.settings, lora=each, lora_scale=())
            engine.check([self.flags._replace(settings=settings)], are_whole=False)
        notices += engine.choose_layout(self.flags, 1)
        announce(engine.layout_in_words, notices)
        with engine.advising():
            engine.load(self.flags, loras)
        side = math.isqrt(self.config.max_pixels)
        frames = {"num_frames": self.config.max_frames} if engine.spec.makes_video else {}
        if reason := engine.why_too_large(self.flags, {"height": side, "width": side, **frames}):
            announce("", [f"The largest request that is allowed would be refused. {reason}"])
        self._warm_up()
        self.has_loaded = True

    def _warm_up(self) -> None:
        """The first call chooses kernels, compiles, and brings the weights to the cards."""
        settings, spec = self.flags.settings, self.engine.spec
        if self._warmup_calls is None:
            settings = replace(settings, num_inference_steps=_SHORT_CALL_STEPS, windows=1, window_prompts=())
        Image.new("RGB", (settings.width or 512, settings.height or 512), "grey").save(file := io.BytesIO(), "png")
        # A pipeline that names these may make nothing without them. A modular one names all that its blocks could take.
        wanted = () if spec.is_modular else {"image", "mask_image", "control_image"} & spec.defaults(()).keys()
        pictures = dict.fromkeys(() if settings.continued_clip else wanted, (Upload.of(file.getvalue(), ".png"),))
        settings = replace(settings, inputs={**pictures, **settings.inputs})
        try:
            calls = 1 if self._warmup_calls is None else self._warmup_calls
            self.engine.warm_up(self.flags._replace(prompt="a picture", settings=settings), calls)
        except StateError:  # The server is ending.
            raise
        except Exception as error:
            _logger.warning("The warm-up has failed, so the first request will be slower: %s", error)

    async def keep_trying(self) -> None:
        """After a restart has failed, the engine waits for a task. An unhealthy server would be sent none."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if not self.engine.is_ready:
                try:
                    await asyncio.wrap_future(self.engine.when_ready())
                except Exception as error:
                    _logger.warning("The ranks could not start: %s", error)

    def admit(self, work: Callable[[], Coroutine[Any, Any, _Value]]) -> asyncio.Task[_Value]:
        if not self.has_loaded or self.is_draining:
            raise Refusal(503, f"The server is {self.status}.", self.status, retry_after=_RETRY_SECONDS)
        self._check_queue()
        job = asyncio.create_task(work())
        self.jobs.add(job)
        job.add_done_callback(self._forget)
        return job

    async def read(self, request: HttpRequest, kind: type[_Fields]) -> _Fields:
        """For an admitted job. It takes its place in the queue only once its body is here, which may take minutes."""
        job = asyncio.current_task()

        def note_bytes(count: int) -> None:
            self._arriving[job] = count
            if sum(self._arriving.values()) > self._places * MOST_BODY_BYTES:
                raise Refusal(
                    429, "Too much is being uploaded. Try again later.", "queue_full", retry_after=_RETRY_SECONDS
                )

        fields = await read_fields(request, kind, note_bytes)
        self._arriving.pop(job, None)
        self._check_queue()
        self._queued.add(job)
        return fields

    async def make(
        self, requests: Sequence[Request], on_event: Callable[[Any], None], previews: Pace = 0
    ) -> list[Result]:
        """In one call, which cancelling stops at its next step. `on_event` gets its events, on this loop."""
        loop = asyncio.get_running_loop()

        def hand_over(event: object) -> None:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(on_event, event)

        task = self.engine.submit(requests, hand_over, previews)
        try:
            results = await asyncio.wrap_future(task.future)
            each = len(results) // len(requests)
            return [replace(result, stages=self.engine.stages_of(task)) for result in results[::each]]
        except Exception as error:
            raise self.refusal_for(error, requests[0]) from None
        finally:
            self.engine.cancel(task)

    async def finish(
        self, result: Result, request: Request, write: Callable[[dict[str, Any]], _Value]
    ) -> tuple[_Value, Stages]:
        """`write` makes its file from its record, on a thread. Here, so that the ranks can begin the next result."""
        start = time.perf_counter()
        written = await asyncio.to_thread(write, self.names.in_record(result.record(*request[:3])))
        self.note_stages(stages := {**result.stages, "file": time.perf_counter() - start})
        return written, stages

    @property
    def _places(self) -> int:
        return self.config.max_queue + self.engine.degrees.data_parallel_degree

    def _check_queue(self) -> None:
        if len(self._queued) >= self._places:
            raise Refusal(429, "The queue is full. Try again later.", "queue_full", retry_after=_RETRY_SECONDS)

    def _forget(self, job: asyncio.Task[Any]) -> None:
        self.jobs.discard(job)
        self._queued.discard(job)
        self._arriving.pop(job, None)

    def refusal_for(self, error: Exception, request: Request | None = None) -> Refusal:
        """With a `request`, the ranks have raised it."""
        if is_out_of_memory(error):
            return Refusal(
                500, "The ranks ran out of memory. Ask for a smaller size, or fewer frames.", "out_of_memory"
            )
        setting, fault = getattr(error, "setting", None), fault_of(error)
        text = self.names.in_text(
            error.worded(lambda name: f"`{name}`") if isinstance(error, WrapperError) else str(error)
        )
        has_own_scheduler = request is not None and request.settings.scheduler != self.flags.settings.scheduler
        if request is not None and has_own_scheduler and not isinstance(error, WrapperError):
            message = f"The call has failed with {request.settings.scheduler}, which may not suit this model: {text}"
            return invalid(message, "scheduler")
        if fault == "request" and not (request and setting == "lora"):  # The LoRAs' files are the server's own.
            return invalid(text, setting)
        _logger.warning("A request has failed: %s", error, exc_info=None if isinstance(error, WrapperError) else error)
        code = "rank_failed" if isinstance(error, RankError | StateError) else "generation_failed"
        return Refusal(500, f"{type(error).__name__}: {text}", code)


async def first_of(news: asyncio.Future[_Value], job: asyncio.Task[Any]) -> _Value:
    """What a job makes known along its way, or else the error with which it ends."""
    await asyncio.wait([news, job], return_when=asyncio.FIRST_COMPLETED)
    if not news.done():
        news.cancel()
        if job.cancelled():
            raise Refusal(499, "The request was cancelled.", "cancelled")
        job.result()
    return news.result()
