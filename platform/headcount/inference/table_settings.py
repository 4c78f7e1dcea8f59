"""Completing a run's camera settings from those that its count table stores, and storing the result."""

import re
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any

from headcount import storage
from headcount.cameras.config import Camera, Cameras, load_cameras, parse_cameras
from headcount.inference.count_options import CameraArguments
from headcount.inference.row_hashes import compute_geometry_hash
from headcount.media.discovery import is_container, is_image
from headcount.schemas.cameras import RecordingConfig
from headcount.tables import count_settings
from headcount.tables.count_repair import AreaCorrection, correct_densities
from headcount.tables.count_settings import DEFAULT_PREFIX, CameraVersion, RunSettings

_MAX_SOURCE_PREFIXES = 100
_COUNT_INDEPENDENT_KEYS = ("match", "lines", "ground")


class PrefixCameras(Cameras):
    """Matches a URI with the cameras of its longest prefix, for sources that were counted with different settings."""

    def __init__(self, cameras_by_prefix: dict[str, Cameras]) -> None:
        self._cameras_by_prefix = cameras_by_prefix
        self._prefix_lengths = sorted(set(map(len, cameras_by_prefix)), reverse=True)
        all_cameras = cameras_by_prefix.values()
        named_cameras = [camera for cameras in all_cameras for camera in (cameras.fallback, *cameras.values())]
        super().__init__({camera.name: camera for camera in named_cameras if camera.name is not None})

    def match_camera(self, uri: str) -> Camera:
        matches = (self._cameras_by_prefix.get(uri[:length]) for length in self._prefix_lengths)
        cameras = next((match for match in matches if match is not None), None)
        return self.fallback if cameras is None else cameras.match_camera(uri)


class TableSettings:
    """The stored settings of the table in `directory`. Changes are kept in memory until `commit_changes`."""

    def __init__(self, directory: str) -> None:
        self._directory, self._now = directory, datetime.now(UTC)
        self.history = count_settings.read_settings_history(directory)
        for version in self.history.camera_versions[-1:]:  # A new version must sort last, even under clock skew.
            self._now = max(self._now, version.stored_at + datetime.resolution)
        self._is_modified = False
        self._cameras_with_new_areas: list[Camera] = []
        self.has_cameras_file = False  # True if one applies to the run, whether it was named or stored.

    def resolve_cameras(self, sources: Sequence[storage.Location], arguments: CameraArguments) -> Cameras:
        """Return the cameras of `sources`. A setting that `arguments` omits is the one last used for that source."""
        source_prefixes = tuple(dict.fromkeys(map(_get_source_prefix, sources)))
        if len(source_prefixes) > _MAX_SOURCE_PREFIXES:  # A shell expanded a glob. Store only the files' directories.
            source_prefixes = tuple(dict.fromkeys(prefix[: prefix.rfind("/") + 1] for prefix in source_prefixes))
        nested_prefixes = [prefix for prefix in self.history.sources if prefix.startswith(source_prefixes)]
        default = self.history.get_settings(DEFAULT_PREFIX)
        # For a new source, an argument overrides the top-level keys of a cameras file that it only inherits.
        shared = {key: value for key, value in default.shared.items() if key not in arguments.recording}
        default = default.model_copy(update={"shared": shared})
        stored_by_prefix = {
            prefix: self._find_settings(prefix) or default for prefix in (*source_prefixes, *nested_prefixes)
        }
        resolved: dict[int, tuple[RunSettings, Cameras]] = {}  # By the identity of the stored settings.
        cameras_by_prefix = {}
        for prefix in sorted(stored_by_prefix, key=len):
            stored = stored_by_prefix[prefix]
            if id(stored) not in resolved:
                new_pair = self._apply_arguments(stored, arguments)
                resolved[id(stored)] = next((pair for pair in resolved.values() if pair[0] == new_pair[0]), new_pair)
            settings, cameras_by_prefix[prefix] = resolved[id(stored)]
            self._set_settings(prefix, settings)
            self.has_cameras_file |= arguments.zones is not None or bool(settings.camera_names)
        if arguments.zones is not None or (arguments.recording and arguments.camera is None):
            self._set_settings(DEFAULT_PREFIX, resolved[id(stored)][0].model_copy(update={"camera": None}))
        distinct_cameras = list({id(cameras): cameras for cameras in cameras_by_prefix.values()}.values())
        return distinct_cameras[0] if len(distinct_cameras) == 1 else PrefixCameras(cameras_by_prefix)

    def add_cameras(self, cameras: Cameras) -> None:
        """Make `cameras`, which are those of a cameras file, the table's default settings."""
        self._set_settings(DEFAULT_PREFIX, self._record_cameras(cameras, {}))

    def list_equivalent_fingerprints(self, camera: Camera) -> set[str]:
        """Return the fingerprints of the versions of `camera` that differ from it only in their areas."""
        expected = _strip_areas(_serialize_settings(camera))
        versions = (version for version in self.history.camera_versions if version.camera == camera.name)
        matches = {version.fingerprint for version in versions if _strip_areas(version.settings) == expected}
        return matches | {camera.fingerprint}

    def commit_changes(self, settings_hashes: Collection[str] = ()) -> None:
        """Correct the densities of zones whose area changed, and store the history.

        `settings_hashes` are those of the cameras' current shapes, and identify the rows of format version 1.
        """
        corrections = [
            AreaCorrection(camera.name, geometry_hash, settings_hashes, camera.geometry.areas_m2)
            for camera in self._cameras_with_new_areas
            if camera.name and camera.geometry and (geometry_hash := compute_geometry_hash(camera))
        ]
        if corrections:  # First, so that a run which is killed here is repeated.
            correct_densities(self._directory, corrections)
        if self._is_modified:
            count_settings.write_settings_history(self._directory, self.history)

    def _find_settings(self, prefix: str) -> RunSettings | None:
        """Return the settings of the longest stored source that `prefix` starts with."""
        matches = (prefix[:length] for length in range(len(prefix), 0, -1) if prefix[:length] in self.history.sources)
        match = next(matches, None)
        return None if match is None else self.history.get_settings(match)

    def _set_settings(self, prefix: str, settings: RunSettings) -> None:
        stored = self.history.get_settings(prefix) if prefix == DEFAULT_PREFIX else self._find_settings(prefix)
        if settings != (stored or RunSettings()):
            self.history.set_settings(prefix, settings, self._now)
            self._is_modified = True

    def _apply_arguments(self, stored: RunSettings, arguments: CameraArguments) -> tuple[RunSettings, Cameras]:
        recording = stored.arguments | arguments.recording
        if arguments.zones is not None:
            cameras = load_cameras(arguments.zones, **recording)
            settings = self._record_cameras(cameras, recording).model_copy(update={"camera": arguments.camera})
        else:
            changes: dict[str, Any] = {"arguments": recording, "camera": arguments.camera or stored.camera}
            if arguments.camera is not None and arguments.camera not in stored.camera_names:
                changes["camera_names"] = ()  # The name is only a label.
            settings = stored.model_copy(update=changes)
            defaults = RecordingConfig.validate_settings(recording, "the settings")
            source = f"the settings in {self._directory}" if stored.camera_names else "the settings"
            cameras = parse_cameras(self.history.get_cameras_document(settings), source, defaults)
            if not cameras:
                cameras = load_cameras(None, **recording | _select_recording_keys(settings.shared))
        return settings, cameras if settings.camera is None else cameras.select_camera(settings.camera)

    def _record_cameras(self, cameras: Cameras, recording: dict[str, Any]) -> RunSettings:
        """Add the cameras' new versions to the history. `recording` has the defaults that they were loaded with."""

        def strip_defaults(camera: Camera) -> dict[str, Any]:
            return {key: value for key, value in _serialize_settings(camera).items() if recording.get(key) != value}

        versions_by_camera: dict[str, list[CameraVersion]] = {name: [] for name in cameras}
        for version in self.history.camera_versions:
            versions_by_camera.get(version.camera, []).append(version)
        for name, camera in cameras.items():
            version = CameraVersion(
                camera=name,
                stored_at=self._now,
                entry=strip_defaults(camera) | ({"model": camera.connection.model} if camera.connection.model else {}),
                settings=_serialize_settings(camera),
                fingerprint=camera.fingerprint,
                geometry_hash=compute_geometry_hash(camera),
                areas_m2=camera.geometry.areas_m2 if camera.geometry else {},
            )
            earlier = versions_by_camera[name]
            if earlier and earlier[-1].entry == version.entry and any(v.settings == version.settings for v in earlier):
                continue
            self.history.camera_versions.append(version)
            self._is_modified = True
            earlier_areas = [item.areas_m2 for item in earlier if item.geometry_hash == version.geometry_hash]
            # Version 1 computed densities from a ground plane that has no camera height.
            has_dropped_areas = not earlier and camera.settings.ground and None in version.areas_m2.values()
            if has_dropped_areas or earlier_areas[-1:] not in ([], [version.areas_m2]):
                self._cameras_with_new_areas.append(camera)
        site = cameras.site.model_dump(mode="json", include={"groups", "alerts"}, exclude_defaults=True)
        shared = _select_recording_keys(strip_defaults(cameras.fallback)) | site
        return RunSettings(camera_names=tuple(cameras), shared=shared, arguments=recording)


def _get_source_prefix(source: storage.Location) -> str:
    """Return the text that the URI of each of the source's files starts with."""
    uri = storage.resolve_uri(source)
    if not is_image(uri) and not is_container(uri) and storage.is_directory(uri):
        return f"{uri.rstrip('/')}/"
    return re.split(r"[*?\[]", uri)[0] if re.search(r"[*?\[]", uri) and not storage.stat(uri) else uri


def _serialize_settings(camera: Camera) -> dict[str, Any]:
    return camera.settings.model_dump(mode="json", exclude_defaults=True)


def _select_recording_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in RecordingConfig.model_fields}


def _strip_areas(settings: dict[str, Any]) -> dict[str, Any]:
    polygons = {name: zone["polygon_xy"] for name, zone in settings.get("zones", {}).items()}
    return {key: value for key, value in settings.items() if key not in _COUNT_INDEPENDENT_KEYS} | {"zones": polygons}
