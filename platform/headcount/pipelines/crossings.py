"""Incremental counting of line crossings into a crossings table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from headcount import storage
from headcount.cameras.config import Camera
from headcount.devices import Device, Precision
from headcount.errors import RETRYABLE_ERROR_CODES, ErrorCode
from headcount.inference.count_options import CameraArguments
from headcount.inference.counter_pool import CameraModels
from headcount.inference.table_settings import TableSettings
from headcount.media.discovery import FileFilter
from headcount.pipelines.crossings_worker import CrossingJob, CrossingTask, compute_settings_hash
from headcount.pipelines.executor import open_executor
from headcount.pipelines.run_summary import RunRecorder
from headcount.progress import Progress, ProgressCallback
from headcount.runtime import storage_checks
from headcount.schemas.crossings import CrossingRecord
from headcount.schemas.summary import RowStatus, RunSummary
from headcount.storage import FileInfo
from headcount.tables import crossing_table
from headcount.tracking.sources import find_videos

_INDEX_COLUMNS = ["uri", "version", "weights_hash", "settings_hash", "scored_at", "error_code"]


def run_crossings(
    sources: Sequence[storage.Location],
    output_uri: storage.Location,
    model: storage.Location,
    *,
    camera_arguments: CameraArguments,
    file_filter: FileFilter,
    device: Device,
    precision: Precision,
    max_failed_fraction: float,
    dry_run: bool,
    address: str | None,
    progress: ProgressCallback,
    on_record: Callable[[CrossingRecord], None],
) -> RunSummary:
    """Count the videos that have no up-to-date rows in the table at `output_uri`, and append their rows."""
    table_uri = storage_checks.resolve_persistent_uri(output_uri)
    directory = crossing_table.resolve_output_directory(table_uri)
    summary = RunSummary(command="crossings")
    recorder = RunRecorder(directory, summary)
    with recorder.record_run(max_failed_fraction, dry_run=dry_run):
        recorder.output_exists = table_exists = crossing_table.find_crossing_table(directory) is not None
        for source in sources:
            storage_checks.resolve_persistent_uri(source)
        settings = TableSettings(table_uri)  # Inside a count table, both tables share their settings.
        cameras = settings.resolve_cameras(sources, camera_arguments)
        videos_by_camera = find_videos(sources, cameras, file_filter, summary)
        models = CameraModels.load(model, cameras)
        summary.model = models.default.name
        index = _VideoIndex(directory, models, precision)
        tasks = [task for item in videos_by_camera.items() if (task := _plan_task(*item, index, summary)).files]
        if dry_run:
            return summary

        # A run that was killed may have exhausted memory on one video, which only a separate process survives.
        needs_isolation = table_exists and recorder.was_previous_run_killed()
        recorder.mark_started()
        if not table_exists:  # An empty part makes the table readable before the first commit.
            crossing_table.append_crossing_rows(directory, [])
        settings.commit_changes()
        if tasks:
            with open_executor(
                directory,
                address,
                file_count=len(tasks),
                total_bytes=sum(file.size for task in tasks for file in task.files),
                device=device,
                required_uris=storage_checks.list_required_uris(sources),
                needs_isolation=needs_isolation or index.has_worker_crash(),
            ) as executor:
                job = CrossingJob(directory, models, executor.device, precision, executor.thread_count)
                progress(Progress(0, summary.new_archives, "videos"))
                with closing(executor.run_tasks(job, tasks)) as reports:
                    for report in reports:
                        for record in report.records:
                            on_record(record)
                        recorder.add_statistics(report.statistics)
                        progress(Progress(summary.succeeded + summary.failed, summary.new_archives, "videos"))
        crossing_table.compact_crossing_table(directory)
    return summary


class _VideoIndex:
    """The outcome of the newest run on each file version with each model."""

    def __init__(self, directory: str, models: CameraModels, precision: Precision) -> None:
        self._models, self._precision = models, precision
        self._runs: dict[tuple[str, str, str], tuple[tuple[int, bool], str, str | None]] = {}
        for table in crossing_table.iter_stored_rows(directory, _INDEX_COLUMNS):
            runs = table.filter(table["version"].is_valid()).group_by(_INDEX_COLUMNS).aggregate([])
            columns = [runs[name].cast("int64") if name == "scored_at" else runs[name] for name in _INDEX_COLUMNS]
            for uri, version, weights_hash, settings_hash, scored_at, error_code in zip(
                *(column.to_pylist() for column in columns), strict=True
            ):
                key, rank = (uri, version, weights_hash), (scored_at, error_code is not None)
                if key not in self._runs or rank > self._runs[key][0]:
                    self._runs[key] = (rank, settings_hash, error_code)

    def has_worker_crash(self) -> bool:
        return any(error_code == ErrorCode.WORKER_CRASHED for _, _, error_code in self._runs.values())

    def iter_statuses(self, camera: Camera, files: Sequence[FileInfo]) -> Iterator[RowStatus]:
        model = self._models.get_model(camera)
        expected_hash = compute_settings_hash(camera, model, self._precision)
        for file in files:
            key = (storage.escape_non_utf8(file.uri), file.version, model.manifest.weights_hash)
            _, settings_hash, error_code = self._runs.get(key, (None, None, None))
            if settings_hash != expected_hash:
                yield RowStatus.NEW
            elif error_code is None:
                yield RowStatus.COMPLETE
            else:
                yield RowStatus.RETRYABLE_ERROR if error_code in RETRYABLE_ERROR_CODES else RowStatus.PERMANENT_ERROR


def _plan_task(camera: Camera, files: list[FileInfo], index: _VideoIndex, summary: RunSummary) -> CrossingTask:
    """Return the task of the camera's pending videos, and add the numbers of new and unchanged ones to `summary`."""
    pending, retry_uris = [], set()
    for file, status in zip(files, index.iter_statuses(camera, files), strict=True):
        if status >= RowStatus.PERMANENT_ERROR:
            summary.unchanged += 1
            summary.unchanged_errors += status == RowStatus.PERMANENT_ERROR
        elif file.is_archived:
            summary.archived += 1
        else:
            pending.append(file)
            if status == RowStatus.RETRYABLE_ERROR:
                retry_uris.add(file.uri)
    summary.new_archives += len(pending)
    return CrossingTask(camera, pending, frozenset(retry_uris))
