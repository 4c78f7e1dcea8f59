"""The uvicorn server. Ray Serve's proxy is not used, because it buffers a body of any size before calling a handler."""

import asyncio
import ipaddress
import resource
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from headcount.errors import SettingsError

DRAIN_TIMEOUT_SECONDS = 60
IDLE_TIMEOUT_SECONDS = 20


def bind_listener(host: str, port: int, token: str | None) -> socket.socket:
    """Return a listening socket. A `host` other than loopback requires a `token`."""
    if token is not None and not (token.isascii() and token.isprintable() and token.split() == [token]):
        raise SettingsError("the token must be non-empty printable ASCII without spaces")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise SettingsError(
                f"serving on {host} needs a token; set HEADCOUNT_TOKEN to the output of `openssl rand -hex 24`"
            )
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}, port {port}: {str(error.strerror).partition(' (')[0]}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm would delay each body by 40 ms.
    return listener


def build_http_server(app: ASGIApp) -> uvicorn.Server:
    with suppress(ValueError, OSError):  # Each connection uses a file descriptor, and the soft limit is often 1,024.
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    config = uvicorn.Config(
        app,
        http=IdleTimeoutProtocol,
        ws="none",
        loop="asyncio",
        lifespan="off",
        log_config=None,  # uvicorn's default calls logging.config.dictConfig, which closes the caller's handlers.
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


@contextmanager
def run_http_server(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Serve `app` on a background thread, where uvicorn installs no signal handlers. Drain requests on exit."""
    server = build_http_server(app)
    thread = threading.Thread(target=server.run, args=[[listener]], name="headcount-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        try:
            thread.join()
        except KeyboardInterrupt:  # An interrupt during the drain abandons the in-flight requests.
            server.force_exit = True
            raise


class IdleTimeoutProtocol(H11Protocol):
    """Closes a connection that stalls in its headers, does not read its response, or keeps sending a rejected body."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_SECONDS, self._abort_if_idle, (None, 0))

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def _abort_if_idle(self, previous_state: object) -> None:
        state = (self.cycle, self.transport.get_write_buffer_size())
        if state == previous_state:
            self.transport.abort()
        else:
            is_handling_request = self.cycle is not None and not self.cycle.response_complete
            self._idle_timer = self.loop.call_later(
                IDLE_TIMEOUT_SECONDS, self._abort_if_idle, None if is_handling_request else state
            )
