"""Loads a cameras file, and matches image URIs to its cameras."""

import fnmatch
import logging
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from headcount import storage
from headcount.errors import SettingsError
from headcount.schemas.cameras import CameraConnection, CameraSettings, CamerasFile, RecordingConfig, SiteConfig
from headcount.schemas.time_patterns import is_timezone_required
from headcount.schemas.validation import format_unknown_name_error
from headcount.storage.config_files import read_config_file

if TYPE_CHECKING:
    from headcount.cameras.geometry import ZoneGeometry

logger = logging.getLogger(__name__)


class Camera:
    """One camera's zones, lines, ignored regions and recording settings.

    The keywords are a camera's keys in a cameras file, except `model` and `stream_url`, which are in `connection`.
    """

    def __init__(self, name: str | None = None, connection: CameraConnection | None = None, /, **settings: Any) -> None:
        source = "the settings" if name is None else f"the camera {name!r}"
        self.name = name
        self.connection = connection or CameraConnection()
        self.settings = CameraSettings.validate_settings(settings, source)
        self.fingerprint = _compute_fingerprint(name, self.settings)
        if is_timezone_required(self.settings.time_pattern) and not self.settings.timezone:
            raise SettingsError(f"{source}: the time pattern needs a timezone, such as Europe/Berlin or UTC")
        self.geometry: ZoneGeometry | None = None
        if self.settings.frame_wh:
            from headcount.cameras import geometry  # Deferred: importing shapely is slow.

            try:
                self.geometry = geometry.ZoneGeometry(self.settings, self.settings.frame_wh)
            except SettingsError as error:
                raise SettingsError(f"{source}: {error}") from None


class Cameras(Mapping[str, Camera]):
    """The cameras of a cameras file, by name. `fallback` applies to the images that match none of them."""

    def __init__(
        self,
        cameras_by_name: Mapping[str, Camera] | None = None,
        fallback: Camera | None = None,
        site: SiteConfig | None = None,
    ) -> None:
        self.site = site or SiteConfig()
        self._cameras_by_name = dict(cameras_by_name or {})
        self.fallback = fallback or Camera()
        self._cameras_by_directory: dict[str, Camera] = {}
        self._glob_patterns: list[tuple[re.Pattern[str], Camera]] = []
        for name, camera in self._cameras_by_name.items():
            if glob := camera.settings.match:  # Anchored at the start of any path component.
                self._glob_patterns.append((re.compile(f"(?:^|/){fnmatch.translate(_fold_case(glob))}"), camera))
            elif self._cameras_by_directory.setdefault(_fold_case(name), camera) is not camera:
                raise SettingsError(f"two cameras are named {name!r}, apart from letter case")

    def __getitem__(self, name: str) -> Camera:
        return self._cameras_by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras_by_name)

    def __len__(self) -> int:
        return len(self._cameras_by_name)

    def match_camera(self, uri: str) -> Camera:
        """Return the camera whose glob matches `uri`, or the one named like its nearest directory, or `fallback`."""
        if not self._cameras_by_name:
            return self.fallback
        path = _fold_case(storage.strip_frame_time(uri))
        if matches := [camera for pattern, camera in self._glob_patterns if pattern.search(path)]:
            if len(matches) > 1:
                raise SettingsError(f"{uri} matches both the cameras {matches[0].name!r} and {matches[1].name!r}")
            return matches[0]
        directories = reversed(path.split("/")[:-1])
        return next(filter(None, map(self._cameras_by_directory.get, directories)), self.fallback)

    def select_camera(self, name: str) -> Cameras:
        """Return a mapping that assigns every image to the camera `name`. Without a cameras file, `name` is a label."""
        if self._cameras_by_name and name not in self:
            raise SettingsError(format_unknown_name_error("camera", name, list(self)))
        camera = self.get(name) or Camera(name, **self.fallback.settings.model_dump())
        return Cameras(None, camera, self.site)

    def get_settings(self, uri: str) -> CameraSettings:
        """Return the settings of the camera that `uri` matches."""
        return self.match_camera(uri).settings


def load_cameras(
    zones: storage.Location | None,
    *,
    timezone: str | None = None,
    time_pattern: str | None = None,
    frame_rate: float | None = None,
    capture_interval_seconds: float | None = None,
    zip_encoding: str | None = None,
) -> Cameras:
    """Load the cameras file `zones`, which is TOML or JSON.

    The keywords are defaults. The file's top-level keys override them, and a camera's keys override both.
    """
    arguments = {
        "timezone": timezone,
        "time_pattern": time_pattern,
        "frame_rate": frame_rate,
        "capture_interval_seconds": capture_interval_seconds,
        "zip_encoding": zip_encoding,
    }
    defaults = RecordingConfig.validate_settings(arguments, "the settings")
    if zones is None:
        return Cameras(fallback=Camera(**defaults.model_dump()))
    uri = storage.resolve_uri(zones)
    # An empty file is valid TOML. It may be from a failed write, and would clear a count table's stored cameras.
    if not (document := read_config_file(uri)) and not uri.lower().endswith(".json"):
        raise SettingsError(f"{uri} is empty; for a cameras file with no cameras, write the line [cameras]")
    cameras = parse_cameras(document, uri, defaults, posixpath.dirname(uri))
    _warn_about_missing_heights(cameras)
    return cameras


def parse_cameras(
    document: Mapping[str, Any], source: str, defaults: RecordingConfig | None = None, directory: str | None = None
) -> Cameras:
    """Validate the content of a cameras file. Errors start with `source`. Models are looked up in `directory` first."""
    cameras_file = CamerasFile.validate_settings(document, source)
    shared = (defaults or RecordingConfig()).model_dump(exclude_none=True)
    shared |= cameras_file.model_dump(include=set(RecordingConfig.model_fields), exclude_none=True)
    site = SiteConfig(**{key: getattr(cameras_file, key) for key in SiteConfig.model_fields})
    cameras = {}
    try:
        for name, entry in cameras_file.cameras.items():
            connection = CameraConnection(model=_resolve_model(entry.model, directory), stream_url=entry.stream_url)
            settings = entry.model_dump(exclude=set(CameraConnection.model_fields), exclude_none=True)
            cameras[name] = Camera(name, connection, **shared | settings)
        # A shared time_pattern needs no shared timezone if each camera has its own. The fallback then has neither.
        if cameras and is_timezone_required(shared.get("time_pattern")) and "timezone" not in shared:
            del shared["time_pattern"]
        return Cameras(cameras, Camera(**shared), site)
    except SettingsError as error:
        raise SettingsError(f"{source}: {error}") from None


def _warn_about_missing_heights(cameras: Cameras) -> None:
    for name, camera in cameras.items():
        if camera.settings.ground and camera.geometry and None in camera.geometry.areas_m2.values():
            logger.warning("The camera %r gives no per_m2 until its ground table has camera_height_m", name)


def _resolve_model(model: str | None, directory: str | None) -> str | None:
    """Return the URI of the model directory `model`, relative to `directory` or else to the working directory.

    A name that is neither, such as a bundled model's, is returned unchanged.
    """
    if model is None or directory is None or "://" in model:
        return model
    uris = map(storage.resolve_uri, (posixpath.join(directory, model.removeprefix("./")), model))
    return next((uri for uri in uris if storage.stat(f"{uri}/manifest.json")), model)


def _compute_fingerprint(name: str | None, settings: CameraSettings) -> str:
    """Serialize every setting that affects the camera's rows in a count table.

    The result is an input of the stored `settings_hash`, so changing a key, the order or the number format recounts
    every image. Unset values are omitted, which lets a new setting be appended without changing existing hashes.
    """
    ground = settings.ground
    values = _omit_unset(
        timezone=settings.timezone,
        time_pattern=settings.time_pattern,
        frame_wh=settings.frame_wh,
        zones={
            zone_name: _omit_unset(polygon_xy=zone.polygon_xy, area_m2=zone.area_m2)
            for zone_name, zone in settings.zones.items()
        },
        ignore_xy=settings.ignore_xy,
        ground=ground
        and _omit_unset(
            image_xy=ground.image_xy,
            metres_xy=ground.meters_xy,
            camera_height_m=ground.camera_height_m,
            point_height_m=ground.point_height_m or None,
        ),
        frame_rate=settings.frame_rate,
        capture_interval_seconds=settings.capture_interval_seconds,
        zip_encoding=settings.zip_encoding,
    )
    return f"{name!r} {to_json(values).decode()}"


def _omit_unset(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value not in (None, (), {})}


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
