"""The model behind the routes: it checks a request, has the pool make it, and encodes the result."""

import asyncio
import logging
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..cli.advice import is_out_of_memory
from ..cli.media import Result, encode, first_frame
from ..cli.prompts import Prompt
from ..cli.starting import announce, examine
from ..errors import RankError, StateError
from ..pool.dispatcher import Dispatcher
from ..pool.launch import Nodes
from ..pool.tasks import Task, message_for
from . import on_ranks
from .fields import Fields
from .orders import Order, orders_for
from .refusals import Refusal, invalid

_logger = logging.getLogger("wrapper")
_RETRY_SECONDS = 5


class Engine:
    def __init__(self, options: Namespace, ranks: int, nodes: Nodes | None) -> None:
        example = Prompt("", (options.negative_prompt or [None])[0], 0)
        self._outline, _, self.degrees = examine(options, [example], ranks)
        announce(options, self.degrees)
        settings = {"timeout": options.timeout, "exchange": options.exchange}
        self.pool = Dispatcher(self.degrees, settings, partial(on_ranks.load, options), nodes)

    async def loaded(self) -> None:
        await asyncio.wrap_future(self.pool.when_ready().future)

    async def keep_trying(self) -> None:
        """After a restart has failed, the pool waits for a task. An unhealthy server would be sent none."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if not self.pool.is_ready:
                try:
                    await self.loaded()
                except Exception as error:
                    _logger.warning("The ranks could not start: %s", error)

    async def orders(self, fields: Fields, count: int = 1) -> list[Order]:
        return await asyncio.to_thread(orders_for, fields, count, self._outline, self.degrees)

    async def make(self, order: Order, on_event: Callable[[Any], None], previews: int = 0) -> Result:
        """Cancelling it stops the ranks at their next step. `on_event` gets each step and preview, on this loop."""
        loop = asyncio.get_running_loop()

        def hand_over(event: object) -> None:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(on_event, event)

        task = Task(message_for(partial(on_ranks.make, order.prompt, previews)), on_event=hand_over)
        try:
            return await asyncio.wrap_future(self.pool.submit(task).future)
        except Exception as error:
            raise _refusal_for(error) from None
        finally:
            self.pool.cancel(task)

    async def encode(self, result: Result, record: dict[str, Any], kind: str = "png", quality: int = 100) -> bytes:
        """Here, and not on a rank, which can then begin the next result."""
        return (await asyncio.to_thread(encode, result, record, kind, quality))[0]

    async def thumbnail(self, video: str) -> bytes:
        return await self.encode(await asyncio.to_thread(first_frame, video), {}, "webp", 80)


def _refusal_for(error: Exception) -> Refusal:
    if is_out_of_memory(error):
        return Refusal(500, "The ranks ran out of memory. Ask for a smaller size, or fewer frames.", "out_of_memory")
    if isinstance(error, ValueError):  # As a pipeline refuses its arguments.
        return invalid(str(error))
    _logger.warning("A request has failed: %s", error, exc_info=None if isinstance(error, RankError) else error)
    code = "rank_failed" if isinstance(error, RankError | StateError) else "generation_failed"
    return Refusal(500, f"{type(error).__name__}: {error}", code)
