"""The HTTP routes of `watch`: the live page, its data, and the metrics."""

from collections.abc import Callable
from datetime import UTC, datetime
from importlib.resources import files

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from headcount.live.metrics import StatusCollector
from headcount.live.status import WatchStatus
from headcount.web.access import AccessMiddleware

_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/live.css": ("live.css", "text/css"),
    "/live.js": ("live.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MAX_STATUS_AGE_SECONDS = 60


def build_app(get_status: Callable[[], WatchStatus], token: str | None, host: str) -> ASGIApp:
    registry = CollectorRegistry()
    registry.register(StatusCollector(get_status))
    ProcessCollector(registry=registry)

    def get_static_file(request: Request) -> Response:
        name, media_type = _STATIC_FILES[request.scope["path"]]
        return Response((files("headcount.live") / "static" / name).read_bytes(), 200, _HEADERS, media_type)

    def get_status_json(request: Request) -> Response:
        return Response(get_status().model_dump_json(), 200, _HEADERS, "application/json")

    def get_metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), 200, {"Content-Type": content_type})

    def get_health(request: Request) -> Response:
        is_current = (datetime.now(UTC) - get_status().time).total_seconds() < _MAX_STATUS_AGE_SECONDS
        return PlainTextResponse("ok" if is_current else "stalled", 200 if is_current else 503)

    routes = [Route(path, get_static_file) for path in _STATIC_FILES]
    routes += [Route("/status", get_status_json), Route("/metrics", get_metrics), Route("/healthz", get_health)]
    return AccessMiddleware(Starlette(routes=routes), token, host, public_paths=(*_STATIC_FILES, "/healthz"))
