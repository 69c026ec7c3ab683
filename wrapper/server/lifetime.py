"""The server from its first answer to its last. It listens before torch is imported, so that /health answers."""

import asyncio
import socket
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from ..cli.screen import say
from ..errors import UsageError
from .app import create_app
from .service import Service
from .shelf import Shelf

if TYPE_CHECKING:
    from .engine import Engine

_LAST_ANSWERS_SECONDS = 10  # for clients that are still reading when all work is done


class _Server(uvicorn.Server):
    service: Service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets the requests that it has end, and clients ask for their videos. A second does not."""
        if self.service.is_draining:
            self.should_exit = self.force_exit = True
        self.service.is_draining = True


async def serve(options: Namespace, api_key: str | None, start_engine: Callable[[], "Engine"]) -> None:
    service = Service(options)
    shelf = Shelf(Path(options.output_directory, "videos"), options.keep_videos)
    config = uvicorn.Config(
        create_app(service, shelf, api_key),
        log_level="info" if options.verbose else "warning",
        lifespan="off",
        timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
    )
    server = _Server(config)
    server.service = service
    answering = asyncio.create_task(server.serve([_listener(options)]))
    starting = asyncio.ensure_future(asyncio.to_thread(start_engine))
    keeping = asyncio.create_task(_keep(service, starting))
    try:
        while not (answering.done() or keeping.done() or (service.is_draining and not service.jobs)):
            shelf.remove_expired()
            await asyncio.wait([answering, keeping], timeout=0.5, return_when=asyncio.FIRST_COMPLETED)
        if keeping.done():
            keeping.result()
    finally:
        server.should_exit = True
        for task in (keeping, *service.jobs):
            task.cancel()
        await answering
        (await starting).pool.close()


async def _keep(service: Service, starting: asyncio.Future["Engine"]) -> None:
    """It ends only with the error of a first start that has failed."""
    engine = await asyncio.shield(starting)
    await engine.loaded()
    service.engine = engine
    host = f"[{service.options.host}]" if ":" in service.options.host else service.options.host
    say(f"Ready at http://{host}:{service.options.port}/v1")
    await engine.keep_trying()


def _listener(options: Namespace) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Give another --port or --host.") from None
