"""Incremental counting into a count table."""

import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from headcount import storage
from headcount.devices import Device, Precision
from headcount.inference.count_options import CameraArguments, CountOptions, log_series_warnings
from headcount.inference.counter_pool import CameraModels
from headcount.inference.table_settings import TableSettings
from headcount.media.discovery import MEMBER_PATTERN, NO_FILTER, FileFilter, find_files
from headcount.models.model_directory import BUNDLED_MODELS
from headcount.pipelines.count_planner import CountPlan
from headcount.pipelines.count_targets import CountTargets
from headcount.pipelines.count_worker import CountJob, CountReport, ShardResult
from headcount.pipelines.executor import Executor, LocalExecutor, map_inputs, open_executor, run_in_background
from headcount.pipelines.run_summary import RunRecorder
from headcount.progress import Progress, ProgressCallback, ignore_progress
from headcount.runtime import storage_checks
from headcount.schemas.count_record import CountRecord
from headcount.schemas.health import CameraHealth
from headcount.schemas.summary import RunSummary
from headcount.tables import compaction, count_table
from headcount.tables.container_state import ContainerState
from headcount.tables.count_index import CountIndex

logger = logging.getLogger(__name__)

_STATE_COMMIT_SECONDS = 60


def run_counting(
    sources: Sequence[storage.Location],
    output_uri: storage.Location,
    model: storage.Location = "default",
    *,
    device: Device = "auto",
    precision: Precision = "auto",
    options: CountOptions | None = None,
    camera_arguments: CameraArguments | None = None,
    file_filter: FileFilter = NO_FILTER,
    max_failed_fraction: float = 0.05,
    compact: bool = True,
    dry_run: bool = False,
    address: str | None = None,
    progress: ProgressCallback = ignore_progress,
    on_record: Callable[[CountRecord], None] | None = None,
) -> RunSummary:
    """Count the images that have no up-to-date row in the table at `output_uri`, and append their rows.

    The cameras come from `camera_arguments` and the table's stored settings, not from `options`. `progress` and
    `on_record` are called on the caller's thread. `on_record` receives each new count or error, in order of completion.
    """
    directory = storage_checks.resolve_persistent_uri(output_uri)
    summary, camera_arguments = RunSummary(command="count"), camera_arguments or CameraArguments()
    recorder = RunRecorder(directory, summary)
    with recorder.record_run(max_failed_fraction, dry_run=dry_run), ExitStack() as stack:
        recorder.output_exists = count_table.validate_table_directory(directory)
        source_uris = {storage_checks.resolve_persistent_uri(source) for source in sources}
        state_future = run_in_background(partial(ContainerState, directory))  # Overlaps S3's latency.
        settings = TableSettings(directory)
        options = replace(options or CountOptions(), cameras=settings.resolve_cameras(sources, camera_arguments))
        targets = _build_targets(model, precision, options, settings)
        model_name = targets.models.default.name
        summary.model = (
            model_name if model_name in BUNDLED_MODELS else storage_checks.resolve_persistent_uri(model_name)
        )

        index, state = CountIndex(directory, targets.compare_rows, MEMBER_PATTERN), state_future.result()
        plan, skipped_by_suffix = CountPlan(index, state, targets, summary), Counter[str]()
        files = find_files(sources, file_filter, skipped=skipped_by_suffix)
        plan.add_files(options.validate_camera_matches(files) if camera_arguments.zones is not None else files)
        summary.skipped_by_suffix = dict(skipped_by_suffix)
        if not settings.has_cameras_file:
            plan.validate_settings_kept(directory, has_stored_settings=bool(settings.history.sources))
        required_uris = storage_checks.list_required_uris(sources) + plan.probe_read_access()
        log_series_warnings(plan.sample_new_images().uris, options.cameras)
        logger.debug("Planned %d images and %d archives", summary.new_images, summary.new_archives)
        if dry_run:
            return summary

        # A run that was killed may have exhausted memory on one image, which only a separate process survives.
        needs_isolation = recorder.was_previous_run_killed() if recorder.output_exists else False
        recorder.mark_started()
        count_table.prepare_table(directory)
        settings.commit_changes(_list_settings_hashes(targets))
        stack.callback(state.commit_changes)
        executor: Executor = LocalExecutor(device)
        if plan:
            if options.heatmap_writer:
                marker_uri = f"{options.heatmap_writer.output_directory}/.headcount-{uuid.uuid4().hex[:12]}"
                storage.write_bytes(marker_uri, b"\n")  # A worker that would write to its own disk does not find it.
                stack.callback(storage.remove, marker_uri)
                required_uris.append(marker_uri)
            total_bytes = plan.sum_file_sizes()
            executor_context = open_executor(
                directory,
                address,
                file_count=plan.count_splits(),
                total_bytes=total_bytes,
                device=device,
                required_uris=required_uris,
                needs_isolation=needs_isolation or (index.has_worker_crash and plan.has_retries()),
            )
            executor = stack.enter_context(executor_context)
            job = CountJob(
                directory,
                targets,
                executor.device,
                executor.thread_count,
                index.version_1_days,
                source_uris,
                bool(on_record),
            )
            tracker = _ProgressTracker(state, targets, summary, total_bytes)
            with closing(executor.run_tasks(job, plan.build_task_inputs(executor.worker_count))) as reports:
                for report in reports:
                    if on_record:
                        for record in report.records:
                            on_record(record)
                    recorder.add_statistics(report.statistics)
                    progress(tracker.add_report(report))
        if compact:
            merge_batches = partial(map_inputs, executor, partial(compaction.merge_parts, directory))
            compaction.compact_table(directory, merge_batches=merge_batches)
        if options.cameras or options.cameras.fallback.name:
            (summary.unhealthy_cameras,) = map_inputs(executor, _list_unhealthy_cameras, [directory])
    return summary


class _ProgressTracker:
    """Estimates the progress, and records each container in `state` once all of its shards have ended."""

    def __init__(self, state: ContainerState, targets: CountTargets, summary: RunSummary, total_bytes: int) -> None:
        self._state, self._targets, self._summary, self._total_bytes = state, targets, summary, total_bytes
        self._shard_results: dict[str, list[ShardResult]] = defaultdict(list)
        self._remaining_container_count, self._processed_bytes = summary.new_archives, 0
        self._commit_time = time.monotonic() + _STATE_COMMIT_SECONDS

    def add_report(self, report: CountReport) -> Progress:
        self._processed_bytes += report.size_bytes
        if report.shard_result:
            self._add_shard_result(report.shard_result)
        completed = self._summary.succeeded + self._summary.failed
        # While containers remain, the total number of images is extrapolated from the processed bytes.
        has_estimate = self._remaining_container_count and self._processed_bytes
        estimate = completed * self._total_bytes // self._processed_bytes if has_estimate else 0
        return Progress(completed, max(completed, estimate, self._summary.new_images), "images")

    def _add_shard_result(self, result: ShardResult) -> None:
        uri = storage.escape_non_utf8(result.container.uri)
        self._shard_results[uri].append(result)
        if len(self._shard_results[uri]) < result.shard_count:
            return
        self._remaining_container_count -= 1
        if not any(item.error and item.error.is_retryable for item in self._shard_results.pop(uri)):
            target = self._targets.get_target(result.container.uri)
            self._state.set_member_count(
                uri, result.container.version, target.weights_hash, target.settings_hash, result.member_count
            )
        if time.monotonic() >= self._commit_time:
            self._state.commit_changes()
            self._commit_time = time.monotonic() + _STATE_COMMIT_SECONDS


def _list_unhealthy_cameras(directory: str) -> list[CameraHealth]:
    from headcount.reports.health import read_camera_health

    return [health for health in read_camera_health(directory) if health.state != "ok"]


def _build_targets(
    model: storage.Location, precision: Precision, options: CountOptions, settings: TableSettings
) -> CountTargets:
    cameras = (*options.cameras.values(), options.cameras.fallback)
    fingerprints = {camera.fingerprint: settings.list_equivalent_fingerprints(camera) for camera in cameras}
    return CountTargets(CameraModels.load(model, options.cameras), precision, options, fingerprints)


def _list_settings_hashes(targets: CountTargets) -> set[str]:
    return {
        settings_hash
        for camera in (*targets.options.cameras.values(), targets.options.cameras.fallback)
        for is_video_frame in (False, True)
        for settings_hash in targets.get_camera_target(camera, is_video_frame=is_video_frame).equivalent_hashes
    }
