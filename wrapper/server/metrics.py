"""What the operator sees: /metrics, and a line for each request."""

import secrets
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..results.stages import STAGES, Stages
from ..screen import say
from .service import Service

_SECONDS = (0.01, 0.03, 0.1, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 600)


def registry_for(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    gauges: dict[str, tuple[str, Callable[[], float]]] = {
        "ready": ("1 while the ranks can work", lambda: service.status == "ready"),
        "requests_in_progress": ("Those that wait or run", lambda: len(service.jobs)),
        "rank_restarts": ("Since the server started", lambda: service.has_loaded and service.engine.restarts),
    }
    for name, (meaning, read) in gauges.items():
        Gauge(f"dit_wrapper_{name}", meaning, registry=registry).set_function(read)
    seconds = Histogram("dit_wrapper_stage_seconds", "Of each result", ("stage",), buckets=_SECONDS, registry=registry)

    def note_stages(stages: Stages) -> None:
        for stage in STAGES:
            seconds.labels(stage).observe(stages.get(stage, 0))

    service.note_stages = note_stages
    return registry


class Counting:
    """Middleware that counts, times and logs the requests, by their route. It gives each an id."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self.app = app
        self.requests = Counter("dit_wrapper_requests", "Answers", ("route", "status"), registry=registry)
        self.seconds = Histogram(
            "dit_wrapper_request_seconds", "To the end", ("route",), buckets=_SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500
        name = scope["request_id"] = f"req_{secrets.token_hex(8)}"

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if "status" in message:
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", name.encode())]
            await send(message)

        try:
            await self.app(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # Not the path itself, of which there is no end.
            self.requests.labels(route, status).inc()
            self.seconds.labels(route).observe(seconds := time.perf_counter() - start)
            if route not in ("/health", "/metrics"):  # Machines ask for these all day.
                say(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {name} {scope['method']} {route} {status} {seconds:.3f} s")
