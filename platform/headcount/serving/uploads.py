"""Reading an uploaded image into memory, with limits on size and transfer rate."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from headcount.web.errors import ApiError
from headcount.web.server import IDLE_TIMEOUT_SECONDS

MAX_BODY_BYTES = 100_000_000
MAX_BUFFERED_BYTES = 500_000_000
_MIN_BYTES_PER_SECOND = 20_000  # An upload times out when it falls IDLE_TIMEOUT_SECONDS behind this rate.
_MAX_SMALL_BODY_BYTES = 10_000_000  # 20% of MAX_BUFFERED_BYTES is reserved for bodies up to this size.
_MAX_SETTINGS_BYTES = 2**20


class Upload(NamedTuple):
    content: bytes
    file_name: str | None = None  # Set only for a multipart upload, as is camera_settings.
    camera_settings: dict[str, Any] | None = None


class _InMemoryParser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES


class UploadReader:
    """Limits the total bytes buffered across requests. It counts received bytes, and not Content-Length."""

    def __init__(self) -> None:
        self.buffered_bytes = 0

    @asynccontextmanager
    async def read_upload(self, request: Request, max_bytes: int = MAX_BODY_BYTES) -> AsyncIterator[Upload]:
        too_large_message = f"the body exceeds the limit of {max_bytes // 10**6} MB"
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise ApiError("body_too_large", too_large_message)
        received_bytes = 0

        async def iter_chunks() -> AsyncGenerator[bytes]:
            nonlocal received_bytes
            stream, get_time = request.stream(), asyncio.get_running_loop().time
            deadline = get_time() + IDLE_TIMEOUT_SECONDS
            while True:
                async with asyncio.timeout_at(deadline):
                    if (chunk := await anext(stream, None)) is None:
                        return
                deadline = min(deadline + len(chunk) / _MIN_BYTES_PER_SECOND, get_time() + IDLE_TIMEOUT_SECONDS)
                received_bytes, self.buffered_bytes = received_bytes + len(chunk), self.buffered_bytes + len(chunk)
                if received_bytes > max_bytes:
                    raise ApiError("body_too_large", too_large_message)
                if self.buffered_bytes > MAX_BUFFERED_BYTES * (1 if received_bytes <= _MAX_SMALL_BODY_BYTES else 0.8):
                    raise ApiError("busy", "too many large uploads are in progress")
                yield chunk

        try:
            try:
                upload = await _parse_upload(request, iter_chunks())
            except TimeoutError:
                message = (
                    f"upload timed out: received {received_bytes} bytes, and fell {IDLE_TIMEOUT_SECONDS} s behind "
                    f"the minimum rate of {_MIN_BYTES_PER_SECOND} bytes/s"
                )
                raise ApiError("slow_upload", message, {"Connection": "close"}) from None
            yield upload
        finally:
            self.buffered_bytes -= received_bytes


async def _parse_upload(request: Request, chunks: AsyncGenerator[bytes]) -> Upload:
    try:
        if not request.headers.get("content-type", "").lower().startswith("multipart/"):
            return Upload(b"".join([chunk async for chunk in chunks]))
        form = await _InMemoryParser(request.headers, chunks, max_files=8, max_fields=32).parse()
    except ClientDisconnect:
        raise ApiError("bad_request", "the client disconnected before sending the whole body") from None
    except (MultiPartException, ValueError) as error:
        raise ApiError("bad_request", f"invalid multipart form: {getattr(error, 'message', error)}") from None
    match form.getlist("image"):
        case [UploadFile() as file]:
            return Upload(await file.read(), file.filename, await _parse_settings(form.get("settings")))
    raise ApiError("bad_request", "expected one file in the form's field 'image'")


async def _parse_settings(field: UploadFile | str | None) -> dict[str, Any] | None:
    if field is None or field == "":  # A browser's form sends a blank field as an empty string.
        return None
    text = field if isinstance(field, str) else await field.read(_MAX_SETTINGS_BYTES)
    with suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(text), dict):
            return settings
    raise ApiError("bad_request", "expected a JSON object of up to 1 MB in the form's field 'settings'")
