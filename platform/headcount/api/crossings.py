"""Counting the people who cross lines in videos, and reading a crossings table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING

from headcount import storage
from headcount.api import validation
from headcount.cameras.config import Camera
from headcount.devices import Device, Precision
from headcount.errors import SettingsError
from headcount.inference.count_options import CameraArguments
from headcount.inference.counter_pool import CounterPool
from headcount.models.identity import identify_model
from headcount.progress import Progress, ProgressCallback, ignore_progress
from headcount.schemas.crossings import CrossingRecord
from headcount.schemas.summary import RunSummary
from headcount.storage import FileInfo, Location
from headcount.tracking.check_video import TrackLog, encode_check_video
from headcount.tracking.sources import find_videos
from headcount.tracking.videos import count_videos

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class CrossingCounts:
    """The result of `count_crossings`: a record for each counted video and line, and one for each error."""

    summary: RunSummary
    records: list[CrossingRecord]


def count_crossings(
    sources: Location | Iterable[Location],
    output_uri: Location | None = None,
    *,
    zones: Location | None = None,
    camera: str | None = None,
    model: Location = "default",
    check_video_uri: Location | None = None,
    overwrite: bool = False,
    timezone: str | None = None,
    time_pattern: str | None = None,
    frame_rate: float | None = None,
    prefix: str = "",
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    max_failed_fraction: float = 0.05,
    dry_run: bool = False,
    address: str | None = None,
    on_record: Callable[[CrossingRecord], None] | None = None,
    progress: ProgressCallback = ignore_progress,
) -> CrossingCounts:
    """Count the people who cross each line of the cameras file `zones`, in each video.

    With `output_uri`, append timed rows to that crossings table, skip the videos that it already contains, and run on
    Ray if there is much to count. Without it, `check_video_uri` may name an MP4 file to write, which shows the lines,
    tracks and totals. `on_record` receives each record as soon as it is known. The other arguments are those of
    `count_archive`. Raises `ExcessFailuresError` if more than `max_failed_fraction` of the videos fail.
    """
    source_list = validation.list_sources(sources)
    validation.validate_run_settings(device, precision, max_failed_fraction)
    file_filter = validation.build_file_filter(prefix, since, until)
    recording = {"timezone": timezone, "time_pattern": time_pattern, "frame_rate": frame_rate}
    arguments = CameraArguments(zones, camera, {key: value for key, value in recording.items() if value is not None})
    arguments = _select_only_camera(arguments, source_list)
    if check_video_uri is not None:
        check_video_uri = _validate_check_video(check_video_uri, source_list, output_uri, overwrite)
    records: list[CrossingRecord] = []

    def add_record(record: CrossingRecord) -> None:
        records.append(record)
        if on_record:
            on_record(record)

    if output_uri is not None:
        from headcount.pipelines.crossings import run_crossings  # Imports pyarrow.

        summary = run_crossings(
            source_list,
            output_uri,
            model,
            camera_arguments=arguments,
            file_filter=file_filter,
            device=device,
            precision=precision,
            max_failed_fraction=max_failed_fraction,
            dry_run=dry_run,
            address=address,
            progress=progress,
            on_record=add_record,
        )
    else:
        summary, cameras = RunSummary(command="crossings", status="dry run"), arguments.load_cameras()
        videos_by_camera = find_videos(source_list, cameras, file_filter, summary)
        summary.new_archives = sum(map(len, videos_by_camera.values()))
        if not dry_run:
            counters = CounterPool.load(model, cameras, device=device, precision=precision)
            check_video = _count_locally(
                videos_by_camera, counters, summary, add_record, progress, bool(check_video_uri)
            )
            if check_video_uri is not None and check_video:
                storage.write_bytes(check_video_uri, check_video, overwrite=overwrite)
            summary.finish_run(max_failed_fraction)
    result = CrossingCounts(summary, records)
    if summary.error:
        raise validation.ExcessFailuresError(summary.error, result)
    return result


def read_crossings(
    uri: Location,
    *,
    cameras: str | Iterable[str] | None = None,
    start: datetime | str | None = None,
    end: datetime | str | None = None,
    model: Location | None = None,
) -> pa.Table:
    """Read the current rows of a crossings table, or of the one inside a count table, sorted by camera and time.

    There is a row for each line and interval of up to 10 seconds. The selection arguments are those of `read_counts`.
    """
    from headcount.tables import crossing_table

    return crossing_table.read_crossings(
        storage.resolve_uri(uri),
        None if cameras is None else [cameras] if isinstance(cameras, str) else list(cameras),
        validation.parse_time("start", start),
        validation.parse_time("end", end),
        None if model is None else identify_model(model),
    )


def _select_only_camera(arguments: CameraArguments, sources: list[Location]) -> CameraArguments:
    """Assign explicitly named files to the only camera of the cameras file. A directory may hold other cameras."""
    if arguments.zones is None or arguments.camera is not None or len(cameras := arguments.load_cameras()) != 1:
        return arguments
    (only_camera,) = cameras.values()
    if only_camera.settings.match or not all(storage.stat(storage.resolve_uri(source)) for source in sources):
        return arguments
    return replace(arguments, camera=only_camera.name)


def _validate_check_video(
    location: Location, sources: list[Location], output_uri: Location | None, overwrite: bool
) -> str:
    uri = storage.resolve_uri(location)
    if output_uri is not None:
        raise SettingsError("a check video cannot be combined with a table; omit --check-video or --out")
    if not uri.lower().endswith(".mp4"):
        raise SettingsError(f"the check video's name must end in .mp4, not {uri!r}")
    if uri in map(storage.resolve_uri, sources):
        raise SettingsError(f"the check video {uri} is also a source; choose another name")
    storage.validate_output_file(uri, overwrite=overwrite)
    return uri


def _count_locally(
    videos_by_camera: dict[Camera, list[FileInfo]],
    counters: CounterPool,
    summary: RunSummary,
    on_record: Callable[[CrossingRecord], None],
    progress: ProgressCallback,
    with_check_video: bool,
) -> bytes | None:
    """Count the videos in this process, and add them to `summary`. Return the check video, if one was requested."""
    summary.model, tracked_videos = counters.models.default.name, []
    for camera, files in videos_by_camera.items():
        tracks = TrackLog()
        on_track = tracks.add_samples if with_check_video else None
        for video in count_videos(files, camera, counters.get_counter(camera), on_track):
            video.add_to_summary(summary)
            for record in video.build_records():
                on_record(record)
            progress(Progress(summary.succeeded + summary.failed, summary.new_archives, "videos"))
            if with_check_video:
                tracked_videos.append((video, tracks))
    return encode_check_video(tracked_videos)
