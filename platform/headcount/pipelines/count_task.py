"""Counting one task's images, and relating each result to the rows that the count table already has."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from headcount import storage
from headcount.cameras.config import Camera
from headcount.errors import RETRYABLE_ERROR_CODES, ErrorCode, HeadcountError
from headcount.inference.batch import DecodedSource, count_images
from headcount.inference.counter_pool import CounterPool
from headcount.inference.records import build_count_record
from headcount.media.image_decoder import DecodedImage
from headcount.media.loader import FetchResult
from headcount.media.timestamps import resolve_capture_time
from headcount.pipelines.count_targets import CountTarget, CountTargets
from headcount.schemas.count_record import CountRecord
from headcount.storage import FileInfo
from headcount.tables.count_revisions import Row
from headcount.tables.stored_frames import StoredFrames, strip_modification_time


class CountOutput(NamedTuple):
    """One image's record and the rows to append for it. `record` is None if the table has the result already."""

    record: CountRecord | None
    rows: list[Row]
    is_retry: bool = False


class CountTask:
    """`previous_rows` has the stored counts and errors of the task's images, by URI."""

    def __init__(self, targets: CountTargets, frames: StoredFrames, previous_rows: dict[str, list[Row]]) -> None:
        self._targets, self._frames, self._previous_rows = targets, frames, previous_rows
        self._cameras = targets.options.cameras
        all_settings = (camera.settings for camera in self._cameras.values())
        self._time_configs = {(settings.timezone, settings.time_pattern): settings for settings in all_settings}
        self._reviewed: dict[str, tuple[Camera, Collection[str]]] = {}  # By URI: the camera and the file identities.

    def count_sources(
        self, counters: CounterPool, sources: Iterable[FetchResult], *, batch_size: int | None = None
    ) -> Iterator[CountOutput]:
        options = self._targets.options
        for record in count_images(counters, sources, options, batch_size=batch_size, review=self._review_source):
            camera, file_identities = self._reviewed.pop(record.uri)
            if record.is_tombstone:
                yield CountOutput(None, [])
            else:
                yield self._build_output(record, self._targets.get_target(record.uri, camera), file_identities)

    def build_container_output(self, container: FileInfo, error: HeadcountError | None) -> CountOutput:
        """Return the container's own error, or else the tombstones for its earlier errors."""
        camera = self._cameras.match_camera(container.uri)
        target = self._targets.get_target(container.uri, camera)
        record = build_count_record(container.uri, target.model.name, error, camera, version=container.version)
        output = self._build_output(record, target, ())
        is_known = not output.rows and not record.is_retryable
        return output._replace(record=None) if record.is_tombstone or is_known else output

    def _build_output(self, record: CountRecord, target: CountTarget, file_identities: Collection[str]) -> CountOutput:
        previous_rows = self._previous_rows.get(record.uri, [])
        newest = self._find_newest_row(previous_rows, target)
        has_same_error = False
        if newest and newest["version"] == record.version and newest["settings_hash"] in target.equivalent_hashes:
            has_same_error = newest["error_code"] is not None and newest["error_code"] == record.error_code
        is_retry = bool(
            newest and newest["error_code"] in RETRYABLE_ERROR_CODES and newest["version"] == record.version
        )
        has_count = any(row["count"] is not None for row in previous_rows)
        if has_same_error or record.error_code == ErrorCode.ARCHIVED or (record.is_retryable and has_count):
            return CountOutput(record, [], is_retry)  # Without a new row, the next run makes the same decision.
        row = record.to_row(target.weights_hash, target.settings_hash, target.geometry_hash)
        is_renamed = partial(self._is_camera_renamed, record.camera)
        return CountOutput(record, self._frames.revise_rows(row, previous_rows, file_identities, is_renamed), is_retry)

    def _is_camera_renamed(self, new_name: str | None, stored: Row) -> bool:
        """Return True if the cameras file no longer has the camera of `stored`, and matches no third one to it."""
        if not self._cameras or stored["camera"] is None or stored["camera"] in self._cameras:
            return False
        return self._cameras.match_camera(stored["uri"]).name in (None, new_name)

    def _review_source(self, item: DecodedSource) -> DecodedSource:
        uri, file_identities = storage.escape_non_utf8(item.source.uri), self._identify_file(item.source)
        if item.camera.name is None and self._cameras:
            item = item._replace(camera=self._find_original_camera(uri, item, file_identities) or item.camera)
        self._reviewed[uri] = (item.camera, file_identities)
        return item._replace(image=None) if self._is_unchanged_frame(uri, item) else item

    def _identify_file(self, source: FetchResult) -> Collection[str]:
        """Return what a version 1 row of the same file would have in its `version`: its size, or its MD5 on S3."""
        if not self._frames.version_1_days:
            return ()
        if not isinstance(source.content, bytes):
            return (strip_modification_time(source.version),)
        return (str(len(source.content)), hashlib.md5(source.content, usedforsecurity=False).hexdigest())

    def _find_original_camera(self, uri: str, item: DecodedSource, file_identities: Collection[str]) -> Camera | None:
        """Return the camera under which this frame was counted before it was moved to a path that matches none."""
        rows = [row for row in self._previous_rows.get(uri, ()) if row["version"] == item.source.version]
        names = [row["camera"] for row in sorted(rows, key=itemgetter("scored_at"), reverse=True)]
        if isinstance(image := item.image, DecodedImage):
            times = {row["captured_at"] for row in rows}  # These differ from the next ones after a time zone change.
            for config in self._time_configs.values():
                times.add(resolve_capture_time(config, image.uri, image.timestamp, image.video_seconds).utc)
            for time in sorted(filter(None, times)):
                copies = self._frames.find_counts(time, item.content_hash)
                row = {"uri": uri, "captured_at": time, "camera": None}
                copies += self._frames.find_version_1_copies(row, file_identities)
                names += sorted(copy["camera"] for copy in copies if copy["camera"])
        return next((self._cameras[name] for name in names if name in self._cameras), None)

    def _is_unchanged_frame(self, uri: str, item: DecodedSource) -> bool:
        """Return True for a frame of a modified video whose count is stored, as in a video that has grown."""
        image = item.image
        if not isinstance(image, DecodedImage) or image.video_seconds is None or uri not in self._previous_rows:
            return False
        target = self._targets.get_target(uri, item.camera)
        newest = self._find_newest_row(self._previous_rows[uri], target)
        if not newest or newest["count"] is None or newest["settings_hash"] not in target.equivalent_hashes:
            return False
        time = resolve_capture_time(item.camera.settings, image.uri, image.timestamp, image.video_seconds).utc
        return (newest["content_hash"], newest["captured_at"]) == (item.content_hash, time)

    def _find_newest_row(self, rows: Sequence[Row], target: CountTarget) -> Row | None:
        model_rows = (row for row in rows if row["weights_hash"] == target.weights_hash)
        return max(model_rows, key=itemgetter("scored_at"), default=None)
