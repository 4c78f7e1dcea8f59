"""Renders occupancy and crossings as one self-contained HTML file, whose size is bounded for any number of rows."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headcount.reports.buckets import DAY, HOUR, BucketWidth, IntArray, find_utc_offset_changes, to_datetime
from headcount.reports.changes import Change
from headcount.reports.crossings import resample_crossing_rows
from headcount.reports.formatting import format_coverage, format_duration, format_time, truncate_start
from headcount.reports.occupancy import compute_cause_codes
from headcount.reports.query import CountSelection
from headcount.reports.rendering import build_import_map, render_template
from headcount.reports.sections import SectionBuilder, build_crossings_payload, select_bucket_width
from headcount.reports.summary import PreviousPeriod, SeriesSummary, compare_periods, summarize_series
from headcount.reports.thresholds import Threshold

_MAX_SERIES = 2000
_MAX_OPEN_SECTIONS = 12
_MAX_HIGHLIGHTS = 6  # Rows in each table of the summary.
_MAX_LISTED_ERRORS = 200
_MAX_TOTAL_CROSSING_BUCKETS, _MAX_CROSSING_BUCKETS = 100_000, 5000


class Highlight(NamedTuple):
    """A row of the summary: a period above a threshold, or an outage. Rows sort by `rank`."""

    rank: float
    series_index: int
    start: int
    end: int
    text: str  # The threshold, or the outage's cause.
    peak: str = ""


def render_count_report(
    selection: CountSelection,
    thresholds: Sequence[Threshold],
    previous: PreviousPeriod | None,
    bucket_width: BucketWidth | None,
) -> str:
    timezone, rows = selection.timezone, selection.rows
    all_summaries = summarize_series(selection, thresholds, previous)
    # Past the limit, the series with the highest peaks are kept, each with its camera.
    by_peak = sorted(all_summaries, key=_get_peak, reverse=True)
    kept_keys = {summary.series.key for summary in by_peak[:_MAX_SERIES]}
    kept_keys |= {key._replace(zone=None) for key in kept_keys}
    indices = [index for index, summary in enumerate(all_summaries) if summary.series.key in kept_keys]
    builder = SectionBuilder(selection, [all_summaries[index] for index in indices], bucket_width) if indices else None
    peak_index = all_summaries.index(next(item for item in by_peak if item.camera)) if selection.cameras else None
    periods = [item for index, summary in enumerate(all_summaries) for item in _iter_highest_periods(index, summary)]
    outages = [item for index, summary in enumerate(all_summaries) for item in _iter_longest_outages(index, summary)]
    comparison = compare_periods(selection, previous)
    error_indices = np.flatnonzero(rows["error"].is_valid().to_numpy())
    return render_template(
        "counts.html",
        {
            "format_time": partial(format_time, timezone=timezone),
            "format_duration": format_duration,
            "format_coverage": format_coverage,
            "format_integer": "{:,.0f}".format,
            "truncate_start": truncate_start,
        },
        import_map=build_import_map(),
        clock=_describe_clock(selection),
        selection=selection,
        models=sorted(set(pc.unique(rows["model"]).to_pylist())),
        warnings=[*selection.warnings, *_iter_timestamp_warnings(selection)],
        summaries=all_summaries,
        sections={index: builder.build_payload(all_summaries[index]) for index in indices if builder},
        open_indices=indices if len(indices) <= _MAX_OPEN_SECTIONS else [peak_index],
        peak_index=peak_index,
        camera_indices={
            item.series.key.camera: index for index, item in enumerate(all_summaries) if not item.series.key.zone
        },
        thresholds=_total_thresholds(all_summaries),
        highest_periods=_select_highest_periods(periods),
        longest_outages=heapq.nlargest(_MAX_HIGHLIGHTS, outages, key=lambda outage: outage.rank),
        outage_totals=_total_outages(all_summaries),
        changes=_group_changes(all_summaries),
        comparison=comparison,
        camera_means=[means for key, means in comparison.means.items() if key.level == "camera"] if comparison else [],
        untimed_series=_summarize_untimed_rows(selection),
        crossings=list(_iter_crossing_sections(selection, bucket_width)),
        error_count=len(error_indices),
        errors=[
            {name: rows[name][index].as_py() for name in ("camera", "uri", "error", "captured_at")}
            for index in error_indices[:_MAX_LISTED_ERRORS].tolist()
        ],
    )


def _get_peak(summary: SeriesSummary) -> float:
    return -1 if summary.peak_index is None else float(summary.series.counts[summary.peak_index])


def _get_capture_times(rows: pa.Table | None) -> IntArray:
    return np.zeros(0, np.int64) if rows is None else rows["captured_at"].drop_null().cast(pa.int64()).to_numpy()


def _describe_clock(selection: CountSelection) -> dict[str, Any]:
    """Return the time range and each UTC offset in it, in milliseconds, for templates/format.js."""
    times = np.r_[selection.start, selection.end, _get_capture_times(selection.crossing_rows)]
    start, end = int(times.min()) - 32 * DAY, int(times.max()) + 32 * DAY  # A bucket may extend past the frames.
    offsets = [
        {"start": time // 1000, "offset": offset // 1000, "name": to_datetime(time, selection.timezone).tzname()}
        for time, offset in find_utc_offset_changes(start, end, selection.timezone)
    ]
    return {"start": selection.start // 1000, "end": selection.end // 1000, "offsets": offsets}


def _iter_timestamp_warnings(selection: CountSelection) -> Iterator[str]:
    times = _get_capture_times(selection.rows)
    if len(times) > 20 and np.ptp(times) > DAY + 20 * np.ptp(np.percentile(times, [5, 95])):
        yield "Some capture times are outliers, possibly from an unset clock. Exclude them with --start and --end."
    names = [
        camera.name
        for camera in selection.cameras
        if np.count_nonzero(np.diff(camera.timeline.times) == 0) > len(camera.timeline.times) / 10
    ]
    if names:
        yield (
            f"Over 10% of the frames of {', '.join(names):.300} have duplicate capture times. "
            "If they are from several cameras, count them with --zones."
        )


def _iter_highest_periods(series_index: int, summary: SeriesSummary) -> Iterator[Highlight]:
    for threshold, periods in summary.periods.items():
        peaks = threshold.get_values(summary.series)[periods.peak_indices]
        for index in np.argsort(-peaks, kind="stable")[:_MAX_HIGHLIGHTS]:
            peak = f"{peaks[index]:.2f}/m²" if threshold.is_per_m2 else f"{peaks[index]:,.0f}"
            start, end = int(periods.starts[index]), int(periods.ends[index])
            yield Highlight(float(peaks[index]), series_index, start, end, str(threshold), peak)


def _select_highest_periods(periods: Sequence[Highlight]) -> list[Highlight]:
    """Return the highest periods of each threshold, so that a density is never ranked against a count."""
    periods_by_threshold = defaultdict(list)
    for period in sorted(periods, key=lambda period: -period.rank):
        periods_by_threshold[period.text].append(period)
    count = max(1, _MAX_HIGHLIGHTS // max(1, len(periods_by_threshold)))
    return [period for ranked in periods_by_threshold.values() for period in ranked[:count]]


def _iter_longest_outages(series_index: int, summary: SeriesSummary) -> Iterator[Highlight]:
    if summary.camera and summary.outages:
        starts, ends, causes = summary.outages
        for index in np.argsort(starts - ends, kind="stable")[:_MAX_HIGHLIGHTS]:
            start, end = int(starts[index]), int(ends[index])
            yield Highlight(end - start, series_index, start, end, causes[index])


def _total_thresholds(summaries: Sequence[SeriesSummary]) -> list[dict[str, Any]]:
    """For each threshold value, return the series that was above it the longest, and how many exceeded it."""
    durations_by_label = defaultdict(list)
    for index, summary in enumerate(summaries):
        for threshold, duration in summary.durations_above.items():
            durations_by_label[str(threshold)].append((duration, -index, len(summary.periods[threshold])))
    return [
        {
            "label": label,
            "duration": max(durations)[0],
            "series_index": -max(durations)[1],
            "period_count": max(durations)[2],
            "series_count": sum(duration > 0 for duration, *_ in durations),
        }
        for label, durations in durations_by_label.items()
    ]


def _total_outages(summaries: Sequence[SeriesSummary]) -> dict[str, int]:
    """Return the duration of each cause of missing data, summed over the cameras."""
    durations: dict[str, int] = defaultdict(int)
    for summary in summaries:
        if summary.camera and summary.outages:
            starts, ends, causes = summary.outages
            for cause in set(causes):
                durations[cause] += int((ends - starts)[causes == cause].sum())
    return dict(sorted(durations.items(), key=lambda item: -item[1]))


def _group_changes(summaries: Sequence[SeriesSummary]) -> list[tuple[Change, list[str]]]:
    """Return each distinct change at its first occurrence, with the cameras that had it."""
    cameras_by_text: dict[str, tuple[Change, dict[str, None]]] = {}
    changes = ((change, item.camera.name) for item in summaries if item.camera for change in item.changes)
    for change, camera in sorted(changes, key=lambda pair: pair[0].time):
        cameras_by_text.setdefault(change.text, (change, {}))[1][camera] = None
    return [(change, list(cameras)) for change, cameras in cameras_by_text.values()]


def _summarize_untimed_rows(selection: CountSelection) -> list[dict[str, Any]]:
    """Return the mean and the peak of the usable images with no capture time, for each camera and zone."""
    rows = selection.rows.filter(pc.field("captured_at").is_null())
    rows = rows.filter(pa.array(compute_cause_codes(rows, selection.include_flagged) < 0))
    frames = pa.table({"camera": rows["camera"].cast(pa.string()), "uri": rows["uri"], "count": rows["count"]})
    zones = pc.list_flatten(rows["zones"])
    zone_rows = (
        frames.drop_columns("count")
        .take(pc.list_parent_indices(rows["zones"]))
        .append_column("count", pc.struct_field(zones, "count"))
        .append_column("zone", pc.struct_field(zones, "name"))
    )
    totals = (
        pa.concat_tables([frames, zone_rows], promote_options="default")
        .sort_by([("count", "descending")])
        .group_by(["camera", "zone"], use_threads=False)
        .aggregate([("count", "count"), ("count", "mean"), ("count", "max"), ("uri", "first")])
    )
    return sorted(totals.to_pylist(), key=lambda row: (row["camera"], row["zone"] or ""))[:_MAX_SERIES]


def _iter_crossing_sections(selection: CountSelection, requested: BucketWidth | None) -> Iterator[dict[str, Any]]:
    if (rows := selection.crossing_rows) is None:
        return
    totals = rows.group_by(["camera", "line"]).aggregate([("entries", "sum"), ("exits", "sum")])
    lines_by_camera = defaultdict(list)
    for line in totals.sort_by([("camera", "ascending"), ("line", "ascending")]).to_pylist():
        lines_by_camera[line["camera"]].append(line)
    duration = int(np.ptp(times)) + 1 if len(times := _get_capture_times(rows)) else 1
    max_count = min(_MAX_CROSSING_BUCKETS, _MAX_TOTAL_CROSSING_BUCKETS // max(1, len(lines_by_camera)))
    # By default, buckets are one hour wide. A range of a few hours gets up to 60 narrower ones.
    default_width = BucketWidth(max(10**7, min(HOUR, select_bucket_width(duration, 60, None).length)))
    width = select_bucket_width(duration, max_count, requested or default_width)
    buckets = resample_crossing_rows(rows, width, selection.timezone)
    for camera, lines in lines_by_camera.items():
        camera_buckets = buckets.filter(pc.field("camera") == camera)
        payload = build_crossings_payload(camera_buckets, width) if len(camera_buckets) else None
        yield {"camera": camera, "lines": lines, "payload": payload}
