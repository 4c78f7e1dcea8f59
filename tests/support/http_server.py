"""The real HTTP server and page, over a backend in this process."""

import asyncio
from contextlib import contextmanager

from headcount.serving.app import build_app
from headcount.serving.replica import CountHandler
from headcount.web.server import bind_listener, run_http_server

TOKEN = "a-token"
BEARER_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


class InProcessBackend:
    ready = True

    def __init__(self, catalog):
        self._handler = CountHandler(catalog.models, "cpu", "auto", 1)

    async def count_image(self, request, image_bytes):
        return await asyncio.to_thread(self._handler.count_image, request, image_bytes)

    async def is_ready(self):
        return self.ready


@contextmanager
def start_test_server(catalog, token=None, backend=None):
    app = build_app(backend or InProcessBackend(catalog), catalog, token)
    with bind_listener("127.0.0.1", 0, token) as listener, run_http_server(app, listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
