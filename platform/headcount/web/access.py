"""Access control: a bearer token, or else the Host and Origin checks that protect a loopback server."""

import base64
import hmac
import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headcount.web.errors import ApiError

_HOST_HEADER_PATTERN = r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d*)?"


class AccessMiddleware:
    """Require `token` on every path except `public_paths`.

    If `token` is None, require on every path a same-origin request whose Host header is loopback or `host`.
    Paths that start with one of `basic_auth_prefixes` also accept the token as a Basic password, because a browser
    cannot send a bearer token when it navigates.
    """

    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        host: str,
        public_paths: Collection[str] = (),
        basic_auth_prefixes: tuple[str, ...] = (),
    ) -> None:
        self._app, self._token, self._host = app, token, host.lower()
        self._public_paths, self._basic_auth_prefixes = public_paths, basic_auth_prefixes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._get_access_error(scope["path"], Headers(scope=scope))
        await (error.to_response() if error else self._app)(scope, receive, send)

    def _get_access_error(self, path: str, headers: Headers) -> ApiError | None:
        if self._token is None:
            return _get_origin_error(headers, self._host)
        allow_basic = path.startswith(self._basic_auth_prefixes)
        if path in self._public_paths or hmac.compare_digest(
            _parse_token(headers, allow_basic=allow_basic), self._token.encode()
        ):
            return None
        challenge = {"WWW-Authenticate": 'Basic realm="headcount"' if allow_basic else "Bearer"}
        return ApiError("unauthorized", "expected the server's token, as Authorization: Bearer", challenge)


def _get_origin_error(headers: Headers, configured_host: str) -> ApiError | None:
    """Reject DNS rebinding and cross-origin requests, by which a web page could reach a loopback server."""
    # Browsers always send Host. An HTTP/1.0 health check may omit it.
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    if not _is_allowed_host(host, configured_host):
        message = f"Host {host!r:.80} is not a loopback name; set HEADCOUNT_TOKEN to serve under another name"
        return ApiError("forbidden", message)
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        return ApiError("forbidden", f"Origin {origin!r:.80} does not match Host {host!r:.80}")
    # A browser omits Origin when another site embeds a URL as a script, an image or a frame. Links remain allowed.
    if headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document":
        return ApiError("forbidden", "Sec-Fetch-Site shows that another site made this request")
    return None


def _is_allowed_host(host_header: str, configured_host: str) -> bool:
    if not (match := re.fullmatch(_HOST_HEADER_PATTERN, host_header)):
        return False
    hostname = match["ipv6"] or match["name"]
    try:
        return hostname in ("localhost", configured_host) or ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return False


def _parse_token(headers: Headers, *, allow_basic: bool) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and allow_basic:
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode() if scheme.lower() == "bearer" else b""
