"""Schema of the cameras file: each camera's geometry, recording settings and connection, with groups and alerts."""

import codecs
import re
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field, model_validator

from headcount.errors import SettingsError
from headcount.schemas.alerts import AlertRule, Group, validate_references
from headcount.schemas.time_patterns import validate_time_pattern
from headcount.schemas.validation import StrictModel, format_unknown_name_error

HEAD_HEIGHT_M = 1.6
# The cost of a polygon difference grows with the product of the two vertex counts.
_MAX_IGNORE_VERTICES, _MAX_ZONE_VERTICES = 200, 1000


def validate_timezone(name: str) -> str:
    """Return the IANA spelling of the time zone `name`, which may be in any letter case."""
    try:
        return ZoneInfo(name).key
    except KeyError, ValueError, OSError:
        timezones = {timezone.lower(): timezone for timezone in available_timezones()}
    if name.lower() in timezones:
        return timezones[name.lower()]
    # Without a close match, give an example instead of listing every time zone.
    message = format_unknown_name_error("time zone", name, list(timezones.values()))
    raise SettingsError(re.sub("expected one of: .*", "expected a name such as Europe/Berlin", message))


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError, ValueError:
        raise ValueError(f"unknown encoding {name!r}; expected a name such as cp850, cp866, gbk or shift_jis") from None


Coordinate = Annotated[float, Field(ge=-1e7, le=1e7)]
Point = tuple[Coordinate, Coordinate]
Polygon = Annotated[tuple[Point, ...], Field(min_length=3, max_length=200)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Url = Annotated[str, Field(min_length=1)]
SideLength = Annotated[int, Field(ge=1, le=10**7)]


class Zone(StrictModel):
    polygon_xy: Polygon = Field(description="Vertices that enclose the heads to count, in pixels of frame_wh.")
    area_m2: float | None = Field(default=None, ge=1e-3, description="The zone's floor area, in square meters.")


class Line(StrictModel):
    line_xy: tuple[Point, Point] = Field(
        description="Two points, in pixels of frame_wh. A crossing from left to right, as seen by someone who walks "
        "from the first point to the second, is `in`."
    )

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        if self.line_xy[0] == self.line_xy[1]:
            raise ValueError("line_xy must be two different points")
        return self


class GroundPlane(StrictModel):
    """Four point correspondences between the image and a level plane."""

    image_xy: tuple[Point, Point, Point, Point]
    meters_xy: tuple[Point, Point, Point, Point] = Field(alias="metres_xy")
    camera_height_m: float | None = Field(
        default=None, gt=HEAD_HEIGHT_M, description="Without it, points on the floor give no area and no density."
    )
    point_height_m: float = Field(
        default=0, ge=0, description="The height of the four points above the floor. 1.6 needs no camera_height_m."
    )

    @model_validator(mode="after")
    def _validate_heights(self) -> Self:
        if self.camera_height_m is not None and self.point_height_m >= self.camera_height_m:
            raise ValueError(f"point_height_m must be below camera_height_m={self.camera_height_m:g}")
        return self

    @property
    def head_plane_scale(self) -> float | None:
        """The length that an image segment spans at head height, relative to the plane of the points, if known."""
        if self.camera_height_m is None:
            return 1 if self.point_height_m == HEAD_HEIGHT_M else None
        return (self.camera_height_m - HEAD_HEIGHT_M) / (self.camera_height_m - self.point_height_m)


class RecordingConfig(StrictModel):
    """How to interpret a camera's files. At the top level of a cameras file, these are defaults for every camera."""

    timezone: Annotated[str, AfterValidator(validate_timezone)] | None = Field(
        default=None, description="The IANA time zone of timestamps that have no UTC offset, such as Europe/Berlin."
    )
    time_pattern: Annotated[str, Field(max_length=200), AfterValidator(validate_time_pattern)] | None = Field(
        default=None, description="The format of the capture time in a file's path, such as %Y%m%d_%H%M%S."
    )
    frame_rate: float | None = Field(
        default=None, ge=1e-3, le=1000, description="Frames per second of a raw video stream that has no timestamps."
    )
    capture_interval_seconds: float | None = Field(
        default=None, ge=1e-3, le=86_400, description="The real time between consecutive frames of a timelapse video."
    )
    zip_encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = Field(
        default=None, description="The encoding of zip member names that are not UTF-8, such as cp866 or gbk."
    )


class CameraGeometry(StrictModel):
    frame_wh: tuple[SideLength, SideLength] | None = Field(
        default=None, description="The width and height of the frame that the coordinates refer to."
    )
    zones: dict[Name, Zone] = Field(default_factory=dict, max_length=100)
    ignore_xy: tuple[Polygon, ...] = Field(default=(), description="Polygons that are excluded from every count.")
    ground: GroundPlane | None = None
    lines: dict[Name, Line] = Field(default_factory=dict, max_length=100)

    @model_validator(mode="after")
    def _validate_geometry(self) -> Self:
        if self.frame_wh is None and (self.zones or self.ignore_xy or self.ground or self.lines):
            raise ValueError("frame_wh is missing: the width and height of the frame that the coordinates refer to")
        ignore_vertex_count = sum(map(len, self.ignore_xy))
        zone_vertex_count = sum(len(zone.polygon_xy) for zone in self.zones.values())
        if ignore_vertex_count > _MAX_IGNORE_VERTICES or zone_vertex_count > _MAX_ZONE_VERTICES:
            raise ValueError(
                f"expected at most {_MAX_IGNORE_VERTICES} vertices in ignore_xy and {_MAX_ZONE_VERTICES:,} in zones, "
                f"not {ignore_vertex_count:,} and {zone_vertex_count:,}"
            )
        return self


class CameraSettings(CameraGeometry, RecordingConfig):
    """The settings that name no path to open and no URL, so a table may store them and an HTTP request may set them."""

    match: str | None = Field(
        default=None, description="A glob that selects the camera's files. Default: a directory with the camera's name."
    )


class CameraConnection(StrictModel):
    """The settings that only a cameras file may set. They are not part of any stored hash."""

    model: str | None = Field(
        default=None, min_length=1, description="The camera's model: a bundled name, or a model directory."
    )
    stream_url: Url | None = Field(
        default=None, repr=False, description="An RTSP or HTTP stream, or an HTTP snapshot. It may hold ${VARIABLES}."
    )


class CameraEntry(CameraConnection, CameraSettings):
    """One camera of a cameras file."""


class SiteConfig(StrictModel):
    """The settings of a cameras file that span cameras."""

    webhook_url: Url | None = Field(
        default=None, repr=False, description="The URL that alerts are posted to. It may hold ${VARIABLES}."
    )
    mqtt_url: Url | None = Field(
        default=None, repr=False, description="The MQTT broker and topic prefix. It may hold ${VARIABLES}."
    )
    groups: dict[Name, Group] = Field(default_factory=dict)
    alerts: dict[Name, AlertRule] = Field(default_factory=dict)


class CamerasFile(SiteConfig, RecordingConfig):
    cameras: dict[Name, CameraEntry] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        validate_references(self.groups, self.alerts, {name: camera.zones for name, camera in self.cameras.items()})
        return self
