"""Prometheus metrics. An unknown count has no series, so that a dashboard shows a gap instead of a stale value."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headcount.live.camera_monitor import LiveState
from headcount.live.status import WatchStatus

_GAUGES = {
    "camera_people": ("People in the whole frame.", ["camera"]),
    "zone_people": ("People in a zone.", ["camera", "zone"]),
    "zone_people_per_m2": ("People per square meter in a zone.", ["camera", "zone"]),
    "group_people": ("The sum of a group's members.", ["group"]),
    "camera_state": ("1 for the camera's current state, and 0 for the others.", ["camera", "state"]),
    "camera_last_frame_timestamp_seconds": ("When the last counted frame arrived.", ["camera"]),
    "camera_latency_seconds": ("From the last frame's arrival to its count.", ["camera"]),
    "camera_interval_seconds": ("Between the last two counted frames.", ["camera"]),
    "alert_raised": ("1 while an alert is raised.", ["alert", "camera", "zone", "group"]),
    "pending_events": ("Events that a destination has not acknowledged.", ["destination"]),
    "watch_overloaded": ("1 while the cameras are sampled less often than requested.", []),
}


class StatusCollector(Collector):
    def __init__(self, get_status: Callable[[], WatchStatus]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        gauges = {
            name: GaugeMetricFamily(f"headcount_{name}", description, labels=labels)
            for name, (description, labels) in _GAUGES.items()
        }
        for name, labels, value in _iter_gauge_values(status):
            if value is not None:
                gauges[name].add_metric(labels, value)
        yield from gauges.values()
        crossings = CounterMetricFamily(
            "headcount_line_crossings", "People who crossed a line.", labels=["camera", "line", "direction"]
        )
        for name, camera in status.cameras.items():
            for line, counts in camera.crossings.items():
                for direction, count in counts.items():
                    crossings.add_metric([name, line, direction], count)
        yield crossings


def _iter_gauge_values(status: WatchStatus) -> Iterator[tuple[str, list[str], float | None]]:
    for name, camera in status.cameras.items():
        timestamp = camera.captured_at.timestamp() if camera.captured_at else None
        yield "camera_people", [name], camera.count
        yield "camera_last_frame_timestamp_seconds", [name], timestamp
        yield "camera_latency_seconds", [name], camera.latency_seconds
        yield "camera_interval_seconds", [name], camera.interval_seconds
        for state in get_args(LiveState):
            yield "camera_state", [name, state], float(camera.state == state)
        for zone_name, zone in camera.zones.items():
            yield "zone_people", [name, zone_name], zone.count
            yield "zone_people_per_m2", [name, zone_name], zone.per_m2
    for name, count in status.groups.items():
        yield "group_people", [name], count
    for alert in status.alerts:
        labels = [alert.alert, alert.camera or "", alert.zone or "", alert.group or ""]
        yield "alert_raised", labels, float(alert.raised_at is not None)
    for destination, event_count in status.pending_events.items():
        yield "pending_events", [destination], event_count
    yield "watch_overloaded", [], float(status.is_overloaded)
