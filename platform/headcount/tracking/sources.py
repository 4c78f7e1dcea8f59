"""Finding the videos to count, and their cameras."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from headcount import storage
from headcount.cameras.config import Camera, Cameras
from headcount.errors import FrameRateError, SettingsError, StorageError
from headcount.media.discovery import NO_FILTER, FileFilter, find_files, is_archive, is_image, is_video, record_skipped
from headcount.progress import format_count
from headcount.schemas.summary import RunSummary
from headcount.storage import FileInfo

logger = logging.getLogger(__name__)


def find_videos(
    sources: Sequence[storage.Location], cameras: Cameras, file_filter: FileFilter, summary: RunSummary
) -> dict[Camera, list[FileInfo]]:
    """Return the videos of each camera that has lines, in the order of `sources` and then of their names.

    Other files are totaled in `summary`. Raise if no camera has lines, or if there are files but none can be counted.
    """
    names = [str(camera.name) for camera in (cameras.fallback, *cameras.values()) if camera.settings.lines]
    if not names:
        subject = "no camera has" if cameras.fallback.name is None else f"the camera {cameras.fallback.name!r} has no"
        raise SettingsError(f"{subject} lines; pass --zones with [cameras.NAME.lines.LINE] tables that have line_xy")
    files: dict[str, FileInfo] = {}
    skipped = Counter[str]()
    for source in sources:
        source_uri = storage.resolve_uri(source)
        for file in sorted(find_files([source], file_filter, skipped=skipped), key=_build_sort_key):
            if is_video(file.uri) or (file.uri == source_uri and not is_image(file.uri) and not is_archive(file.uri)):
                files.setdefault(file.uri, file)
            elif file.uri == source_uri:
                kind = "a still image" if is_image(file.uri) else "an archive"
                raise FrameRateError(f"{storage.escape_non_utf8(file.uri)} is {kind}; crossings need a video")
            else:
                record_skipped(skipped, file.uri)
    summary.skipped_by_suffix = dict(skipped)
    if not files and file_filter == NO_FILTER:
        raise StorageError(f"no videos found in {sources[0]}; crossings cannot be counted in still images")

    videos_by_camera: dict[Camera, list[FileInfo]] = {}
    for file in files.values():
        if (camera := cameras.match_camera(file.uri)).settings.lines:
            videos_by_camera.setdefault(camera, []).append(file)
        else:
            summary.without_camera += 1
    if files and not videos_by_camera:
        raise SettingsError(
            f"no video matches a camera that has lines ({', '.join(names):.100}); pass --camera, or give it a `match`"
        )
    if summary.without_camera:
        logger.warning("Skipped %s of no camera that has lines", format_count(summary.without_camera, "video"))
    return videos_by_camera


def _build_sort_key(file: FileInfo) -> str:
    """Pad numbers, so that part2 sorts before part10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), file.uri)
