"""headcount crossings"""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, cast

from cyclopts import Parameter

from headcount import api
from headcount.cli import options
from headcount.cli.console import ProgressReporter, print_json, print_message, print_result
from headcount.progress import format_count, ignore_progress

if TYPE_CHECKING:
    from headcount.schemas.crossings import CrossingRecord
    from headcount.schemas.summary import RunSummary


def count_crossings(
    sources: list[str],
    *,
    zones: options.Zones = None,
    camera: options.Camera = None,
    model: options.Model = "default",
    output_uri: Annotated[str | None, Parameter(name="--out")] = None,
    check_video_uri: Annotated[str | None, Parameter(name="--check-video")] = None,
    overwrite: options.Overwrite = False,
    timezone: str | None = None,
    time_pattern: str | None = None,
    frame_rate: float | None = None,
    prefix: str = "",
    since: str | None = None,
    until: str | None = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    max_failed_fraction: options.MaxFailedFraction = 0.05,
    address: options.Address = None,
) -> int:
    """Count the people who cross lines in videos: entries and exits.

    Example: `headcount crossings door.mp4 --zones cameras.toml --camera north`.

    Parameters
    ----------
    sources
        Videos, directories, S3 prefixes or globs.
    output_uri
        Append timed results to this crossings table, or count table. Videos that it already contains are skipped.
    check_video_uri
        Write this .mp4 file, which shows the lines, the tracks and the running totals.
    timezone
        The time zone of capture times that have no UTC offset, such as Europe/Berlin.
    time_pattern
        The pattern of the capture time in a file's path, such as %d-%m-%Y_%H%M.
    frame_rate
        The frames per second of a raw stream that stores none, such as a .h264 file.
    prefix
        List only the paths that start with this prefix inside each source, such as 2027/01/.
    since
        Select only files modified at or after this date, time or age, such as 36h or 7d.
    until
        Select only files modified before this date, time or age.
    """
    try:
        with ProgressReporter() if output_uri is not None else nullcontext(ignore_progress) as progress:
            result = api.count_crossings(
                sources,
                output_uri,
                zones=zones,
                camera=camera,
                model=model,
                check_video_uri=check_video_uri,
                overwrite=overwrite,
                timezone=timezone,
                time_pattern=time_pattern,
                frame_rate=frame_rate,
                prefix=prefix,
                since=since,
                until=until,
                device=device,
                precision=precision,
                max_failed_fraction=max_failed_fraction,
                dry_run=dry_run,
                address=address,
                on_record=partial(_print_record, as_json=as_json, errors_only=output_uri is not None and not as_json),
                progress=progress,
            )
    except api.ExcessFailuresError as error:
        summary = cast("api.CrossingCounts", error.result).summary
        if output_uri is not None:
            _print_summary(summary, output_uri, as_json)
        elif summary.failed + summary.succeeded == 1:
            return 1  # The only video's error is already printed.
        raise
    summary = result.summary
    if dry_run and as_json:
        print_json(summary.model_dump(mode="json"))
    elif dry_run:
        print_result(
            f"Would count {format_count(summary.new_archives, 'video')}, and leave {summary.unchanged:,} unchanged."
        )
    elif output_uri is not None:
        _print_summary(summary, output_uri, as_json)
    return 0


def _print_summary(summary: RunSummary, output_uri: str, as_json: bool) -> None:
    (print_message if as_json else print_result)(
        f"Counted {format_count(round(summary.people), 'crossing')} in {format_count(summary.succeeded, 'video')}; "
        f"{summary.failed:,} failed, and {summary.unchanged:,} were already in the table. Results: {output_uri}"
    )


def _print_record(record: CrossingRecord, as_json: bool, errors_only: bool) -> None:
    if as_json:
        print_json(record.to_json_dict())
    if record.error:
        print_message(
            f"error: {record.error}" if record.uri in record.error else f"error: {record.uri}: {record.error}"
        )
    elif not as_json and not errors_only:
        print_result(f"{record.entries:6,} in {record.exits:6,} out  {record.line}  {record.uri}")
