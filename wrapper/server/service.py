"""The server's state: whether it can take a request, and how many it has. Nothing here needs torch."""

import asyncio
from argparse import Namespace
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from .refusals import Refusal

if TYPE_CHECKING:
    from .engine import Engine

_Value = TypeVar("_Value")
_RETRY_SECONDS = 5


class Service:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.engine: Engine | None = None  # until the ranks have loaded for the first time
        self.is_draining = False
        self.jobs: set[asyncio.Task[Any]] = set()  # one for each request that is being read, waiting or running

    @property
    def status(self) -> str:
        if self.is_draining:
            return "draining"
        if self.engine is None:
            return "loading"
        return "ready" if self.engine.pool.is_ready else "restarting"

    def admit(self, work: Callable[["Engine"], Coroutine[Any, Any, _Value]]) -> asyncio.Task[_Value]:
        """A request has its place before its body is read, so that memory is bounded too."""
        if self.engine is None or self.is_draining:
            raise Refusal(503, f"The server is {self.status}.", self.status, retry_after=_RETRY_SECONDS)
        if len(self.jobs) >= self.options.max_queue + self.engine.degrees.data_parallel_degree:
            raise Refusal(429, "The queue is full. Try again later.", "queue_full", retry_after=_RETRY_SECONDS)
        job = asyncio.create_task(work(self.engine))
        self.jobs.add(job)
        job.add_done_callback(self.jobs.discard)
        return job


async def first_of(news: asyncio.Future[_Value], job: asyncio.Task[Any]) -> _Value:
    """What a job makes known along its way, or else the error with which it ends."""
    await asyncio.wait([news, job], return_when=asyncio.FIRST_COMPLETED)
    if not news.done():
        news.cancel()
        if job.cancelled():
            raise Refusal(499, "The request was cancelled.", "cancelled")
        job.result()
    return news.result()
