"""Generations and edits of images, whole or streamed."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from ..engine import request as engine
from ..results.previews import Preview
from ..results.result import Result, encode
from ..results.stages import Stages, as_server_timing
from .fields import EditFields, ImageFields
from .openapi import request_body
from .refusals import Refusal
from .requests import requests_for
from .service import Service, first_of

# Clients insist on it, but nothing here is counted in tokens.
_USAGE = {
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0),
    "input_tokens_details": {"text_tokens": 0, "image_tokens": 0},
}


def image_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/images")

    @router.post("/generations", openapi_extra=request_body(ImageFields))
    async def generate(request: Request) -> Response:
        return await _Answer(service, request, ImageFields, "image_generation").start()

    @router.post("/edits", openapi_extra=request_body(EditFields))
    async def edit(request: Request) -> Response:
        return await _Answer(service, request, EditFields, "image_edit").start()

    return router


class _Answer:
    def __init__(self, service: Service, request: Request, kind: type[ImageFields], topic: str) -> None:
        self.service, self.request, self.kind, self.topic = service, request, kind, topic
        self.response: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        self.events: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.stages: Stages = {}  # of the result that was finished last

    async def start(self) -> Response:
        return await first_of(self.response, self.service.admit(self._work))

    async def _work(self) -> None:
        fields = await self.service.read(self.request, self.kind)
        requests = await asyncio.to_thread(requests_for, fields, fields.n, self.service)
        # Partial images are of one result at a time.
        size = 1 if fields.stream else await asyncio.to_thread(self.service.engine.batch_size, requests[0], fields.n)
        if fields.stream:
            self.response.set_result(StreamingResponse(self._stream(), media_type="text/event-stream"))
        making = [
            asyncio.create_task(self._make(fields, requests[start : start + size]))
            for start in range(0, fields.n, size)
        ]
        everything: asyncio.Future[Any] = asyncio.gather(*making)
        leaving = asyncio.create_task(self._until_the_client_leaves())
        try:
            await asyncio.wait([everything, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not everything.done():
                raise Refusal(499, "The client has left.", "cancelled")
            pictures = [picture for batch in everything.result() for picture in batch]
            if not fields.stream:
                self.response.set_result(_whole_response(pictures, fields, self.stages))
        except Refusal as refusal:
            if not fields.stream:
                raise
            self.events.put_nowait({"type": "error", **refusal.body()})
        finally:
            self.events.put_nowait(None)
            for task in (*making, leaving):
                task.cancel()
            await asyncio.gather(everything, return_exceptions=True)

    async def _make(self, fields: ImageFields, requests: list[engine.Request]) -> list[dict[str, Any]]:
        def encoded(result: Result, record: dict[str, Any]) -> bytes:
            return encode(result, record, fields.output_format, fields.output_compression)[0]

        def described(result: Result, content: bytes, seed: int) -> dict[str, Any]:
            has_alpha = result.pixels.shape[-1] == 4 and fields.output_format != "jpeg"
            return {
                "b64_json": base64.b64encode(content).decode(),
                "seed": seed,
                "size": f"{result.pixels.shape[1]}x{result.pixels.shape[0]}",
                "created_at": int(time.time()),
                "quality": "auto",
                "background": "transparent" if has_alpha else "opaque",
                "output_format": fields.output_format,
            }

        def partial_image(preview: Preview) -> dict[str, Any]:
            return described(result := Result(np.asarray(preview.picture())), encoded(result, {}), requests[0].seed)

        async def send_previews() -> None:
            index = 0
            while (preview := await previews.get()) is not None:
                event = {"type": f"{self.topic}.partial_image", "partial_image_index": index}
                self.events.put_nowait(event | await asyncio.to_thread(partial_image, preview))
                index += 1

        def on_event(event: Any) -> None:
            if isinstance(event, Preview):
                previews.put_nowait(event)

        previews: asyncio.Queue[Preview | None] = asyncio.Queue()
        sending = asyncio.create_task(send_previews())
        try:
            results = await self.service.make(requests, on_event, fields.partial_images * fields.stream)
        finally:
            previews.put_nowait(None)
        await sending
        pictures = []
        for result, request in zip(results, requests, strict=True):
            content, self.stages = await self.service.finish(result, request, partial(encoded, result))
            pictures.append(described(result, content, request.seed))
        for picture in pictures:
            self.events.put_nowait({"type": f"{self.topic}.completed", **picture, "usage": _USAGE})
        return pictures

    async def _until_the_client_leaves(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def _stream(self) -> AsyncIterator[str]:
        while (event := await self.events.get()) is not None:
            yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _whole_response(pictures: list[dict[str, Any]], fields: ImageFields, stages: Stages) -> Response:
    def item(picture: dict[str, Any]) -> dict[str, Any]:
        if fields.response_format == "url":  # Nothing is kept that an address could point at.
            return {"url": f"data:image/{fields.output_format};base64,{picture['b64_json']}", "seed": picture["seed"]}
        return {name: picture[name] for name in ("b64_json", "seed")}

    shared = {name: pictures[0][name] for name in ("size", "output_format", "background")}
    body = {"created": int(time.time()), "data": [item(picture) for picture in pictures], **shared}
    return JSONResponse(body, headers=as_server_timing(stages))
