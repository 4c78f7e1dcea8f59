"""The routes that only the web page uses: its static files, and the cameras editor's conversions."""

import asyncio
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from headcount.cameras.config import parse_cameras
from headcount.errors import SettingsError
from headcount.schemas.validation import format_validation_error
from headcount.serving.cameras_document import format_document, parse_document
from headcount.serving.uploads import UploadReader
from headcount.web.errors import ApiError

MAX_EDITOR_BODY_BYTES = 4_000_000
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_STATIC_HEADERS = {
    "Cache-Control": "no-cache",  # After an upgrade, a cached module must not be combined with new ones.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _EditorRequest(BaseModel):
    file_name: str
    document: dict[str, Any] = {}
    source_text: str = ""
    source_names: list[tuple[tuple[str, ...], str]] = []


_EDITOR_OPERATIONS: dict[str, Callable[[_EditorRequest], dict[str, Any]]] = {
    "parse": lambda body: {"document": parse_document(body.source_text.encode(), body.file_name)},
    "validate": lambda body: {"camera_count": len(parse_cameras(body.document, body.file_name))},
    "format": lambda body: {
        "text": format_document(body.document, body.file_name, body.source_text, dict(body.source_names))
    },
}


def load_static_files() -> dict[str, tuple[bytes, str]]:
    """Return the content and the media type of each static file, by URL path."""
    return {
        "/" if file.name == "index.html" else f"/static/{file.name}": (file.read_bytes(), _MEDIA_TYPES[suffix])
        for file in (files("headcount.serving") / "static").iterdir()
        if (suffix := PurePath(file.name).suffix) in _MEDIA_TYPES
    }


def build_page_router(static_files: dict[str, tuple[bytes, str]], upload_reader: UploadReader) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    editor_lock = asyncio.Lock()  # A large file takes seconds of the interpreter, which /count shares.

    @router.get("/")
    @router.get("/static/{name}")
    async def get_static_file(request: Request) -> Response:
        if (path := request.scope["path"]) not in static_files:
            raise ApiError("not_found", "no such static file")
        content, media_type = static_files[path]
        return Response(content, headers=_STATIC_HEADERS, media_type=media_type)

    @router.post("/editor/{operation}")
    async def run_editor_operation(
        request: Request, operation: Literal["parse", "validate", "format"]
    ) -> dict[str, Any]:
        async with upload_reader.read_upload(request, MAX_EDITOR_BODY_BYTES) as upload, editor_lock:
            try:
                body = _EditorRequest.model_validate_json(upload.content)
                return await asyncio.to_thread(_EDITOR_OPERATIONS[operation], body)
            except ValidationError as error:
                raise ApiError("bad_request", format_validation_error(error)) from None
            except SettingsError as error:
                raise ApiError("bad_request", str(error)) from None

    return router
