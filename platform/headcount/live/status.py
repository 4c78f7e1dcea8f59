"""An immutable snapshot of what `watch` knows, from which the page, the metrics and the MQTT feed are rendered."""

from collections.abc import Mapping
from datetime import UTC, datetime

from pydantic import BaseModel

from headcount.live.alert_engine import EngineState
from headcount.live.camera_monitor import CameraMonitor, LiveState
from headcount.live.config import WatchConfig


class ZoneStatus(BaseModel):
    count: float | None
    per_m2: float | None
    has_area: bool


class CameraStatus(BaseModel):
    """The counts are None unless the state is `ok` or `view-changed`, so that an outage never reads as 0 people."""

    state: LiveState
    detail: str | None
    count: float | None
    zones: dict[str, ZoneStatus]
    crossings: dict[str, dict[str, int]]  # By line and direction, since `watch` started.
    captured_at: datetime | None
    latency_seconds: float | None
    interval_seconds: float | None
    trend: list[tuple[float, float]]


class AlertStatus(BaseModel):
    alert: str
    camera: str | None
    zone: str | None
    group: str | None
    raised_at: datetime | None  # None unless the alert is raised.
    text: str | None


class WatchStatus(BaseModel):
    time: datetime
    interval_seconds: float
    cameras: dict[str, CameraStatus] = {}
    groups: dict[str, float | None] = {}
    alerts: list[AlertStatus] = []
    pending_events: dict[str, int] = {}  # By destination.
    is_overloaded: bool = False
    warnings: list[str] = []


def build_camera_status(monitor: CameraMonitor, config: WatchConfig) -> CameraStatus:
    geometry, sample = config.tasks[monitor.name].camera.geometry, monitor.last_sample
    zones = {}
    for name, area_m2 in (geometry.areas_m2 if geometry else {}).items():
        count = _get_count(monitor, name)
        per_m2 = count / area_m2 if count is not None and area_m2 else None
        zones[name] = ZoneStatus(count=count, per_m2=per_m2, has_area=bool(area_m2))
    return CameraStatus(
        state=monitor.state,
        detail=monitor.detail,
        count=_get_count(monitor, None),
        zones=zones,
        crossings={
            line: {direction: monitor.crossing_counts[line, direction] for direction in ("in", "out")}
            for line in config.tasks[monitor.name].camera.settings.lines
        },
        captured_at=datetime.fromtimestamp(sample.timestamp, UTC) if sample else None,
        latency_seconds=monitor.latency_seconds,
        interval_seconds=monitor.sample_interval_seconds,
        trend=list(monitor.trend),
    )


def sum_groups(monitors: Mapping[str, CameraMonitor], config: WatchConfig) -> dict[str, float | None]:
    """Return each group's sum, or None if a member has no usable count."""
    sums: dict[str, float | None] = {}
    for name, areas in config.groups.items():
        counts = [count for area in areas if (count := _get_count(monitors[area.camera], area.zone)) is not None]
        sums[name] = sum(counts) if len(counts) == len(areas) else None
    return sums


def list_alert_statuses(state: EngineState, config: WatchConfig) -> list[AlertStatus]:
    return [
        AlertStatus(
            alert=target.name,
            camera=target.camera,
            zone=target.rule.zone,
            group=target.rule.group,
            raised_at=incident.time if (incident := state.alerts[target.key].incident) else None,
            text=incident.text if incident else None,
        )
        for target in config.alerts
    ]


def _get_count(monitor: CameraMonitor, zone: str | None) -> float | None:
    return reading.people if (reading := monitor.get_reading(zone)) else None
