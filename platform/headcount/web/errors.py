"""Request errors, each with an HTTP status and a stable code."""

from starlette.responses import JSONResponse

from headcount.schemas.http import ApiErrorCode, ErrorResponse

STATUS_BY_CODE: dict[ApiErrorCode, int] = {
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "unknown_model": 404,
    "unknown_camera": 404,
    "method_not_allowed": 405,
    "slow_upload": 408,
    "body_too_large": 413,
    "too_many_pixels": 413,
    "bad_image": 422,
    "busy": 429,
    "internal": 500,
    "unavailable": 503,
}


class ApiError(Exception):
    def __init__(self, code: ApiErrorCode, message: str, headers: dict[str, str] | None = None) -> None:
        self.body = ErrorResponse(code=code, error=message.encode(errors="replace").decode())
        self.headers = (headers or {}) | ({"Retry-After": "1"} if code in ("busy", "unavailable") else {})

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.body.model_dump(), STATUS_BY_CODE[self.body.code], self.headers)
