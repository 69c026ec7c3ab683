"""Video jobs: a request is answered at once, and the client asks again until it is done."""

import asyncio
import io
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from PIL.Image import Image

from ..engine import request as engine
from ..errors import UsageError
from ..inputs.videos import as_shown, frames_of
from ..results.folder import Content
from ..results.long_videos import LongVideo, Window
from ..results.previews import Preview
from ..results.result import encode
from ..results.stages import as_server_timing
from ..screen import say
from .fields import VideoFields
from .openapi import request_body
from .refusals import Refusal, invalid, unexpected
from .requests import requests_for
from .service import Service, first_of
from .video_store import Video, VideoStore

_logger = logging.getLogger("wrapper")


def video_routes(service: Service, store: VideoStore) -> APIRouter:
    router, jobs = APIRouter(prefix="/v1/videos"), dict[str, asyncio.Task[None]]()
    previews: dict[str, Preview] = {}  # the newest of each running job

    @router.post("", openapi_extra=request_body(VideoFields))
    async def create(request: Request) -> Video:
        async def work() -> None:
            fields = await service.read(request, VideoFields)
            (wanted,) = await asyncio.to_thread(requests_for, fields, 1, service)
            model = fields.model if fields.model in service.config.named_loras else service.names.model
            video = store.add(model, wanted.prompt, wanted.seed, *_size_and_seconds(service, wanted))
            jobs[video["id"]] = job
            job.add_done_callback(lambda _: jobs.pop(video["id"]))
            accepted.set_result(dict(video))
            _log(video, f"accepted as {request.scope.get('request_id')}")
            try:
                await _make(service, wanted, video, store, partial(previews.__setitem__, video["id"]))
            finally:
                previews.pop(video["id"], None)
                _log(video, video["status"] if video["status"] in ("completed", "failed") else "stopped")

        accepted: asyncio.Future[Video] = asyncio.get_running_loop().create_future()
        job = service.admit(work)
        return await first_of(accepted, job)

    @router.get("")
    async def list_all(
        after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20, order: Literal["asc", "desc"] = "desc"
    ) -> dict[str, Any]:
        videos = store.all()[:: 1 if order == "asc" else -1]
        # By its name and not its place, because it may have been deleted since.
        rest = [item for item in videos if not after or (item["id"] > after if order == "asc" else item["id"] < after)]
        names = [item["id"] for item in rest[:limit]] or [None]
        ends = {"first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": rest[:limit], "has_more": len(rest) > limit, **ends}

    @router.get("/{name}")
    async def retrieve(name: str) -> Video:
        if (video := store.get(name))["status"] == "failed":
            store.note_fetched(video)
        return video

    @router.delete("/{name}")
    async def delete(name: str) -> dict[str, Any]:
        store.remove(store.get(name))
        if name in jobs:
            jobs[name].cancel()
        return {"id": name, "object": "video.deleted", "deleted": True}

    @router.get("/{name}/content")
    async def content(name: str, variant: Literal["video", "thumbnail"] = "video") -> Response:
        video = store.get(name)
        if variant == "thumbnail" and name in previews:
            picture = await asyncio.to_thread(lambda preview: _as_webp(preview.picture()), previews[name])
            return Response(picture, media_type="image/webp", headers={"Cache-Control": "no-store"})
        if video["status"] != "completed":
            raise invalid(f"This video's status is {video['status']}, so it has no content.", "video_id")
        if variant == "video":
            store.note_fetched(video)
            headers = as_server_timing(video["stages"]) if "stages" in video else None
            return FileResponse(store.path_of(video), media_type="video/mp4", headers=headers)
        return Response(await asyncio.to_thread(_thumbnail, str(store.path_of(video))), media_type="image/webp")

    return router


def _log(video: Video, event: str) -> None:
    say(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {video['id']} {event}")


def _size_and_seconds(service: Service, request: engine.Request) -> tuple[str, float]:
    """As far as they are known before the video is made."""
    call = service.engine.call_for(request.settings)
    width, height, frames = map(call.whole().get, ("width", "height", "num_frames"))
    frames = call.windows.length if call.windows else frames or 0
    return f"{width}x{height}" if width and height else "auto", frames / call.fps


async def _make(
    service: Service, request: engine.Request, video: Video, store: VideoStore, keep: Callable[[Preview], None]
) -> None:
    def on_event(event: Any) -> None:
        if has_ended:  # A cancelled call still ends its step.
            return
        if isinstance(event, Preview):
            keep(event)
        elif isinstance(event, Window):
            storing.append(asyncio.create_task(asyncio.to_thread(joined.add, event)))
        else:
            video.update(status="in_progress", progress=100 * event.done // (event.total + 1))

    def write(record: dict[str, Any]) -> Content:
        if windows is None:
            return encode(result, record)[0]
        joined.write(result, json.dumps(record), whole := store.windows_of(video) / "whole.mp4")
        return whole.replace

    has_ended, windows = False, service.engine.call_for(request.settings).windows
    storing: list[asyncio.Task[None]] = []
    try:
        if windows is not None:
            joined = LongVideo(store.windows_of(video), windows.count, request.settings.continued_clip)
        (result,) = await service.make([request], on_event, "now and then")
        await asyncio.gather(*storing)
        frames, height, width = result.pixels.shape[:3]
        content, video["stages"] = await service.finish(result, request, write)
        store.complete(video, content, f"{width}x{height}", (windows.length if windows else frames) / result.fps)
    except Exception as error:
        if not isinstance(error, Refusal):
            _logger.warning("A video has failed: %s", error)
        refusal = error if isinstance(error, Refusal) else unexpected(error)
        with suppress(UsageError):  # With a full disk, at least this server knows.
            store.fail(video, refusal.code, str(refusal))
    finally:
        has_ended = True
        await asyncio.gather(*storing, return_exceptions=True)


def _thumbnail(file: str) -> bytes:
    return _as_webp(as_shown(next(frames_of(file))))


def _as_webp(picture: Image) -> bytes:
    picture.save(file := io.BytesIO(), "webp", quality=80)
    return file.getvalue()
