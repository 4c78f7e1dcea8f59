"""Prometheus metrics of the requests to /count."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class MetricsMiddleware:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._request_counter = Counter("headcount_requests", "Requests to /count.", ["status"], registry=registry)
        self._latency_histogram = Histogram(
            "headcount_request_seconds", "Latency of successful requests to /count.", registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/count":
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()

        async def send_with_metrics(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._request_counter.labels(message["status"]).inc()
                if message["status"] == 200:
                    self._latency_histogram.observe(time.perf_counter() - start_time)
            await send(message)

        try:
            await self._app(scope, receive, send_with_metrics)
        except Exception:  # Starlette's outer middleware sends the 500 response, bypassing send_with_metrics.
            self._request_counter.labels(500).inc()
            raise
