"""The server from its first answer to its last. It listens before torch is imported, so that /health answers."""

import asyncio
import signal
import socket
from pathlib import Path
from types import FrameType

import uvicorn

from ..errors import UsageError
from ..processes import stop_signals
from ..screen import say
from .app import create_app
from .config import ServerConfig
from .service import Service
from .video_store import VideoStore

_LAST_ANSWERS_SECONDS = 10  # for clients that are still reading when all work is done


class _Server(uvicorn.Server):
    service: Service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets the requests that it has end, and clients ask for their videos. A second does not."""
        if self.service.is_draining:
            self.should_exit = self.force_exit = True
        self.service.is_draining = True


async def serve(service: Service, output_directory: Path) -> None:
    listener = _listener(service.config)
    store = VideoStore(output_directory / "videos", service.config.keep_videos)
    config = uvicorn.Config(
        create_app(service, store),
        log_level="info" if service.engine_config.verbose else "warning",
        lifespan="off",
        timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
    )
    server = _Server(config)
    server.service = service
    if signal.SIGHUP in stop_signals():  # uvicorn takes the others. A shell may send this one twice.
        signal.signal(signal.SIGHUP, lambda *_: setattr(service, "is_draining", True))
    answering = asyncio.create_task(server.serve([listener]))
    starting = asyncio.ensure_future(asyncio.to_thread(service.start))
    keeping = asyncio.create_task(_keep(service, starting))
    try:
        while not (answering.done() or keeping.done()):
            if service.is_draining and not (service.jobs or store.expects_a_client()):
                break
            store.remove_expired()
            await asyncio.wait([answering, keeping], timeout=0.5, return_when=asyncio.FIRST_COMPLETED)
        if keeping.done():
            keeping.result()
    finally:
        server.should_exit = True
        for task in (keeping, *service.jobs):
            task.cancel()
        await answering
        await starting
        service.engine.close()


async def _keep(service: Service, starting: asyncio.Future[None]) -> None:
    """It ends only with the error of a first start that has failed."""
    await asyncio.shield(starting)
    await asyncio.to_thread(service.load)
    host = f"[{service.config.host}]" if ":" in service.config.host else service.config.host
    say(f"Ready at http://{host}:{service.config.port}/v1")
    await service.keep_trying()


def _listener(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Give another --port or --host.") from None
