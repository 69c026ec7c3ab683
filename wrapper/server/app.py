"""The routes, and who may use them."""

import ipaddress
import secrets
import time
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .images import image_routes
from .metrics import Counting, registry_for
from .refusals import Refusal, invalid
from .service import Service
from .shelf import Shelf
from .videos import video_routes


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def create_app(service: Service, shelf: Shelf, api_key: str | None) -> FastAPI:
    app, registry = FastAPI(openapi_url=None), registry_for(service)
    app.add_middleware(Counting, registry=registry)
    for kind in (Refusal, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _in_openais_form)

    async def check_caller(request: Request) -> None:
        if api_key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
                raise Refusal(401, "Send the server's key as `Authorization: Bearer KEY`.", "invalid_api_key")
        elif not (service.options.no_api_key or _is_from_this_machine(request)):
            raise Refusal(403, "Pages from other sites need the server to have an --api_key.", "forbidden_origin")

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": service.status}, 200 if service.status == "ready" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for router in (image_routes(service), video_routes(service, shelf), _model_routes(service.options.model)):
        app.include_router(router, dependencies=[Depends(check_caller)])
    return app


def _is_from_this_machine(request: Request) -> bool:
    """Any page that the user opens can make the browser post a form here. The browser then says whose page it is."""
    return is_loopback(urlsplit(request.headers.get("origin", "//localhost")).hostname or "")


def _model_routes(name: str) -> APIRouter:
    router = APIRouter(prefix="/v1/models")
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "dit-wrapper"}

    @router.get("")
    async def list_all() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @router.get("/{asked:path}")
    async def retrieve(asked: str) -> dict[str, Any]:
        if asked != name:
            raise Refusal(404, f"This server has only {name}.", "model_not_found", "model")
        return model

    return router


async def _in_openais_form(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return error.response()
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return invalid(f"`{first['loc'][-1]}`: {first['msg']}.", str(first["loc"][-1])).response()
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}.", "invalid_request").response()
    if isinstance(error, ClientDisconnect):
        return Refusal(499, "The client has left.", "cancelled").response()
    return Refusal(500, f"{type(error).__name__}: {error}", "server_error").response()
