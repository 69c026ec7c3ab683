"""The routes, and who may use them."""

import secrets
import time
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..processes import is_loopback
from .images import image_routes
from .metrics import Counting, registry_for
from .refusals import Refusal, invalid, unexpected
from .service import Service
from .video_store import VideoStore
from .videos import video_routes


def create_app(service: Service, store: VideoStore) -> FastAPI:
    config, registry = service.config, registry_for(service)

    async def check_site(request: Request) -> None:
        """Any page that the user opens can make the browser post a form here, and the browser says whose page it is.

        A page can also have its own name lead here. The browser then takes us for that site, and asks for that host.
        """
        if config.api_key or config.no_api_key:
            return
        if not _names_this_machine(request.headers.get("origin", "//localhost")):
            raise Refusal(403, "Pages from other sites need the server to have an --api_key.", "forbidden_origin")
        if not _names_this_machine(f"//{request.headers.get('host', 'localhost')}"):
            message = "With no --api_key, this server answers only as localhost or 127.0.0.1."
            raise Refusal(403, message, "forbidden_host")

    async def check_key(request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2]
        if config.api_key and not secrets.compare_digest(given.encode("latin-1"), config.api_key.encode()):
            raise Refusal(401, "Send the server's key as `Authorization: Bearer KEY`.", "invalid_api_key")

    app = FastAPI(
        title="dit-wrapper", version=version("dit-wrapper"), openapi_url=None, dependencies=[Depends(check_site)]
    )
    app.add_middleware(Counting, registry=registry)
    for kind in (Refusal, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _in_openais_form)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": service.status}, 200 if service.status == "ready" else 503)

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return JSONResponse(app.openapi())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for router in (image_routes(service), video_routes(service, store), _model_routes(service)):
        app.include_router(router, dependencies=[Depends(check_key)])
    return app


def _names_this_machine(address: str) -> bool:
    try:
        return is_loopback(urlsplit(address).hostname or "")
    except ValueError:
        return False


def _model_routes(service: Service) -> APIRouter:
    """Each named LoRA counts as a model, since many clients can choose nothing else."""
    router, shared = (
        APIRouter(prefix="/v1/models"),
        {"object": "model", "created": int(time.time()), "owned_by": "dit-wrapper"},
    )
    models = {name: {"id": name, **shared} for name in (service.names.model, *service.config.named_loras)}

    @router.get("")
    async def list_all() -> dict[str, Any]:
        return {"object": "list", "data": list(models.values())}

    @router.get("/{asked:path}")
    async def retrieve(asked: str) -> dict[str, Any]:
        if asked not in models:
            raise Refusal(404, f"This server has only {', '.join(models)}.", "model_not_found", "model")
        return models[asked]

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
    response = unexpected(error).response()  # It is sent from outside all middleware.
    response.headers["x-request-id"] = request.scope.get("request_id", "")
    return response
