"""Resolves an image's capture time from its path or its metadata. The time zone is never guessed."""

import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from headcount.media.path_times import PathTime, parse_common_time, parse_pattern_time
from headcount.media.time_fields import AmbiguousTimeError, UnknownTimeFormatError
from headcount.schemas.cameras import RecordingConfig
from headcount.storage import strip_frame_time

_MAX_PATH_LENGTH = 1024  # Only the end of a longer path is searched.
_MAX_DISAGREEMENT = timedelta(minutes=20)  # Less than the difference between any two common time zones.
_TIMELAPSE_PATTERN = re.compile(r"time[-_ ]?lapse", re.IGNORECASE)
_UTC_NAME_PREFIX = "PXL_"  # Pixel phones name their files in UTC.


class CaptureTime(NamedTuple):
    utc: datetime | None = None
    # True if the path has two readings, if it contradicts EXIF, or if a DST transition repeats or skips the local time.
    is_uncertain: bool = False
    problem: str | None = None  # Why `utc` is None although there may be a time. It does not contain the path.


def resolve_capture_time(
    config: RecordingConfig, path: str, metadata_time: datetime | None, video_seconds: float | None = None
) -> CaptureTime:
    """Return the first valid time of: `config.time_pattern` in `path`, `metadata_time`, a common format in `path`.

    For a video, `metadata_time` has the lowest priority, because it is often the export time.
    """
    path = strip_frame_time(path)[-_MAX_PATH_LENGTH:]
    name, zone = path.rpartition("/")[2], ZoneInfo(config.timezone) if config.timezone else None
    if video_seconds and not config.capture_interval_seconds and _TIMELAPSE_PATTERN.search(name):
        return CaptureTime(problem="the video is named as a timelapse; pass --capture-interval")
    try:
        configured_time = parse_pattern_time(config.time_pattern, path, zone) if config.time_pattern else None
        if result := _convert_to_utc(configured_time, zone, video_seconds):
            return result
        path_time, path_error = parse_common_time(path, zone), None
    except UnknownTimeFormatError as error:
        path_time, path_error = None, error
    if path_time and name.startswith(_UTC_NAME_PREFIX):
        path_time = PathTime(path_time.time.replace(tzinfo=path_time.time.tzinfo or UTC))
    if metadata_time is None:
        candidates = [path_time]
    elif video_seconds is None:
        is_contradicted = path_time is not None and _is_contradiction(metadata_time, path_time.time, zone)
        candidates = [PathTime(metadata_time, is_contradicted), path_time]
    else:
        candidates = [path_time, PathTime(metadata_time, isinstance(path_error, AmbiguousTimeError))]
    for candidate in candidates:
        if result := _convert_to_utc(candidate, zone, video_seconds):
            return result
    if config.time_pattern and not isinstance(path_error, AmbiguousTimeError):
        return CaptureTime(problem=f"the path has no valid match for time_pattern={config.time_pattern!r}")
    if path_error:
        return CaptureTime(problem=f"{path_error}; pass --time-pattern")
    if any(candidates) and not zone:
        return CaptureTime(problem="the time has no UTC offset; pass --timezone")
    return CaptureTime()


def _convert_to_utc(source: PathTime | None, zone: ZoneInfo | None, video_seconds: float | None) -> CaptureTime | None:
    # A year outside this range means that the camera's clock was not set.
    if not (source and 1970 < source.time.year < 3000 and (source.time.tzinfo or zone)):
        return None
    time = source.time.replace(tzinfo=source.time.tzinfo or zone)
    is_in_transition = time.utcoffset() != time.replace(fold=1).utcoffset()
    try:
        utc = time.astimezone(UTC) + timedelta(seconds=video_seconds or 0)
    except OverflowError:
        return None
    return CaptureTime(utc, source.is_uncertain or is_in_transition)


def _is_contradiction(exif_time: datetime, path_time: datetime, zone: ZoneInfo | None) -> bool:
    """Return True if the times are different instants, and, if `path_time` is naive, also different local times."""
    if not path_time.tzinfo and abs(exif_time.replace(tzinfo=None) - path_time) <= _MAX_DISAGREEMENT:
        return False
    exif_zone = exif_time.tzinfo or zone
    path_zone = path_time.tzinfo or zone or exif_zone
    if exif_zone is None:
        return False
    return abs(exif_time.replace(tzinfo=exif_zone) - path_time.replace(tzinfo=path_zone)) > _MAX_DISAGREEMENT
