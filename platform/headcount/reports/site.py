"""What a report needs from a cameras file: its groups, the thresholds of its alerts, and earlier geometries."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from headcount.cameras.config import load_cameras
from headcount.reports.thresholds import Threshold
from headcount.schemas.alerts import Area, ZonesByCamera
from headcount.schemas.cameras import SiteConfig
from headcount.storage import Location
from headcount.tables.count_settings import read_settings_history


@dataclass(frozen=True)
class Site:
    camera_names: tuple[str, ...] = ()  # Of the current cameras file.
    members_by_group: dict[str, list[Area]] = field(default_factory=dict)
    alert_thresholds: tuple[Threshold, ...] = ()
    stored_camera_names: frozenset[str] = frozenset()  # Of every cameras file that the table has stored.
    settings_by_hash: dict[str, dict[str, Any]] = field(default_factory=dict)  # By `geometry_hash`.

    def expand_groups(self, names: Iterable[str]) -> list[str]:
        """Replace each group's name with its members' cameras. A camera takes precedence over a group of its name."""
        groups = {name: members for name, members in self.members_by_group.items() if name not in self.camera_names}
        return list(dict.fromkeys(area.camera for name in names for area in groups.get(name, [Area(name)])))


def load_site(directory: str | None, zones: Location | None) -> Site:
    """Load the settings stored in the count table `directory`. The cameras file `zones` overrides the newest ones."""
    site = Site()
    if directory is not None:
        history = read_settings_history(directory)
        document = history.get_cameras_document()
        config = SiteConfig.validate_settings({key: document.get(key, {}) for key in ("groups", "alerts")}, directory)
        site = Site(
            stored_camera_names=frozenset(version.camera for version in history.camera_versions),
            settings_by_hash={
                item.geometry_hash: item.settings for item in history.camera_versions if item.geometry_hash
            },
        )
        if zones is None:
            entries: Mapping[str, Any] = document["cameras"]
            return _apply_config(site, config, {name: entry.get("zones", ()) for name, entry in entries.items()})
    if zones is None:
        return site
    cameras = load_cameras(zones)
    return _apply_config(site, cameras.site, {name: camera.settings.zones for name, camera in cameras.items()})


def _apply_config(site: Site, config: SiteConfig, zones_by_camera: ZonesByCamera) -> Site:
    thresholds = []
    for rule in config.alerts.values():
        targets: list[str | None] = ["/".join(filter(None, area)) for area in rule.resolve_areas(zones_by_camera)]
        thresholds += [Threshold(name, rule.raise_level, rule.threshold is None) for name in targets or [rule.group]]
    return replace(
        site,
        camera_names=tuple(zones_by_camera),
        members_by_group={name: group.resolve_members(zones_by_camera) for name, group in config.groups.items()},
        alert_thresholds=tuple(thresholds),
    )
