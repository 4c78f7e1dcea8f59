"""The figures of each series over a report's whole time range, and their change from the period before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headcount.reports.buckets import DAY, WEEK, compute_utc_offsets
from headcount.reports.changes import Change, CountVersion, iter_changes
from headcount.reports.occupancy import CameraOccupancy, Intervals, merge_intervals
from headcount.reports.query import CountSelection
from headcount.reports.thresholds import Threshold, select_thresholds
from headcount.reports.timeseries import GAP_FACTOR, Periods, SeriesKey, TimeSeries, compute_means

# A mean is compared only with one whose covered time is within this factor of its own.
_MAX_COVERAGE_RATIO = 2


class Totals(NamedTuple):
    """The time-weighted mean of a series over an interval, and the time that has data."""

    mean: float
    covered: int


class PreviousPeriod(NamedTuple):
    """What a report retains of the period before its `start`."""

    start: int
    totals: dict[SeriesKey, Totals]
    last_versions: dict[str, CountVersion]  # By camera.

    def add_selection(self, selection: CountSelection) -> None:
        """Add the next part of the period, so that its rows need not be in memory together."""
        for series in selection.list_series():
            new = compute_totals(series, selection.start, selection.end)
            if new.covered:
                old = self.totals.get(series.key, Totals(0, 0))
                covered = old.covered + new.covered
                self.totals[series.key] = Totals((old.mean * old.covered + new.mean * new.covered) / covered, covered)
        self.last_versions.update({camera.name: camera.versions[-1] for camera in selection.cameras if camera.versions})


class Comparison(NamedTuple):
    """The means over [start, end) and over the period of the same wall-clock length before it."""

    previous_start: int
    start: int
    end: int
    means: dict[SeriesKey, tuple[float, float]]  # The previous and the current mean.


@dataclass(frozen=True, eq=False)
class SeriesSummary:
    series: TimeSeries
    camera: CameraOccupancy | None  # None for a group.
    mean: float | None
    peak_index: int | None
    coverage: float
    periods: dict[Threshold, Periods]
    outages: Intervals | None  # None for a zone, which has its camera's.
    changes: list[Change]

    @property
    def durations_above(self) -> dict[Threshold, int]:
        return {threshold: int((periods.ends - periods.starts).sum()) for threshold, periods in self.periods.items()}


def compute_totals(series: TimeSeries, start: int, end: int) -> Totals:
    means, covered = compute_means(series.timeline, series.counts, np.array([start, end]))
    return Totals(float(means[0]), int(covered[0]))


def compare_periods(selection: CountSelection, previous: PreviousPeriod | None) -> Comparison | None:
    """Compare the report's range with `previous`. Without it, compare the last week or day with the one before."""
    start, end = selection.start, selection.end
    all_series = selection.list_series()
    if previous is None or not previous.totals:
        lengths = [length for length in (WEEK, DAY) if end - start >= 1.9 * length]
        if not lengths:
            return None
        times = end - lengths[0] * np.arange(3)
        offsets = compute_utc_offsets(times, selection.timezone)
        _, start, previous_start = (times + offsets[0] - offsets).tolist()
        totals = {series.key: compute_totals(series, previous_start, start) for series in all_series}
        previous = PreviousPeriod(previous_start, totals, {})
    means = {}
    for series in all_series:
        old, new = previous.totals.get(series.key, Totals(0, 0)), compute_totals(series, start, end)
        if 0 < max(old.covered, new.covered) <= _MAX_COVERAGE_RATIO * min(old.covered, new.covered):
            means[series.key] = (old.mean, new.mean)
    return Comparison(previous.start, start, end, means) if means else None


def summarize_series(
    selection: CountSelection, thresholds: Sequence[Threshold], previous: PreviousPeriod | None
) -> list[SeriesSummary]:
    """Return a summary of each group, and then of each camera followed by its zones."""

    def summarize(
        series: TimeSeries, camera: CameraOccupancy | None, outages: Intervals | None, changes: list[Change]
    ) -> SeriesSummary:
        # A series' last count may hold past the others', which must not lower their coverage.
        end = min(selection.end, int(series.timeline.ends.max(initial=selection.last_expected_time)))
        mean, covered = compute_totals(series, selection.start, end)
        periods = {threshold: threshold.find_periods(series) for threshold in select_thresholds(series, thresholds)}
        if not covered:
            return SeriesSummary(series, camera, None, None, 0, periods, outages, changes)
        peak_index, coverage = int(np.nanargmax(series.counts)), covered / (end - selection.start)
        return SeriesSummary(series, camera, mean, peak_index, coverage, periods, outages, changes)

    summaries, changes_by_camera = [], {}
    for camera in selection.cameras:
        last_version = previous and previous.last_versions.get(camera.name)
        versions = [last_version, *camera.versions] if last_version else camera.versions
        changes = changes_by_camera[camera.name] = list(iter_changes(versions, selection.settings_by_hash))
        outages = camera.find_outages(selection.start, selection.last_expected_time)
        for series in camera.series:
            zone = series.key.zone
            own_changes = [change for change in changes if change.zone in (None, zone)]
            summaries.append(summarize(series, camera, None if zone else outages, own_changes))
    group_summaries = []
    frame_intervals = {camera.name: max(camera.frame_intervals) for camera in selection.cameras}
    for series in selection.groups:
        members = selection.members_by_group[series.key.group or ""]
        changes = [
            change._replace(text=f"{member.camera}: {change.text}")
            for member in members
            for change in changes_by_camera.get(member.camera, ())
            if change.zone in (None, member.zone)
        ]
        tolerance = GAP_FACTOR * max(frame_intervals.get(member.camera, 0) for member in members)
        outages = _find_group_outages(series, selection.start, selection.last_expected_time, tolerance)
        group_summaries.append(summarize(series, None, outages, sorted(changes, key=lambda change: change.time)))
    return group_summaries + summaries


def _find_group_outages(series: TimeSeries, start: int, end: int, tolerance: int) -> Intervals:
    """Return the gaps in a group's sum. One at either end of the range must be longer than `tolerance`."""
    starts, ends = np.r_[start, series.timeline.ends], np.r_[series.timeline.starts, end]
    is_gap = ends > starts
    is_gap[[0, -1]] = (ends - starts)[[0, -1]] > tolerance
    return merge_intervals({"a member has no data": (starts[is_gap], ends[is_gap])})
