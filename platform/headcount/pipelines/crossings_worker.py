"""The job that counts videos into a crossings table."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from pydantic_core import to_json

from headcount import storage
from headcount.cameras.config import Camera
from headcount.devices import Device, Precision
from headcount.errors import ArchivedObjectError
from headcount.inference.counter_pool import CameraModels, CounterPool
from headcount.models.model_directory import Model
from headcount.pipelines.crossings_states import StateFile
from headcount.pipelines.executor import TaskAttempt, make_worker_crash_error
from headcount.schemas.crossings import CrossingRecord
from headcount.schemas.summary import RunSummary
from headcount.storage import FileInfo
from headcount.tables.crossing_recorder import IntervalTotals
from headcount.tables.crossing_table import Row, append_crossing_rows
from headcount.tracking.line_counter import METHOD_VERSION
from headcount.tracking.videos import VideoCrossings, count_videos


class CrossingTask(NamedTuple):
    """All pending videos of one camera, in order, so that tracks continue from each into the next."""

    camera: Camera
    files: Sequence[FileInfo]
    retry_uris: frozenset[str] = frozenset()  # The files that had a retryable error in an earlier run.


class CrossingReport(NamedTuple):
    statistics: RunSummary
    records: list[CrossingRecord]


@dataclass(frozen=True)
class CrossingJob:
    directory: str
    models: CameraModels
    device: Device
    precision: Precision
    thread_count: int | None

    @cached_property
    def _counters(self) -> CounterPool:
        return CounterPool(
            self.models, device=self.device, precision=self.precision, threads=self.thread_count, max_size=1
        )

    def process(self, task: CrossingTask, attempt: TaskAttempt, /) -> Iterator[VideoCrossings]:
        counter, files = self._counters.get_counter(task.camera), task.files[attempt.start_index :]
        pending_uris = {storage.escape_non_utf8(file.uri) for file in files}
        states = self._open_state_file(task.camera).find_predecessors(pending_uris)
        if not attempt.is_retry and not attempt.failed_indices:
            yield from count_videos(files, task.camera, counter, states=states)
            return
        # A video's result normally waits for the start of the next one, which would hide the cause of a crash.
        for index, file in enumerate(files, attempt.start_index):
            if index in attempt.failed_indices:
                yield VideoCrossings(file, task.camera, error=make_worker_crash_error(file.uri))
                states = []
            else:
                (video,) = count_videos([file], task.camera, counter, states=states)
                states = [video.state] if video.state else []
                yield video

    def commit(self, task: CrossingTask, videos: list[VideoCrossings], /) -> CrossingReport:
        report, model, rows = (
            CrossingReport(RunSummary(command="crossings"), []),
            self.models.get_model(task.camera),
            [],
        )
        columns = {
            "camera": task.camera.name,
            "timezone": task.camera.settings.timezone,
            "model": model.name,
            "weights_hash": model.manifest.weights_hash,
            "settings_hash": compute_settings_hash(task.camera, model, self.precision),
            "scored_at": datetime.now(UTC),
        }
        for video in videos:
            if isinstance(video.error, ArchivedObjectError):
                report.statistics.archived += 1
                continue
            video.add_to_summary(report.statistics, is_retry=video.file.uri in task.retry_uris)
            report.records.extend(video.build_records())
            rows += [columns | row for row in _build_rows(video)]
        if rows:
            append_crossing_rows(self.directory, rows)
        if states := [video.state for video in videos if video.state and not video.error]:
            self._open_state_file(task.camera).add_states(states)
        return report

    def is_atomic(self, task: CrossingTask, /) -> bool:
        return False

    def _open_state_file(self, camera: Camera) -> StateFile:
        model = self.models.get_model(camera)
        settings_hash = compute_settings_hash(camera, model, self.precision)
        return StateFile(self.directory, model.manifest.weights_hash, settings_hash)


def compute_settings_hash(camera: Camera, model: Model, precision: Precision) -> str:
    """Return the hash of the settings that affect a video's rows. Any change to the hashed bytes recounts tables."""
    settings = camera.settings
    values = [
        METHOD_VERSION,
        model.manifest.get_method_key(),
        precision,
        camera.name,
        settings.frame_wh,
        sorted((name, line.line_xy) for name, line in settings.lines.items()),
        settings.ignore_xy,
        settings.timezone,
        settings.time_pattern,
        settings.frame_rate,
        settings.capture_interval_seconds,
    ]
    return hashlib.sha256(to_json(values)).hexdigest()


def _build_rows(video: VideoCrossings) -> Iterator[Row]:
    """Yield a row for each interval and line, and one for the error. Intervals align to the capture time."""
    columns = {
        "uri": storage.escape_non_utf8(video.file.uri),
        "version": video.file.version,
        "content_hash": video.content_hash,
    }
    offset_seconds = video.captured_at.timestamp() - video.start_seconds if video.captured_at else 0
    totals = IntervalTotals(list(video.camera.settings.lines))
    if video.duration_seconds:
        start_seconds = offset_seconds + video.start_seconds
        totals.add_observed_time(start_seconds, start_seconds + video.duration_seconds)
    for crossing in video.crossings:
        totals.add_crossing(crossing._replace(seconds=offset_seconds + crossing.seconds))
    for seconds, row in totals.pop_rows():
        captured_at = datetime.fromtimestamp(seconds, UTC) if video.captured_at else None
        yield columns | row | {"captured_at": captured_at, "video_seconds": round(seconds - offset_seconds, 3)}
    if video.error:
        yield columns | {"error": storage.escape_non_utf8(str(video.error)), "error_code": video.error.code.value}
