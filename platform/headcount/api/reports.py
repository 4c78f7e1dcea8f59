"""Reports and time series from a count table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, TypedDict, Unpack
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from headcount import storage
from headcount.api.validation import parse_time, validate_choice
from headcount.errors import SettingsError
from headcount.progress import Progress, ProgressCallback, ignore_progress
from headcount.reports.buckets import HOUR, BucketWidth
from headcount.reports.crossings import resample_crossing_rows
from headcount.reports.csv_report import iter_frame_tables, render_csv
from headcount.reports.loader import has_only_crossings, load_previous_period, load_rows
from headcount.reports.query import DETAIL_COLUMNS, SERIES_COLUMNS, CountQuery, build_selection
from headcount.reports.resample import list_periods, resample_series
from headcount.reports.site import Site, load_site
from headcount.reports.thresholds import parse_thresholds, validate_thresholds
from headcount.schemas.cameras import validate_timezone
from headcount.storage import Location

logger = logging.getLogger(__name__)

_LEVELS = ("camera", "zone", "group")


@dataclass(frozen=True)
class ReportResult:
    """The file that `write_report` wrote, the number of images in it, and any warnings about excluded rows.

    `crossing_count` is the number of entries and exits, or None if the report has no crossings.
    """

    uri: str
    image_count: int
    warnings: tuple[str, ...]
    crossing_count: int | None = None


class SelectionArguments(TypedDict, total=False):
    """The keyword arguments that `write_report`, `resample_counts` and `resample_crossings` share.

    Parameters
    ----------
    timezone
        The time zone of the buckets and of every time. By default the cameras' if they all have the same, or else UTC.
    start
        Select frames captured at or after this time: a datetime, ISO 8601 text, or an age such as "36h" or "7d".
        A time without an offset is in `timezone`.
    end
        Select frames captured before this time.
    camera
        Select one camera or group, or several.
    model
        Select this model's rows, instead of each frame's newest.
    zones
        A cameras file whose groups and alert thresholds replace those stored in the table.
    include_flagged
        Use the counts of dark, blank, corrupt and frozen frames. By default they are missing data.
    """

    timezone: str | None
    start: datetime | str | None
    end: datetime | str | None
    camera: str | Sequence[str] | None
    model: Location | None
    zones: Location | None
    include_flagged: bool


def resample_counts(
    counts: Location | pa.Table, width: str | timedelta = "1h", **arguments: Unpack[SelectionArguments]
) -> pa.Table:
    """Return the time-weighted mean, the peak and the coverage of each camera, zone and group, by time bucket.

    `counts` is a count table, or rows from `read_counts`. `width` is a duration such as "15min", "1h", "1d", "1w" or
    "1mo". The result has a row for each bucket that has usable frames, with the columns of `report --resample`.
    """
    bucket_width = BucketWidth.from_text(width)
    if isinstance(counts, pa.Table):
        if missing_columns := {"camera", "captured_at", "count", "flags"} - set(counts.column_names):
            raise SettingsError(f"counts lacks the columns {', '.join(sorted(missing_columns))}")
        if arguments.get("model") is not None:
            raise SettingsError("model selects rows from a stored table; pass it to read_counts instead")
    source = counts if isinstance(counts, pa.Table) else storage.resolve_uri(counts)
    query, site = _parse_selection(source, arguments)
    loaded = load_rows(source, query, site, SERIES_COLUMNS)
    selection = build_selection(loaded, site)
    _log_warnings(selection.warnings)
    return resample_series(selection.list_series(), bucket_width, selection.timezone)


def resample_crossings(
    table_uri: Location, width: str | timedelta = "1h", **arguments: Unpack[SelectionArguments]
) -> pa.Table:
    """Return the entries, the exits and the net occupancy of each camera and line, by time bucket."""
    bucket_width, directory = BucketWidth.from_text(width), storage.resolve_uri(table_uri)
    query, site = _parse_selection(directory, arguments)
    loaded = load_rows(directory, query, site, None, with_crossings=True)
    selection = build_selection(loaded, site)
    _log_warnings(selection.warnings)
    return resample_crossing_rows(selection.crossing_rows, bucket_width, selection.timezone)


def write_report(
    table_uri: Location,
    output_uri: Location,
    *,
    thresholds: Sequence[str | float] = (),
    resample: str | timedelta | None = None,
    periods: bool = False,
    crossings: bool = False,
    level: Literal["camera", "zone", "group"] | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[SelectionArguments],
) -> ReportResult:
    """Write the occupancy and the crossings of a table to a self-contained .html file, or to a .csv file.

    Parameters
    ----------
    thresholds
        Each is a number of people, "NAME=N" for one camera, zone or group, or "N/m2" for a density.
        By default the thresholds of the cameras file's alerts.
    resample
        The width of a time bucket, as in `resample_counts`. A CSV file then has a row for each bucket.
    periods
        Write a CSV row for each period above a threshold.
    crossings
        Write a CSV row for each line and time bucket. This is the default if the table has only crossings.
    level
        Write only the CSV rows of whole frames ("camera"), of zones or of groups.
    """
    uri, directory = storage.resolve_uri(output_uri), storage.resolve_uri(table_uri)
    if not uri.lower().endswith((".html", ".htm", ".csv")):
        raise SettingsError(f"expected a .html or a .csv file to write, not {output_uri}")
    is_csv = uri.lower().endswith(".csv")
    width = None if resample is None else BucketWidth.from_text(resample)
    texts = [thresholds] if isinstance(thresholds, str | int | float) else thresholds
    requested_thresholds = parse_thresholds([str(text) for text in texts])
    if level is not None:
        validate_choice("level", level, _LEVELS)
    if is_csv:
        crossings = crossings or has_only_crossings(directory)
        _validate_csv_options(bool(requested_thresholds), width is not None, periods, crossings, level)
    elif level is not None:
        raise SettingsError("--level selects the rows of a .csv file; a .html report has every level")
    storage.validate_output_file(uri, overwrite=overwrite)
    query, site = _parse_selection(directory, arguments)
    if is_csv and periods and not (requested_thresholds or site.alert_thresholds):
        raise SettingsError("--periods needs a --threshold, or an alert in the cameras file")

    has_frame_rows = is_csv and not (width or periods or crossings)
    columns = (*SERIES_COLUMNS, *(DETAIL_COLUMNS if has_frame_rows or not is_csv else ()))
    loaded = load_rows(
        directory, query, site, None if is_csv and crossings else columns, with_crossings=crossings or not is_csv
    )
    image_count = len(loaded.counts)
    progress(Progress(0, image_count, "images"))
    previous = None if is_csv else load_previous_period(directory, loaded, site)
    expected_cameras = previous.last_versions if previous else ()
    selection = build_selection(loaded, site, expected_cameras)
    all_series, timezone = selection.list_series(), selection.timezone
    validate_thresholds(requested_thresholds, all_series)
    all_thresholds = requested_thresholds or site.alert_thresholds
    if not is_csv:
        from headcount.reports.count_report import render_count_report  # Imports Jinja, which a CSV file does not need.

        chunks = iter([render_count_report(selection, all_thresholds, previous, width).encode()])
    elif has_frame_rows:
        chunks = render_csv(iter_frame_tables(selection.rows, query.include_flagged), timezone, level)
    elif crossings:
        table = resample_crossing_rows(selection.crossing_rows, width or BucketWidth(HOUR), timezone)
        chunks = render_csv([table], timezone)
    else:
        table = (
            resample_series(all_series, width, timezone)
            if width
            else list_periods(all_series, all_thresholds, timezone)
        )
        chunks = render_csv([table], timezone, level)
    storage.write_chunks(uri, chunks, overwrite=overwrite)
    progress(Progress(image_count, image_count, "images"))
    _log_warnings(selection.warnings)
    crossing_count = loaded.crossings and sum(pc.sum(loaded.crossings[name]).as_py() for name in ("entries", "exits"))
    return ReportResult(uri, image_count, tuple(selection.warnings), crossing_count)


def _validate_csv_options(
    has_thresholds: bool, resample: bool, periods: bool, crossings: bool, level: str | None
) -> None:
    if periods and (resample or crossings):
        raise SettingsError("a CSV file has one kind of row, so --periods excludes --resample and crossings")
    if has_thresholds and not periods:
        raise SettingsError("thresholds are for a .html report, or for a CSV file with --periods")
    if level and crossings:
        raise SettingsError("--level selects cameras, zones or groups, and crossings have only lines")
    if level == "group" and not (resample or periods):
        raise SettingsError("a group has no frames of its own, so --level group needs --resample or --periods")


def _parse_selection(source: str | pa.Table, arguments: SelectionArguments) -> tuple[CountQuery, Site]:
    if unknown_names := arguments.keys() - SelectionArguments.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
    timezone, camera, model = arguments.get("timezone"), arguments.get("camera"), arguments.get("model")
    start, end = _parse_bound("start", arguments.get("start")), _parse_bound("end", arguments.get("end"))
    site = load_site(source if isinstance(source, str) else None, arguments.get("zones"))
    models = None
    if model is not None:
        from headcount.models.identity import identify_model  # Slow to import.

        models = identify_model(model)
    query = CountQuery(
        timezone=ZoneInfo(validate_timezone(timezone)) if timezone else None,
        start=start,
        end=end,
        cameras=site.expand_groups([camera] if isinstance(camera, str) else camera) if camera else None,
        models=models,
        include_flagged=arguments.get("include_flagged", False),
    )
    return query, site


def _parse_bound(name: str, value: datetime | str | None) -> datetime | None:
    """Parse a time or an age. Unlike `parse_time`, leave a time without an offset naive."""
    try:
        time = datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        time = parse_time(name, value)
    if time is not None and not (isinstance(time, datetime) and 1 < time.year < 9999):
        raise SettingsError(f"{name} must be a time between the years 2 and 9998, not {value!r}")
    return time


def _log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
