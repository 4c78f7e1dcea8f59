"""Query parameters and response bodies of the HTTP service."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from headcount.schemas.cameras import CameraGeometry
from headcount.schemas.flags import QualityFlag

ApiErrorCode = Literal[
    "bad_request",
    "unauthorized",
    "forbidden",
    "not_found",
    "unknown_model",
    "unknown_camera",
    "method_not_allowed",
    "slow_upload",
    "body_too_large",
    "too_many_pixels",
    "bad_image",
    "busy",
    "internal",
    "unavailable",
]


class CountQuery(BaseModel):
    model: str | None = Field(
        default=None, description="A name from /models. Default: the camera's model, or else the first."
    )
    camera: str | None = Field(default=None, description="A name from /cameras.")
    density: bool = Field(default=False, description="Include the density map.")
    overlay: bool = Field(default=False, description="Include the heat map overlay.")
    preview: bool = Field(default=False, description="Include the image as a JPEG that any browser can show.")


class DensityMap(BaseModel):
    height: int
    width: int
    stride: int = Field(description="The side of a cell, in pixels.")
    data: str = Field(description="People per cell, in row-major order: little-endian float32, base64-encoded.")


class ZoneResponse(BaseModel):
    name: str
    count: float
    per_m2: float | None = Field(description="Null if the zone's area is not known.")


class CountResponse(BaseModel):
    uri: str | None = Field(description="The file name, for a multipart upload.")
    count: float
    low: float | None = Field(description="The lower bound of the 90% interval; null if the model has none.")
    high: float | None
    flags: list[QualityFlag]
    error: None
    error_code: None
    model: str
    width: int
    height: int
    captured_at: datetime | None
    video_seconds: None
    camera: str | None
    zones: list[ZoneResponse]
    density: DensityMap | None = None
    overlay: str | None = Field(default=None, description="The heat map overlay, as a JPEG data: URL.")
    preview: str | None = Field(default=None, description="The upright image, reduced, as a JPEG data: URL.")


class ErrorResponse(BaseModel):
    code: ApiErrorCode = Field(description="Machine-readable, and stable between releases.")
    error: str = Field(description="A human-readable message.")


class LoadedModel(BaseModel):
    name: str = Field(description="The value for the model query parameter.")
    default: bool
    architecture: str
    training_data: str
    weights_hash: str


class ConfiguredCamera(BaseModel):
    name: str = Field(description="The value for the camera query parameter.")
    model: str | None = Field(description="The camera's own model, as named by /models.")
    geometry: CameraGeometry


class HealthResponse(BaseModel):
    status: Literal["ready"]
