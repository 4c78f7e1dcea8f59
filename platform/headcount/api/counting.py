"""Counting files, in this process or on Ray into a count table."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TypedDict, Unpack

from headcount import storage
from headcount.api.validation import (
    ExcessFailuresError,
    build_file_filter,
    list_sources,
    validate_range,
    validate_run_settings,
)
from headcount.devices import Device, Precision
from headcount.errors import StorageError
from headcount.inference.batch import count_images
from headcount.inference.count_options import CameraArguments, CountOptions, log_series_warnings
from headcount.inference.counter_pool import CounterPool
from headcount.inference.heatmap_writer import HeatmapWriter
from headcount.inference.records import add_to_summary
from headcount.media.discovery import FileFilter, find_files, format_skipped
from headcount.media.loader import fetch_files, is_container_file
from headcount.media.roi import load_mask
from headcount.progress import Progress, ProgressCallback, format_count, ignore_progress
from headcount.schemas.count_record import CountRecord
from headcount.schemas.summary import RunSummary
from headcount.storage import Location

logger = logging.getLogger(__name__)

_MAX_TIME_WARNINGS = 5


class CountArguments(TypedDict, total=False):
    """The keyword arguments of `count_files` and `count_archive` that select and interpret the input.

    Parameters
    ----------
    roi
        A mask image of the same size as the images. People are counted only where it is bright.
    zones
        A zones file, in TOML or JSON.
    camera
        The camera of every image. By default the zones file assigns cameras by path.
    timezone
        The time zone of capture times that have no UTC offset.
    time_pattern
        The strptime pattern of the capture time in a file's path.
    frame_rate
        Frames per second of raw video streams that state none, such as .mjpeg.
    capture_interval_seconds
        Seconds of real time between the frames of a timelapse video.
    zip_encoding
        The encoding of zip member names that are not UTF-8, such as cp866 or gbk.
    frame_interval_seconds
        The time between the frames that are sampled from a video. The default is 1.
    heatmap_directory
        Write a heat map of each counted image into this directory.
    show_faces
        Draw heat maps over the sharp image. By default it is blurred, so that no face is recognizable.
    prefix
        List only the paths that start with this prefix inside each source.
    since
        Select files modified at or after this time: a datetime, ISO 8601 text, or an age such as "36h" or "7d".
        A time without an offset is UTC.
    until
        Select files modified before this time.
    """

    roi: Location | None
    zones: Location | None
    camera: str | None
    timezone: str | None
    time_pattern: str | None
    frame_rate: float | None
    capture_interval_seconds: float | None
    zip_encoding: str | None
    frame_interval_seconds: float
    heatmap_directory: Location | None
    show_faces: bool
    prefix: str
    since: datetime | str | None
    until: datetime | str | None


@dataclass(frozen=True)
class FileCounts:
    """The result of `count_files`. `records` is empty if they were passed to `on_record` instead."""

    summary: RunSummary
    records: list[CountRecord]


def count_files(
    sources: Location | Iterable[Location],
    *,
    model: Location = "default",
    device: Device = "auto",
    precision: Precision = "auto",
    max_failed_fraction: float = 0.05,
    dry_run: bool = False,
    on_record: Callable[[CountRecord], None] | None = None,
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[CountArguments],
) -> FileCounts:
    """Count images, videos and archives in this process, in name order, without a count table.

    An unreadable image produces a record with an `error`. With `on_record`, each record is passed to it and is not
    retained, so memory use is constant. Raises `ExcessFailuresError` if more than `max_failed_fraction` fail.
    """
    source_list = list_sources(sources)
    validate_run_settings(device, precision, max_failed_fraction)
    options, camera_arguments, file_filter = _build_options(source_list, **arguments)
    cameras, skipped = camera_arguments.load_cameras(), Counter[str]()
    options = replace(options, cameras=cameras)
    files = list(
        options.validate_camera_matches(find_files(source_list, file_filter, sort_by_name=True, skipped=skipped))
    )
    log_series_warnings([file.uri for file in files], cameras)
    file_indices = {storage.escape_non_utf8(file.uri): index for index, file in enumerate(files)}
    container_uris = {uri for uri, index in file_indices.items() if is_container_file(files[index])}
    summary = RunSummary(command="count", new_images=len(files) - len(container_uris), new_archives=len(container_uris))
    result, summary.skipped_by_suffix = FileCounts(summary, []), dict(skipped)
    if dry_run:
        summary.status = "dry run"
        return result

    counters = CounterPool.load(model, cameras, device=device, precision=precision)
    summary.model = counters.models.default.name
    images = fetch_files(files, options.frame_interval_seconds, cameras.get_settings, skipped)
    for record in count_images(counters, images, options):
        add_to_summary(summary, record, cameras)
        summary.failed_archives += record.uri in container_uris
        (on_record or result.records.append)(record)
        file_uri = storage.strip_frame_time(record.uri).partition("!/")[0]  # The video or archive of a member.
        progress(Progress(file_indices.get(file_uri, 0) + (record.uri in file_indices), len(files), "files"))
    progress(Progress(len(files), len(files), "files"))
    summary.skipped_by_suffix = dict(skipped)
    _log_warnings(summary)
    if container_uris and not summary.failed + summary.succeeded:
        raise StorageError(f"no images found in {min(container_uris)}")
    summary.finish_run(max_failed_fraction)
    if summary.error:
        raise ExcessFailuresError(summary.error, result)
    return result


def count_archive(
    sources: Location | Iterable[Location],
    output_uri: Location,
    *,
    model: Location = "default",
    device: Device = "auto",
    precision: Precision = "auto",
    max_failed_fraction: float = 0.05,
    compact: bool = True,
    dry_run: bool = False,
    address: str | None = None,
    on_record: Callable[[CountRecord], None] | None = None,
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[CountArguments],
) -> RunSummary:
    """Count into the count table at `output_uri`, skipping the images that it already contains.

    A large run uses Ray Data. Camera settings that are omitted are those that the table stores for the sources.
    `on_record` receives each new record. `compact` merges the table's small files afterwards.
    Raises `ExcessFailuresError` if more than `max_failed_fraction` of the images fail.
    """
    from headcount.pipelines.count import run_counting  # Imports pyarrow, which `count_files` does not need.

    source_list = list_sources(sources)
    validate_run_settings(device, precision, max_failed_fraction)
    options, camera_arguments, file_filter = _build_options(source_list, **arguments)
    summary = run_counting(
        source_list,
        output_uri,
        model,
        device=device,
        precision=precision,
        options=options,
        camera_arguments=camera_arguments,
        file_filter=file_filter,
        max_failed_fraction=max_failed_fraction,
        compact=compact,
        dry_run=dry_run,
        address=address,
        progress=progress,
        on_record=on_record,
    )
    _log_warnings(summary)
    if summary.error and not dry_run:
        raise ExcessFailuresError(summary.error, summary)
    return summary


def _build_options(
    sources: list[Location],
    *,
    roi: Location | None = None,
    zones: Location | None = None,
    camera: str | None = None,
    timezone: str | None = None,
    time_pattern: str | None = None,
    frame_rate: float | None = None,
    capture_interval_seconds: float | None = None,
    zip_encoding: str | None = None,
    frame_interval_seconds: float = 1,
    heatmap_directory: Location | None = None,
    show_faces: bool = False,
    prefix: str = "",
    since: datetime | str | None = None,
    until: datetime | str | None = None,
) -> tuple[CountOptions, CameraArguments, FileFilter]:
    validate_range("frame_interval_seconds", frame_interval_seconds, 0.001, 1e9)
    recording = {
        "timezone": timezone,
        "time_pattern": time_pattern,
        "frame_rate": frame_rate,
        "capture_interval_seconds": capture_interval_seconds,
        "zip_encoding": zip_encoding,
    }
    camera_arguments = CameraArguments(
        zones, camera, {key: value for key, value in recording.items() if value is not None}
    )
    heatmap_writer = None
    if heatmap_directory is not None:
        directory, *source_uris = map(storage.resolve_uri, (heatmap_directory, *sources))
        heatmap_writer = HeatmapWriter.from_sources(directory, source_uris, show_faces=show_faces)
    options = CountOptions(
        roi=None if roi is None else load_mask(roi),
        frame_interval_seconds=frame_interval_seconds,
        heatmap_writer=heatmap_writer,
    )
    return options, camera_arguments, build_file_filter(prefix, since, until)


def _log_warnings(summary: RunSummary) -> None:
    if summary.skipped_by_suffix:
        logger.info("%s", format_skipped(summary.skipped_by_suffix))
    if summary.archived:
        logger.warning("skipped %s in S3 Glacier; restore them to count them", format_count(summary.archived, "file"))
    if summary.without_camera:
        logger.warning("no camera of the zones file matches %s", format_count(summary.without_camera, "image"))
    for cause, problem in list(summary.time_problems.items())[:_MAX_TIME_WARNINGS]:
        images = format_count(problem.image_count, "image")
        logger.warning("no capture time for %s, such as %s: %s", images, problem.example_uri, cause)
    for health in summary.unhealthy_cameras:
        logger.warning("%s", health.describe())
