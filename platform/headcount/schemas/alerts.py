"""Schemas of the `[groups]` and `[alerts]` tables of the cameras file, and of the events that alerts send."""

import re
from collections.abc import Collection, Mapping
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from headcount.schemas.validation import StrictModel, format_unknown_name_error

DEFAULT_CLEAR_FRACTION = 0.9
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MINUTES_PER_DAY = 24 * 60

type ZonesByCamera = Mapping[str, Collection[str]]


class ServicePeriod(NamedTuple):
    """A daily period that starts on one of `weekdays` (Monday is 0). It may end on the next day."""

    weekdays: frozenset[int]
    start_minute: int
    duration_minutes: int

    def contains(self, local_time: datetime) -> bool:
        day_offset, elapsed = divmod(local_time.hour * 60 + local_time.minute - self.start_minute, _MINUTES_PER_DAY)
        return elapsed < self.duration_minutes and (local_time.weekday() + day_offset) % 7 in self.weekdays


def _parse_weekday(name: str) -> int:
    for index, weekday in enumerate(_WEEKDAYS):
        if len(name) >= 2 and weekday.startswith(name):
            return index
    raise ValueError(f"unknown weekday {name!r}; expected Mon, Tue, Wed, Thu, Fri, Sat or Sun")


def parse_service_period(text: str) -> ServicePeriod:
    """Parse a period such as `08:00-20:00`, `Mon-Fri 08:00-20:00` or `Fri,Sat 22:00-03:00`."""
    normalized = re.sub(r" ?([-,]) ?", r"\1", " ".join(text.lower().replace("\N{EN DASH}", "-").split()))
    match = re.fullmatch(r"(?:([a-z,-]+) )?(\d\d?):([0-5]\d)-(\d\d?):([0-5]\d)", normalized)
    if match is None:
        raise ValueError(f"expected a period such as '08:00-20:00' or 'Mon-Fri 08:00-20:00', not {text!r}")
    start, end = int(match[2]) * 60 + int(match[3]), int(match[4]) * 60 + int(match[5])
    if start >= _MINUTES_PER_DAY or end > _MINUTES_PER_DAY or start == end:
        raise ValueError(f"expected two different times from 00:00 to 24:00, not {text!r}")
    weekdays: set[int] = set()
    for day_range in (match[1] or "mon-sun").split(","):
        first_name, _, last_name = day_range.partition("-")
        first, last = _parse_weekday(first_name), _parse_weekday(last_name or first_name)
        weekdays.update((first + offset) % 7 for offset in range((last - first) % 7 + 1))
    return ServicePeriod(frozenset(weekdays), start, (end - start) % _MINUTES_PER_DAY or _MINUTES_PER_DAY)


def _validate_service_period(text: str) -> str:
    parse_service_period(text)
    return text


class Area(NamedTuple):
    """A camera's zone, or its whole frame if `zone` is None."""

    camera: str
    zone: str | None = None


def _resolve_area(camera: str, zone: str | None, zones_by_camera: ZonesByCamera) -> Area:
    if camera not in zones_by_camera:
        raise ValueError(format_unknown_name_error("camera", camera, list(zones_by_camera)))
    if zone is not None and zone not in zones_by_camera[camera]:
        if not zones_by_camera[camera]:
            raise ValueError(f"unknown zone {zone!r}: camera {camera!r} has no zones")
        raise ValueError(f"camera {camera!r}: {format_unknown_name_error('zone', zone, list(zones_by_camera[camera]))}")
    return Area(camera, zone)


class Group(StrictModel):
    members: tuple[str, ...] = Field(
        min_length=1, max_length=1000, description="The cameras and zones to sum, as `camera` or `camera/zone`."
    )

    def resolve_members(self, zones_by_camera: ZonesByCamera) -> list[Area]:
        """Return the members as areas. Raise ValueError if one is unknown, or would be summed twice."""
        areas: list[Area] = []
        for member in self.members:
            # A camera's name may itself contain "/".
            separators = [match.start() for match in re.finditer("/", member)]
            index = next((index for index in separators if member[:index] in zones_by_camera), member.rfind("/"))
            if member in zones_by_camera or index < 0:
                areas.append(_resolve_area(member, None, zones_by_camera))
            else:
                areas.append(_resolve_area(member[:index], member[index + 1 :], zones_by_camera))
        for member, area in zip(self.members, areas, strict=True):
            if areas.count(area) > 1 or (area.zone is not None and Area(area.camera) in areas):
                raise ValueError(f"member {member!r} would be summed twice")
        return areas


class AlertRule(StrictModel):
    camera: str | None = Field(default=None, description="A camera's name, or a glob. Each match has its own alert.")
    group: str | None = Field(default=None, description="A group's name, instead of `camera`.")
    zone: str | None = Field(default=None, description="A zone of the camera. Default: the whole frame.")
    threshold: float | None = Field(default=None, gt=0, description="Raise at this number of people or more.")
    threshold_per_m2: float | None = Field(
        default=None, gt=0, description="Raise at this number of people per square meter or more."
    )
    clear_threshold: float | None = Field(
        default=None, gt=0, description="Clear below this value, in the threshold's unit. Default: 90% of it."
    )
    min_duration_seconds: float = Field(
        default=0, ge=0, le=86_400, description="How long the value must stay past a threshold, to raise or to clear."
    )
    service_hours: Annotated[
        tuple[Annotated[str, AfterValidator(_validate_service_period)], ...],
        BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
    ] = Field(default=(), description="When the alert may be raised, such as 'Mon-Fri 08:00-20:00'. Default: always.")
    heatmap: Literal["none", "private", "full"] = Field(
        default="none",
        description="The heat map to send with a `raised` event. `private` blurs the frame; `full` shows faces.",
    )

    @model_validator(mode="after")
    def _validate_choices(self) -> Self:
        if (self.camera is None) == (self.group is None):
            raise ValueError("expected exactly one of camera and group")
        if self.group is not None and (self.zone is not None or self.heatmap != "none"):
            raise ValueError("zone and heatmap apply only to a camera, not to a group")
        if (self.threshold is None) == (self.threshold_per_m2 is None):
            raise ValueError("expected exactly one of threshold and threshold_per_m2")
        if self.clear_level > self.raise_level:
            raise ValueError(f"clear_threshold={self.clear_level:g} is above the threshold, {self.raise_level:g}")
        return self

    @property
    def raise_level(self) -> float:
        return self.threshold or self.threshold_per_m2 or 0.0

    @property
    def clear_level(self) -> float:
        return self.clear_threshold or DEFAULT_CLEAR_FRACTION * self.raise_level

    @property
    def unit(self) -> Literal["people", "people_per_m2"]:
        return "people" if self.threshold_per_m2 is None else "people_per_m2"

    def is_in_service(self, local_time: datetime) -> bool:
        return not self.service_hours or any(
            parse_service_period(period).contains(local_time) for period in self.service_hours
        )

    def resolve_areas(self, zones_by_camera: ZonesByCamera) -> list[Area]:
        """Return the area of each camera that `camera` matches. A glob skips the cameras that lack `zone`."""
        if self.camera is None:
            return []
        matches = [name for name in zones_by_camera if fnmatchcase(name, self.camera)]
        if self.camera in zones_by_camera or not matches:
            matches = [self.camera]
        with_zone = [name for name in matches if self.zone in zones_by_camera.get(name, ())]
        return [_resolve_area(name, self.zone, zones_by_camera) for name in with_zone or matches]


def validate_references(
    groups: Mapping[str, Group], alerts: Mapping[str, AlertRule], zones_by_camera: ZonesByCamera
) -> None:
    """Raise ValueError if a group or an alert names an unknown camera, zone or group."""
    key = ""
    try:
        for name, group in groups.items():
            key = f"groups.{name}"
            group.resolve_members(zones_by_camera)
        for name, rule in alerts.items():
            key = f"alerts.{name}"
            rule.resolve_areas(zones_by_camera)
            if rule.group is not None and rule.group not in groups:
                raise ValueError(format_unknown_name_error("group", rule.group, list(groups)))
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


class AlertEvent(StrictModel):
    """The JSON object that the webhook and the MQTT broker receive."""

    schema_version: Literal[1] = 1
    id: str = Field(description="Identifies this event. A redelivery has the same id, also after a restart.")
    incident_id: str = Field(description="The id of the `raised` or `camera-offline` event that began the incident.")
    event: Literal["raised", "cleared", "camera-offline", "camera-online"]
    time: datetime = Field(description="When the event occurred, in UTC.")
    text: str = Field(description="A one-line description.")
    alert: str | None = Field(default=None, description="The alert's name in the cameras file.")
    camera: str | None = None
    zone: str | None = None
    group: str | None = None
    value: float | None = Field(default=None, description="The measured value, in `unit`.")
    threshold: float | None = None
    unit: Literal["people", "people_per_m2"] | None = None
    reason: str | None = Field(default=None, description="Why a camera is offline, or why an alert ended early.")
    heatmap_jpeg_base64: str | None = None
