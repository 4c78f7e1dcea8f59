"""Builds the payload of each section of the HTML report, within size limits that all sections share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headcount.reports.buckets import (
    DAY,
    FIRST_MONDAY,
    HOUR,
    MINUTE,
    SECOND,
    WEEK,
    BucketWidth,
    IntArray,
    build_contiguous_edges,
    compute_utc_offsets,
)
from headcount.reports.formatting import format_duration, truncate_start
from headcount.reports.occupancy import Intervals, compute_flag_masks, merge_intervals
from headcount.reports.payload import Column, encode_payload, pack_durations, pack_times
from headcount.reports.query import CountSelection
from headcount.reports.resample import build_shared_edges
from headcount.reports.summary import SeriesSummary
from headcount.reports.timeseries import (
    FloatArray,
    Periods,
    TimeSeries,
    aggregate_buckets,
    compute_means,
    find_periods,
    integrate_buckets,
)
from headcount.schemas.flags import UNUSABLE_FLAGS

# These limits keep the file under 10 MB. Each total applies to all sections together.
_MAX_TOTAL_POINTS, _MAX_POINTS_PER_CHART = 600_000, 50_000
_MAX_TOTAL_PERIODS, _MAX_TOTAL_INTERVALS = 300_000, 50_000
_MAX_TOTAL_DAYS, _MAX_DAYS_PER_TABLE = 100_000, 1100
_MAX_CHANGES, _MAX_PEAKS = 50, 5
_HOURS_PER_WEEK = WEEK // HOUR
_CHART_WIDTHS = [count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 20, 30)]
_CHART_WIDTHS += [count * HOUR for count in (1, 2, 3, 6, 12)]
_CALENDAR_WIDTHS = {"day": BucketWidth(DAY), "week": BucketWidth(WEEK), "month": BucketWidth(1, is_months=True)}


def select_bucket_width(duration: int, max_count: int, requested: BucketWidth | None) -> BucketWidth:
    """Return `requested`, or else the narrowest round width that divides `duration` into `max_count` buckets."""
    if requested and (requested.is_months or duration <= max_count * requested.length):
        return requested
    widths = (width for width in _CHART_WIDTHS if duration <= max_count * width)
    return BucketWidth(next(widths, -(-duration // (max_count * DAY)) * DAY))


class SectionBuilder:
    """`chart_width` is the requested width of a chart's buckets. Without it, a chart has every frame if they fit."""

    def __init__(
        self, selection: CountSelection, summaries: Sequence[SeriesSummary], chart_width: BucketWidth | None
    ) -> None:
        self._selection = selection
        start, end, timezone = selection.start, selection.end, selection.timezone
        frame_counts = [len(summary.series.counts) for summary in summaries]
        max_points = min(_compute_fair_limit(frame_counts, _MAX_TOTAL_POINTS), _MAX_POINTS_PER_CHART)
        self._max_frames = 0 if chart_width else max_points
        self._chart_width = select_bucket_width(end - start, max_points, chart_width)
        self._chart_edges = build_contiguous_edges(start, end, self._chart_width, timezone)

        max_days = min(_MAX_TOTAL_DAYS // len(summaries), _MAX_DAYS_PER_TABLE)
        fitting_names = (name for name, size in (("day", DAY), ("week", WEEK)) if end - start <= max_days * size)
        self.calendar_unit = next(fitting_names, "month")
        self.day_edges = build_contiguous_edges(start, end, _CALENDAR_WIDTHS[self.calendar_unit], timezone)

        self._hour_edges = build_shared_edges(selection.list_series(), BucketWidth(HOUR), timezone)
        hour_starts = self._hour_edges[:-1]
        self._week_hours = (hour_starts + compute_utc_offsets(hour_starts, timezone) - FIRST_MONDAY) % WEEK // HOUR

        period_counts = [len(periods) for summary in summaries for periods in summary.periods.values()]
        self.max_periods = _compute_fair_limit(period_counts, _MAX_TOTAL_PERIODS)
        flag_masks = compute_flag_masks(selection.rows)
        self._flagged = {
            camera.name: merge_intervals(
                {
                    flag: (periods.starts, periods.ends)
                    for flag, mask in flag_masks.items()
                    if selection.include_flagged or flag not in UNUSABLE_FLAGS
                    for is_flagged in [mask[camera.row_indices] & (camera.cause_codes < 0)]
                    for periods in [find_periods(camera.timeline, is_flagged, camera.series[0].counts)]
                }
            )
            for camera in selection.cameras
        }
        all_intervals = [*self._flagged.values(), *(summary.outages for summary in summaries if summary.outages)]
        self._max_intervals = _compute_fair_limit([len(item.starts) for item in all_intervals], _MAX_TOTAL_INTERVALS)

    def build_payload(self, summary: SeriesSummary) -> str:
        series = summary.series
        flagged = self._flagged[series.key.camera] if series.key.camera and not series.key.zone else None
        return encode_payload(
            {
                "chart": self._build_chart(series),
                "days": self._build_days(series),
                "heatMap": self._build_heat_map(series),
                "thresholds": [
                    self._build_periods(series, periods, threshold.get_values(series), threshold.value)
                    | {"label": str(threshold), "isPerM2": threshold.is_per_m2}
                    for threshold, periods in summary.periods.items()
                ],
                "peaks": [self.describe_frame(summary, index) for index in _find_separate_peaks(series)],
                "outages": summary.outages and self._build_intervals(summary.outages),
                "flagged": flagged and self._build_intervals(flagged),
                "changes": [
                    {"time": change.time // 1000, "kind": change.kind, "text": change.text}
                    for change in summary.changes[:_MAX_CHANGES]
                ],
            }
        )

    def describe_frame(self, summary: SeriesSummary, index: int) -> dict[str, Any]:
        """Return a frame's time in milliseconds, its URI, and its count with the interval or the density."""
        series, rows = summary.series, self._selection.rows
        text, uri = f"{series.counts[index]:,.0f}", None
        if series.per_m2 is not None and not np.isnan(series.per_m2[index]):
            text += f" ({series.per_m2[index]:.2f}/m²)"
        if summary.camera:
            row_index = int(summary.camera.row_indices[index])
            uri, low, high = (rows[name][row_index].as_py() for name in ("uri", "low", "high"))
            if series.key.zone is None and low is not None:
                text += f" ({low:,.0f}–{high:,.0f})"
        return {"time": int(series.timeline.times[index]) // 1000, "text": text, "uri": uri and truncate_start(uri)}

    def _build_chart(self, series: TimeSeries) -> dict[str, Column]:
        """Return a point for each frame or bucket with data. `frameOffsets` lead from its start to its peak frame."""
        times, starts, ends = series.timeline
        if len(times) <= self._max_frames:
            indices = np.flatnonzero(~np.isnan(series.counts))
            return {
                "starts": pack_times(starts[indices]),
                "durations": Column(ends[indices] // 1000 - starts[indices] // 1000),
                "frameOffsets": pack_durations((times - starts)[indices]),
                "means": Column(series.counts[indices], 1),
            }
        buckets = aggregate_buckets(series.timeline, series.counts, self._chart_edges)
        indices = np.flatnonzero(buckets.covered)
        bucket_starts = self._chart_edges[indices]
        return {
            "starts": pack_times(bucket_starts),
            "durations": pack_durations(np.diff(self._chart_edges)[indices]),
            "frameOffsets": _pack_whole_seconds(times[buckets.peak_indices[indices]] - bucket_starts),
            "means": Column(buckets.means[indices], 1),
            "minimums": Column(buckets.minimums[indices], decimals := int(buckets.peaks[indices].max(initial=0) < 20)),
            "peaks": Column(buckets.peaks[indices], decimals),
        }

    def _build_days(self, series: TimeSeries) -> dict[str, Any]:
        edges = self.day_edges
        buckets = aggregate_buckets(series.timeline, series.counts, edges)
        peak_times = np.where(buckets.covered > 0, np.r_[series.timeline.times, 0][buckets.peak_indices], edges[:-1])
        return {
            "widthName": self.calendar_unit,
            "starts": pack_times(edges[:-1]),
            "means": Column(buckets.means, 1),
            "peaks": Column(buckets.peaks),
            "peakOffsets": _pack_whole_seconds(peak_times - edges[:-1]),
            "coverage": Column(buckets.covered / np.diff(edges), 4),
        }

    def _build_heat_map(self, series: TimeSeries) -> Column:
        """Return the time-weighted mean of each hour of the week, over the hours that have frames."""
        means, covered = compute_means(series.timeline, series.counts, self._hour_edges)
        weights = np.where(np.diff(series.timeline.times.searchsorted(self._hour_edges)) > 0, covered, 0)
        sums, total_weights = (
            np.bincount(self._week_hours, values, _HOURS_PER_WEEK)
            for values in (np.nan_to_num(means) * weights, weights)
        )
        return Column(sums / np.where(total_weights > 0, total_weights, np.nan), 1)

    def _build_periods(self, series: TimeSeries, periods: Periods, values: FloatArray, limit: float) -> dict[str, Any]:
        """Return the highest periods in which `values` exceed `limit`, and `level`, which is `limit` in people."""
        is_density = values is not series.counts
        kept = periods.take(_select_largest(values[periods.peak_indices], self.max_periods))
        # The table stores no area, so it is derived from the last frame with a nonzero density.
        last_index = np.flatnonzero(values > 0)[-1:]
        area_m2 = float((series.counts[last_index] / values[last_index]).sum()) if is_density else 1
        return {
            "level": limit * area_m2 if area_m2 else 1e9,
            "totalCount": len(periods),
            "starts": pack_times(kept.starts),
            "durations": pack_durations(kept.ends - kept.starts),
            "peaks": Column(values[kept.peak_indices], 2 * is_density),
            "dailyDurations": pack_durations(integrate_buckets(series.timeline, values > limit, self.day_edges)),
        }

    def _build_intervals(self, intervals: Intervals) -> dict[str, Any]:
        durations = intervals.ends - intervals.starts
        indices = _select_largest(durations, self._max_intervals)
        return {
            "totalCount": len(durations),
            "starts": pack_times(intervals.starts[indices]),
            "durations": pack_durations(durations[indices]),
            "causes": intervals.causes[indices].tolist(),
        }


def build_crossings_payload(buckets: pa.Table, width: BucketWidth) -> str:
    """Sum one camera's rows of `resample_crossing_rows` over its lines."""
    sums = [("entries", "sum"), ("exits", "sum"), ("net_occupancy", "max"), ("coverage", "mean")]
    totals = buckets.group_by(["start", "end"]).aggregate(sums).sort_by("start")
    starts, ends = (totals[name].cast(pa.int64()).to_numpy() for name in ("start", "end"))
    entries, exits, net_occupancy, coverage = (totals[f"{name}_{function}"].to_numpy() for name, function in sums)
    return encode_payload(
        {
            "widthName": f"{width.length} mo" if width.is_months else format_duration(width.length),
            "starts": pack_times(starts),
            "durations": pack_durations(ends - starts),
            "entries": Column(entries),
            "exits": Column(exits),
            "netOccupancy": Column(net_occupancy),
            "coverage": Column(coverage, 4),
        }
    )


def _pack_whole_seconds(durations: IntArray) -> Column:
    return pack_durations(durations // SECOND * SECOND)


def _select_largest(values: FloatArray | IntArray, max_count: int) -> IntArray:
    """Return the indices of the `max_count` largest `values`, in ascending order of index."""
    return np.sort(np.argsort(-values, kind="stable")[:max_count])


def _compute_fair_limit(sizes: Sequence[int], max_total: int) -> int:
    """Return the largest limit for which the `sizes`, each cut to the limit, sum to at most `max_total`."""
    remaining = max_total
    for index, size in enumerate(sorted(sizes)):
        if size > (limit := remaining // (len(sizes) - index)):
            return max(limit, 1)
        remaining -= size
    return max_total


def _find_separate_peaks(series: TimeSeries) -> list[int]:
    """Return the indices of the highest counts that are over 1/20 of the series' time range apart."""
    times, candidates = series.timeline.times, np.nan_to_num(series.counts, nan=-1)
    indices: list[int] = []
    while len(times) and len(indices) < _MAX_PEAKS and candidates[index := int(candidates.argmax())] >= 0:
        indices.append(index)
        separation = (times[-1] - times[0]) // 20
        candidates[
            times.searchsorted(times[index] - separation) : times.searchsorted(times[index] + separation + 1)
        ] = -1
    return indices
