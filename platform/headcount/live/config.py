"""Resolves a cameras file into what `watch` runs: a task for each stream, and an alert for each rule and target."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote, unquote, urlsplit
from zoneinfo import ZoneInfo

from headcount.cameras.config import Camera, Cameras, load_cameras
from headcount.errors import SettingsError
from headcount.inference.counter_pool import CameraModels
from headcount.live.urls import SecretUrl, resolve_url
from headcount.models.model_directory import Model
from headcount.schemas.alerts import AlertRule, Area, ZonesByCamera
from headcount.storage import Location

STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https")


@dataclass(frozen=True)
class CameraTask:
    name: str
    camera: Camera
    url: SecretUrl
    model: Model
    needs_heatmap: bool

    @property
    def source_uri(self) -> str:
        """Names the camera and not its stream, so that no credential can reach a table."""
        return f"live://{quote(self.name, safe='')}"


@dataclass(frozen=True)
class AlertTarget:
    """One rule applied to one camera or group."""

    name: str
    rule: AlertRule
    areas: tuple[Area, ...]
    divisor: float  # The total area in square meters for `threshold_per_m2`, and 1 for `threshold`.
    timezone: str | None

    @property
    def camera(self) -> str | None:
        return None if self.rule.group is not None else self.areas[0].camera

    @property
    def key(self) -> str:
        """Identifies the alert in the stored state. A changed threshold keeps the key, and so the open incident."""
        return repr((self.name, self.camera, self.rule.zone, self.rule.group))

    def is_in_service(self, timestamp: float) -> bool:
        return self.rule.is_in_service(datetime.fromtimestamp(timestamp, ZoneInfo(self.timezone or "UTC")))


@dataclass(frozen=True)
class WatchConfig:
    cameras: Cameras
    tasks: dict[str, CameraTask]
    groups: dict[str, tuple[Area, ...]]  # Those whose members all have a stream.
    alerts: tuple[AlertTarget, ...]
    webhook_url: SecretUrl | None
    mqtt_url: SecretUrl | None


def load_watch_config(uri: str, default_model: Location) -> WatchConfig:
    """Load the cameras file at `uri` and its models. Raise a HeadcountError for any error that needs no connection."""
    cameras = load_cameras(uri)
    try:
        return _resolve_config(cameras, default_model)
    except SettingsError as error:
        raise SettingsError(f"{uri}: {error}") from None


def get_topic_prefix(mqtt_url: SecretUrl) -> str:
    return unquote(urlsplit(mqtt_url.value).path).strip("/") or "headcount"


def _resolve_config(cameras: Cameras, default_model: Location) -> WatchConfig:
    site = cameras.site
    urls = {
        name: resolve_url(camera.connection.stream_url, STREAM_SCHEMES, f"cameras.{name}.stream_url")
        for name, camera in cameras.items()
        if camera.connection.stream_url is not None
    }
    if not urls:
        raise SettingsError("no camera has a stream_url; expected one in a table such as [cameras.north]")
    webhook_url, mqtt_url = (
        None if template is None else resolve_url(template, schemes, key)
        for key, template, schemes in (
            ("webhook_url", site.webhook_url, ("http", "https")),
            ("mqtt_url", site.mqtt_url, ("mqtt", "mqtts")),
        )
    )
    if mqtt_url and re.search(r"[+#\0]", get_topic_prefix(mqtt_url)):
        raise SettingsError("mqtt_url: its path is the topic prefix, which cannot contain + or #")
    zones_by_camera = {name: list(camera.settings.zones) for name, camera in cameras.items()}
    groups = {name: tuple(group.resolve_members(zones_by_camera)) for name, group in site.groups.items()}
    alerts = []
    for name, rule in site.alerts.items():
        for areas in _list_rule_areas(name, rule, groups, zones_by_camera, urls):
            alerts.append(_build_alert_target(name, rule, areas, cameras))
    heatmap_cameras = {alert.camera for alert in alerts if alert.rule.heatmap != "none"}
    models = CameraModels.load(default_model, cameras)
    tasks = {
        name: CameraTask(name, cameras[name], url, models.get_model(cameras[name]), name in heatmap_cameras)
        for name, url in urls.items()
    }
    live_groups = {name: areas for name, areas in groups.items() if all(area.camera in urls for area in areas)}
    return WatchConfig(cameras, tasks, live_groups, tuple(alerts), webhook_url, mqtt_url)


def _list_rule_areas(
    name: str,
    rule: AlertRule,
    groups: Mapping[str, tuple[Area, ...]],
    zones_by_camera: ZonesByCamera,
    urls: Mapping[str, SecretUrl],
) -> list[tuple[Area, ...]]:
    """Return the areas to sum for each alert of `rule`. A glob skips the cameras that have no stream."""
    targets = [(area,) for area in rule.resolve_areas(zones_by_camera)] if rule.group is None else [groups[rule.group]]
    if live_targets := [areas for areas in targets if all(area.camera in urls for area in areas)]:
        return live_targets
    camera = next(area.camera for area in targets[0] if area.camera not in urls)
    raise SettingsError(f"alerts.{name}: the camera {camera!r} has no stream_url")


def _build_alert_target(name: str, rule: AlertRule, areas: tuple[Area, ...], cameras: Cameras) -> AlertTarget:
    timezones = {cameras[area.camera].settings.timezone for area in areas}
    if rule.service_hours and (len(timezones) > 1 or None in timezones):
        raise SettingsError(
            f'alerts.{name}: service_hours needs one timezone for its cameras, such as timezone = "Europe/Berlin"'
        )
    divisor = 1.0
    if rule.threshold_per_m2 is not None:
        divisor = sum(_get_area_m2(name, area, cameras[area.camera]) for area in areas)
    return AlertTarget(name, rule, areas, divisor, timezones.pop())


def _get_area_m2(alert_name: str, area: Area, camera: Camera) -> float:
    if area.zone is None or camera.geometry is None:
        raise SettingsError(
            f"alerts.{alert_name}: threshold_per_m2 needs a zone of the camera {area.camera!r}, "
            "since a whole frame has no floor area"
        )
    if not (area_m2 := camera.geometry.areas_m2[area.zone]):
        raise SettingsError(
            f"alerts.{alert_name}: threshold_per_m2 needs the floor area of the zone {area.zone!r} of the camera "
            f"{area.camera!r}; set its area_m2, or the camera's ground with camera_height_m"
        )
    return area_m2
