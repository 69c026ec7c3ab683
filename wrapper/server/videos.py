"""Video jobs: a request is answered at once, and the client asks again until it is done."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from ..errors import UsageError
from .fields import VideoFields, read_fields
from .refusals import Refusal, invalid
from .service import Service, first_of
from .shelf import Shelf, Video

if TYPE_CHECKING:
    from .engine import Engine
    from .orders import Order


def video_routes(service: Service, shelf: Shelf) -> APIRouter:
    router, jobs = APIRouter(prefix="/v1/videos"), dict[str, asyncio.Task[None]]()

    @router.post("")
    async def create(request: Request) -> Video:
        async def work(engine: "Engine") -> None:
            (order,) = await engine.orders(await read_fields(request, VideoFields))
            video = shelf.add(service.options.model, order.prompt.prompt, order.size, order.seconds)
            jobs[video["id"]] = job
            job.add_done_callback(lambda _: jobs.pop(video["id"]))
            accepted.set_result(dict(video))
            await _make(engine, order, video, shelf)

        accepted: asyncio.Future[Video] = asyncio.get_running_loop().create_future()
        job = service.admit(work)
        return await first_of(accepted, job)

    @router.get("")
    async def list_all(
        after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20, order: Literal["asc", "desc"] = "desc"
    ) -> dict[str, Any]:
        videos = shelf.all()[:: 1 if order == "asc" else -1]
        # By its name and not its place, because it may have been deleted since.
        rest = [item for item in videos if not after or (item["id"] > after if order == "asc" else item["id"] < after)]
        names = [item["id"] for item in rest[:limit]] or [None]
        ends = {"first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": rest[:limit], "has_more": len(rest) > limit, **ends}

    @router.get("/{name}")
    async def retrieve(name: str) -> Video:
        return shelf.get(name)

    @router.delete("/{name}")
    async def delete(name: str) -> dict[str, Any]:
        shelf.remove(shelf.get(name))
        if name in jobs:
            jobs[name].cancel()
        return {"id": name, "object": "video.deleted", "deleted": True}

    @router.get("/{name}/content")
    async def content(name: str, variant: Literal["video", "thumbnail"] = "video") -> Response:
        video = shelf.get(name)
        if video["status"] != "completed":
            raise invalid(f"This video's status is {video['status']}, so it has no content.", "video_id")
        if variant == "video":
            return FileResponse(shelf.path_of(video), media_type="video/mp4")
        if service.engine is None:
            raise Refusal(503, "The server is loading.", "loading", retry_after=5)
        return Response(await service.engine.thumbnail(str(shelf.path_of(video))), media_type="image/webp")

    return router


async def _make(engine: "Engine", order: "Order", video: Video, shelf: Shelf) -> None:
    def on_step(step: Any) -> None:
        if video["expires_at"] is None:
            video.update(status="in_progress", progress=100 * step.done // (step.total + 1))

    try:
        result = await engine.make(order, on_step)
        frames, height, width = result.pixels.shape[:3]
        shelf.complete(video, await engine.encode(result, order.record), f"{width}x{height}", frames / result.fps)
    except Exception as error:
        with suppress(UsageError):  # With a full disk, at least this server knows.
            shelf.fail(video, error.code if isinstance(error, Refusal) else "server_error", str(error))
