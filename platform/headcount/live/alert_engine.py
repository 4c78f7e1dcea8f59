"""The state machines of threshold alerts and camera outages. They take the time as an argument, and do no I/O."""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic import BaseModel

from headcount.live.camera_monitor import CameraMonitor, Reading
from headcount.live.config import AlertTarget
from headcount.schemas.alerts import AlertEvent

_MIN_OUTAGE_SECONDS = 10  # A shorter outage, such as a reconnection, sends no event.
_MAX_EVIDENCE_GAP_SECONDS = 60


class AlertState(BaseModel):
    """Stored across restarts."""

    incident: AlertEvent | None = None  # The `raised` event, until the alert is cleared.
    above_since: float | None = None  # Set until the minimum duration has elapsed.
    last_above_time: float = 0
    # At `last_above_time`. A gray privacy mask makes every frame of a camera look corrupt.
    missing_cameras: set[str] = set()
    corrupt_cameras: set[str] = set()


class EngineState(BaseModel):
    alerts: dict[str, AlertState] = {}  # By `AlertTarget.key`.
    outages: dict[str, AlertEvent] = {}  # The `camera-offline` event of each camera that is offline.


class _Measurement(NamedTuple):
    """The sum of an alert's areas. It is a lower bound if a camera's count is missing or its frame is corrupt."""

    value: float
    timestamp: float
    readings: list[Reading]
    missing_cameras: set[str]
    corrupt_cameras: set[str]


class AlertEngine:
    def __init__(self, state: EngineState, interval_seconds: float) -> None:
        self.state = state
        self._interval_seconds = interval_seconds
        self._targets_by_camera: dict[str, list[AlertTarget]] = {}
        self._below_since: dict[str, float] = {}  # Not stored: clearing needs uninterrupted evidence.

    def set_targets(self, targets: Sequence[AlertTarget], camera_names: Sequence[str], now: float) -> list[AlertEvent]:
        """Apply a new cameras file. Return a `cleared` event for each open incident whose rule it no longer has."""
        self._targets_by_camera = defaultdict(list)
        for target in targets:
            for camera in {area.camera for area in target.areas}:
                self._targets_by_camera[camera].append(target)
        previous = self.state.alerts
        self.state.alerts = {target.key: previous.pop(target.key, AlertState()) for target in targets}
        self.state.outages = {name: event for name, event in self.state.outages.items() if name in camera_names}
        self._below_since.clear()
        reason = "the alert was removed from the cameras file"
        return [
            _end_incident(item.incident, "cleared", now, f"{item.incident.alert}: {reason}", value=None, reason=reason)
            for item in previous.values()
            if item.incident
        ]

    def evaluate_alerts(self, camera: str, monitors: Mapping[str, CameraMonitor]) -> list[AlertEvent]:
        """Advance each alert that depends on `camera`, after its monitor has changed."""
        events = (self._evaluate_target(target, monitors) for target in self._targets_by_camera.get(camera, ()))
        return [event for event in events if event]

    def list_deadlines(self, camera: str) -> list[float]:
        """Return the times at which a count of `camera` would raise an alert whose minimum duration is running."""
        return [
            above_since + target.rule.min_duration_seconds
            for target in self._targets_by_camera.get(camera, ())
            if (above_since := self.state.alerts[target.key].above_since) is not None
        ]

    def evaluate_outage(self, monitor: CameraMonitor, now: float) -> AlertEvent | None:
        name, outages = monitor.name, self.state.outages
        if monitor.unusable_since is None:
            # After a restart, the first frame of a camera that is still frozen repeats no earlier one.
            if name not in outages or (outages[name].reason == "frozen" and not monitor.has_frame_changed):
                return None
            return _end_incident(outages.pop(name), "camera-online", now, f"{name} is online", reason=None)
        if name in outages or monitor.state == "connecting" or now - monitor.unusable_since < _MIN_OUTAGE_SECONDS:
            return None
        targets = self._targets_by_camera.get(name, ())
        if monitor.state == "dark" and targets and not any(self._is_armed(target, now) for target in targets):
            return None  # The lights are off outside service hours.
        text = f"{name} is {monitor.state}: {monitor.detail}"
        outages[name] = _start_incident("camera-offline", now, text, camera=name, reason=monitor.state)
        return outages[name]

    def _is_armed(self, target: AlertTarget, now: float) -> bool:
        return target.is_in_service(now) or self.state.alerts[target.key].incident is not None

    def _evaluate_target(self, target: AlertTarget, monitors: Mapping[str, CameraMonitor]) -> AlertEvent | None:
        measurement = _measure_target(target, monitors)
        if incident := self.state.alerts[target.key].incident:
            return self._evaluate_clearing(target, measurement, incident)
        intervals = (monitors[area.camera].sample_interval_seconds or 0 for area in target.areas)
        max_gap_seconds = _MAX_EVIDENCE_GAP_SECONDS + 3 * max(self._interval_seconds, *intervals)
        return self._evaluate_raising(target, measurement, max_gap_seconds)

    def _evaluate_clearing(
        self, target: AlertTarget, measurement: _Measurement, incident: AlertEvent
    ) -> AlertEvent | None:
        rule, state = target.rule, self.state.alerts[target.key]
        value, timestamp, readings, missing_cameras, corrupt_cameras = measurement
        if missing_cameras or corrupt_cameras - state.corrupt_cameras or value >= rule.clear_level:
            self._below_since.pop(target.key, None)
            return None
        below_since = max(self._below_since.get(target.key, timestamp), *(item.usable_since for item in readings))
        self._below_since[target.key] = below_since
        # Every member must show a further, different frame. A stream that froze or shows a still image cannot.
        confirmed_seconds = min(reading.changed_at for reading in readings) - below_since
        if confirmed_seconds <= 0 or confirmed_seconds < rule.min_duration_seconds:
            return None
        del self._below_since[target.key]
        state.incident = None
        text = _describe_value(target, value, f"below {rule.clear_level:g}")
        return _end_incident(
            incident, "cleared", timestamp, text, value=value, threshold=rule.clear_level, unit=rule.unit
        )

    def _evaluate_raising(
        self, target: AlertTarget, measurement: _Measurement, max_gap_seconds: float
    ) -> AlertEvent | None:
        rule, state = target.rule, self.state.alerts[target.key]
        value, timestamp, _, missing_cameras, corrupt_cameras = measurement
        if value < rule.raise_level or not target.is_in_service(timestamp):
            # Keep the timer only if a new camera error may explain the lower value.
            if missing_cameras <= state.missing_cameras and corrupt_cameras <= state.corrupt_cameras:
                state.above_since = None
            return None
        if state.above_since is None or timestamp - state.last_above_time > max_gap_seconds:
            state.above_since = timestamp
        state.last_above_time = timestamp
        state.missing_cameras, state.corrupt_cameras = missing_cameras, corrupt_cameras
        if timestamp - state.above_since < rule.min_duration_seconds:
            return None
        state.above_since = None
        state.incident = _start_incident(
            "raised",
            timestamp,
            _describe_value(target, value, f"at or above {rule.raise_level:g}"),
            alert=target.name,
            camera=target.camera,
            zone=rule.zone,
            group=rule.group,
            value=value,
            threshold=rule.raise_level,
            unit=rule.unit,
        )
        return state.incident


def _measure_target(target: AlertTarget, monitors: Mapping[str, CameraMonitor]) -> _Measurement:
    pairs = [(area.camera, monitors[area.camera].get_reading(area.zone)) for area in target.areas]
    readings = [reading for _, reading in pairs if reading]
    return _Measurement(
        value=sum(reading.people for reading in readings) / target.divisor,
        timestamp=max((reading.timestamp for reading in readings), default=0),
        readings=readings,
        missing_cameras={camera for camera, reading in pairs if reading is None},
        corrupt_cameras={camera for camera, reading in pairs if reading and reading.is_corrupt},
    )


def _describe_value(target: AlertTarget, value: float, comparison: str) -> str:
    subject = "/".join(filter(None, (target.rule.group, target.camera, target.rule.zone)))
    amount = f"{value:.1f} people" if target.rule.unit == "people" else f"{value:.2f} people per m²"
    return f"{target.name}: {subject} has {amount}, {comparison}"


def _start_incident(event: Any, timestamp: float, text: str, **fields: Any) -> AlertEvent:
    event_id, time = str(uuid.uuid7()), datetime.fromtimestamp(timestamp, UTC)
    return AlertEvent(id=event_id, incident_id=event_id, event=event, time=time, text=text, **fields)


def _end_incident(incident: AlertEvent, event: str, timestamp: float, text: str, **fields: Any) -> AlertEvent:
    # The id derives from the incident's, so it is the same even if a crash makes the incident end twice.
    event_id, time = str(uuid.uuid5(uuid.UUID(incident.id), event)), datetime.fromtimestamp(timestamp, UTC)
    return incident.model_copy(update={"id": event_id, "event": event, "time": time, "text": text, **fields})
