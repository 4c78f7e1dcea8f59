"""The HTTP routes, which delegate counting to a `Backend`."""

from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CollectorRegistry, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from headcount.schemas.cameras import CameraGeometry
from headcount.schemas.http import (
    ApiErrorCode,
    ConfiguredCamera,
    CountQuery,
    CountResponse,
    ErrorResponse,
    HealthResponse,
    LoadedModel,
)
from headcount.schemas.validation import format_validation_error
from headcount.serving.catalog import Catalog
from headcount.serving.metrics import MetricsMiddleware
from headcount.serving.page import build_page_router, load_static_files
from headcount.serving.replica import CountRequest
from headcount.serving.uploads import MAX_BODY_BYTES, UploadReader
from headcount.web.access import AccessMiddleware
from headcount.web.errors import STATUS_BY_CODE, ApiError

_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_FIELDS = {
    "image": _FILE_SCHEMA,
    "settings": {
        "type": "string",
        "default": "",  # Otherwise the form in /docs is prefilled with "string", which is not JSON.
        "description": "Zones and masks for this image: a camera of a cameras file, as JSON.",
    },
}
_REQUEST_BODY = {
    "required": True,
    "description": f"An image of up to {MAX_BODY_BYTES // 10**6} MB: the raw body, or a multipart field.",
    "content": {
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {"schema": {"type": "object", "required": ["image"], "properties": _FORM_FIELDS}},
    },
}
_SECURITY: dict[str, Any] = {"security": [{"token": []}, {}]}


class Backend(Protocol):
    async def count_image(self, request: CountRequest, image_bytes: bytes) -> CountResponse | ErrorResponse: ...

    async def is_ready(self) -> bool: ...


def build_app(backend: Backend, catalog: Catalog, token: str | None, host: str = "localhost") -> FastAPI:
    """Without a `token`, the Host header must be loopback or `host`."""
    app: FastAPI = FastAPIOffline(title="headcount", version="1", redoc_url=None, static_url="/docs/static")
    upload_reader, registry, static_files = UploadReader(), CollectorRegistry(), load_static_files()
    app.router.redirect_slashes = False
    app.add_middleware(AccessMiddleware, token, host, {"/healthz", *static_files}, ("/docs", "/openapi.json"))
    app.add_middleware(MetricsMiddleware, registry)
    for error_type in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_type, _handle_error)

    @app.post(
        "/count",
        operation_id="count_count_post",
        responses=_describe_errors(
            *(code for code in STATUS_BY_CODE if code not in ("not_found", "method_not_allowed"))
        ),
        openapi_extra=_SECURITY | {"requestBody": _REQUEST_BODY, "parameters": _describe_count_query()},
    )
    async def count_image(request: Request) -> CountResponse:
        """Count the people in one image."""
        query = _parse_count_query(request)
        model_name, camera = catalog.resolve_model_name(query.model, query.camera), catalog.get_camera(query.camera)
        async with upload_reader.read_upload(request) as upload:
            if query.camera is not None and upload.camera_settings is not None:
                raise ApiError("bad_request", "expected a camera's name or its settings, not both")
            if (settings := upload.camera_settings) is None:
                settings = camera.settings.model_dump(exclude_defaults=True)
            count_request = CountRequest(
                model_name, upload.file_name, query.density, query.overlay, query.preview, query.camera, settings
            )
            response = await backend.count_image(count_request, upload.content)
        if isinstance(response, ErrorResponse):
            raise ApiError(response.code, response.error)
        return response

    @app.get("/models", responses=_describe_errors("unauthorized", "forbidden"), openapi_extra=_SECURITY)
    async def list_models() -> list[LoadedModel]:
        """List the models that are loaded."""
        return [
            LoadedModel(
                name=name,
                default=name == catalog.default_model_name,
                architecture=model.manifest.network.architecture,
                training_data=model.manifest.provenance.training_data,
                weights_hash=model.manifest.weights_hash,
            )
            for name, model in catalog.models.items()
        ]

    @app.get("/cameras", responses=_describe_errors("unauthorized", "forbidden"), openapi_extra=_SECURITY)
    async def list_cameras() -> list[ConfiguredCamera]:
        """List the cameras of the server's cameras file, without their paths and URLs."""
        return [
            ConfiguredCamera(
                name=name,
                model=catalog.model_names_by_camera.get(name),
                geometry=CameraGeometry(**camera.settings.model_dump(include=set(CameraGeometry.model_fields))),
            )
            for name, camera in catalog.cameras.items()
        ]

    @app.get("/healthz", operation_id="healthz_healthz_get", responses=_describe_errors("forbidden", "unavailable"))
    async def get_health() -> HealthResponse:
        """Return 200 while a replica has loaded its models. No token is required."""
        if not await backend.is_ready():
            raise ApiError("unavailable", "no replica is ready")
        return HealthResponse(status="ready")

    @app.get(
        "/metrics",
        operation_id="metrics_metrics_get",
        response_class=PlainTextResponse,
        responses=_describe_errors("unauthorized", "forbidden"),
        openapi_extra=_SECURITY,
    )
    async def get_metrics() -> str:
        """Return Prometheus metrics."""
        return generate_latest(registry).decode()

    app.include_router(build_page_router(static_files, upload_reader))
    schemes = {"token": {"type": "http", "scheme": "bearer", "description": "Required if the server has a token."}}
    app.openapi()["components"] |= {"securitySchemes": schemes}
    app.openapi()["components"]["schemas"]["ErrorResponse"] = ErrorResponse.model_json_schema()
    return app


def _parse_count_query(request: Request) -> CountQuery:
    """Validate the query in one call. FastAPI's parameter injection would take a third of the gateway's CPU time."""
    values = dict(request.query_params)
    if unknown_keys := values.keys() - CountQuery.model_fields:
        message = f"unknown parameter {min(unknown_keys)!r:.40}; expected one of: {', '.join(CountQuery.model_fields)}"
        raise ApiError("bad_request", message)
    try:
        return CountQuery.model_validate(values)
    except ValidationError as error:
        raise ApiError("bad_request", format_validation_error(error)) from None


def _describe_count_query() -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "query", "required": False, "schema": schema, "description": schema["description"]}
        for name, schema in CountQuery.model_json_schema()["properties"].items()
    ]


def _describe_errors(*codes: ApiErrorCode) -> dict[int | str, dict[str, Any]]:
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorResponse"}}}
    return {
        status: {"description": ", ".join(code for code in codes if STATUS_BY_CODE[code] == status), "content": content}
        for status in sorted({STATUS_BY_CODE[code] for code in codes})
    }


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.to_response()
        case RequestValidationError():
            first_error = error.errors()[0]
            return ApiError("bad_request", f"{first_error['loc'][-1]}: {first_error['msg']}").to_response()
        case HTTPException(status_code=405):
            return ApiError(
                "method_not_allowed", f"method {request.method} is not allowed for this path", dict(error.headers or {})
            ).to_response()
        case HTTPException():
            return ApiError("not_found", "no such path; /docs lists them").to_response()
    return ApiError("internal", "internal server error; see the server's log").to_response()
