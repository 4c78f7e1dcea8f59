"""headcount count and repair"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, cast

from cyclopts import Parameter

from headcount import api
from headcount.cli import options
from headcount.cli.console import ProgressReporter, print_json, print_message, print_result
from headcount.progress import format_count

if TYPE_CHECKING:
    from headcount.schemas.count_record import CountRecord
    from headcount.schemas.summary import RunSummary

_MAX_PRINTED_FAILURES = 20


def count_people(
    sources: list[str],
    *,
    model: options.Model = "default",
    output_uri: Annotated[str | None, Parameter(name="--out")] = None,
    roi: str | None = None,
    zones: options.Zones = None,
    camera: options.Camera = None,
    timezone: str | None = None,
    time_pattern: str | None = None,
    frame_rate: float | None = None,
    capture_interval_seconds: Annotated[float | None, Parameter(name="--capture-interval")] = None,
    zip_encoding: str | None = None,
    frame_interval_seconds: options.FrameInterval = 1,
    heatmap_directory: Annotated[str | None, Parameter(name="--pictures")] = None,
    show_faces: bool = False,
    prefix: str = "",
    since: str | None = None,
    until: str | None = None,
    dry_run: options.DryRun = False,
    compact: bool = True,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    max_failed_fraction: options.MaxFailedFraction = 0.05,
    address: options.Address = None,
) -> int:
    """Count the people in images and videos.

    Examples: `headcount count crowd.jpg`, or `headcount count s3://bucket/frames --out s3://bucket/counts`.

    Parameters
    ----------
    sources
        Images, videos, tar or zip files, directories, S3 prefixes or globs.
    output_uri
        Append the results to this count table. Images that it contains are skipped, and its stored settings apply.
    roi
        A mask image of the same size as the images. People are counted only where it is bright.
    timezone
        The time zone of capture times that have no UTC offset, such as Europe/Berlin. Without it, they are omitted.
    time_pattern
        The pattern of the capture time in a file's path, such as %d-%m-%Y_%H%M. Forms like 20270131_180000 need none.
    frame_rate
        Frames per second of raw video streams that state none, such as .mjpeg.
    capture_interval_seconds
        Seconds of real time between the frames of a timelapse video.
    zip_encoding
        The encoding of zip member names that are not UTF-8, such as cp866 or gbk.
    heatmap_directory
        Write a heat map of each counted image into this directory.
    show_faces
        Draw heat maps over the sharp image. By default it is blurred, so that no face is recognizable.
    prefix
        List only the paths that start with this prefix inside each source, such as 2027/01/.
    since
        Select only files modified at or after this date, time or age, such as 36h or 7d. The default offset is UTC.
    until
        Select only files modified before this date, time or age.
    compact
        Merge the table's small files at the end of the run.
    """
    arguments: dict[str, Any] = {
        "model": model,
        "roi": roi,
        "zones": zones,
        "camera": camera,
        "timezone": timezone,
        "time_pattern": time_pattern,
        "frame_interval_seconds": frame_interval_seconds,
        "frame_rate": frame_rate,
        "capture_interval_seconds": capture_interval_seconds,
        "zip_encoding": zip_encoding,
        "heatmap_directory": heatmap_directory,
        "show_faces": show_faces,
        "prefix": prefix,
        "since": since,
        "until": until,
        "dry_run": dry_run,
        "device": device,
        "precision": precision,
        "max_failed_fraction": max_failed_fraction,
        "on_record": partial(_print_record, as_json=as_json) if as_json or output_uri is None else None,
    }
    try:
        if output_uri is None:
            summary = api.count_files(sources, **arguments).summary
        else:
            with ProgressReporter() as progress:
                summary = api.count_archive(
                    sources, output_uri, compact=compact, address=address, progress=progress, **arguments
                )
    except api.ExcessFailuresError as error:
        if output_uri is not None:
            _print_summary(cast("RunSummary", error.result), output_uri, as_json)
        elif (summary := cast("api.FileCounts", error.result).summary).failed + summary.succeeded == 1:
            return 1  # The only image's error is already printed.
        raise
    if dry_run:
        _print_plan(summary, as_json)
    elif output_uri is not None:
        _print_summary(summary, output_uri, as_json)
    return 0


def repair_table(table_uri: Annotated[str, Parameter(name="--table")]) -> None:
    """Verify a count table, and set its corrupt parts aside.

    Example: `headcount repair counts/`. The next `count --out` counts the lost frames again, if their files exist.

    Parameters
    ----------
    table_uri
        A count table.
    """
    result = api.repair_table(table_uri)
    for uri in result.quarantined_uris:
        print_result(f"Moved a corrupt part to {uri}")
    message = f"Verified {format_count(result.part_count, 'part')}; {len(result.quarantined_uris):,} corrupt."
    if result.quarantined_uris:
        message += f" Recovered {format_count(result.recovered_row_count, 'row')}; count again to restore the others."
    print_result(message)


def _print_plan(summary: RunSummary, as_json: bool) -> None:
    if as_json:
        print_json(summary.model_dump(mode="json") | {"status": "dry run"})
        return
    pending = format_count(summary.new_images, "image")
    if summary.new_archives:
        pending += f" and {format_count(summary.new_archives, 'archive or video file')}"
    print_result(f"Would count {pending}, and leave {summary.unchanged:,} unchanged.")


def _print_summary(summary: RunSummary, output_uri: str, as_json: bool) -> None:
    for failure in summary.failures[:_MAX_PRINTED_FAILURES]:
        _print_failure(failure.uri, failure.error)
    (print_message if as_json else print_result)(
        f"Counted {summary.people:,.0f} people in {format_count(summary.succeeded, 'image')}; "
        f"{summary.failed:,} failed, and {summary.unchanged:,} were already in the table. Results: {output_uri}"
    )


def _print_failure(uri: str, error: str) -> None:
    print_message(f"error: {error}" if uri in error else f"error: {uri}: {error}")


def _print_record(record: CountRecord, as_json: bool) -> None:
    if as_json:
        print_json(record.to_json_dict())
    elif record.error:
        _print_failure(record.uri, record.error)
    else:
        interval = "" if record.low is None else f"({record.low:.0f}-{record.high:.0f})"
        flags = f"  [{', '.join(record.flags)}]" if record.flags else ""
        print_result(f"{record.count:8.1f} {interval:13} {record.uri}{flags}")
        for zone in record.zones or ():
            density = "" if zone.per_m2 is None else f"{zone.per_m2:.2f}/m²"
            print_result(f"{zone.count:8.1f} {density:13}   in {zone.name}")
