"""Occupancy as a step function of time, and its aggregation. Times are int64 microseconds since the Unix epoch.

Each count holds from its frame's capture time until the next frame. NaN marks missing data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from headcount.reports.buckets import HOUR, MINUTE, IntArray

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]

GAP_FACTOR = 3  # An interval longer than this multiple of the frame interval is a gap.
_DEFAULT_FRAME_INTERVAL = MINUTE  # For a camera with a single capture time.
_LOCAL_WINDOW = 5  # The number of intervals in a local median.
_MAX_LOCAL_INTERVAL = HOUR  # Without a limit, a few frames between long outages would count as a slow frame rate.
_DECIMALS = 6  # Differences of cumulative sums are rounded, to remove their floating-point error.


class Timeline(NamedTuple):
    """For each frame in order: its capture time, and the interval [start, end) for which its count holds.

    `starts` equals `times`, except that frames with the same capture time divide their interval equally.
    """

    times: IntArray
    starts: IntArray
    ends: IntArray


class SeriesKey(NamedTuple):
    """A group, a camera's whole frame, or one zone of a camera."""

    group: str | None = None
    camera: str | None = None
    zone: str | None = None

    @property
    def level(self) -> str:
        return "group" if self.camera is None else "camera" if self.zone is None else "zone"

    @property
    def label(self) -> str:
        return " / ".join(name for name in self if name is not None)


@dataclass(frozen=True, eq=False)
class TimeSeries:
    key: SeriesKey
    timeline: Timeline
    counts: FloatArray
    per_m2: FloatArray | None = None  # None if the area is unknown in every frame.


class Buckets(NamedTuple):
    """One value for each time bucket. `peak_indices` are frame indices, or -1 in a bucket with no data."""

    means: FloatArray
    minimums: FloatArray
    peaks: FloatArray
    peak_indices: IntArray
    covered: IntArray  # The time that has data.
    frame_counts: IntArray  # The usable frames that were captured in the bucket.


@dataclass(frozen=True)
class Periods:
    """Time intervals in chronological order, each with the frame index of its highest value."""

    starts: IntArray
    ends: IntArray
    frame_counts: IntArray
    peak_indices: IntArray

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, indices: IntArray) -> Self:
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))


def build_timeline(times: IntArray, is_video: BoolArray) -> tuple[Timeline, IntArray]:
    """Return the timeline of frames captured at the sorted `times`, and the frame interval at each distinct time.

    A count holds until the next frame, or for one frame interval if a gap follows. Stills and video frames have
    separate frame intervals, so that a clip does not turn the intervals between a camera's stills into gaps.
    """
    if not len(times):
        return Timeline(times, times, times), times
    first_indices = np.flatnonzero(np.r_[True, np.diff(times) > 0])
    distinct_times, is_video = times[first_indices], is_video[first_indices]
    frame_intervals = _estimate_frame_intervals(distinct_times)
    if is_video.any() and not is_video.all():
        for mask in (is_video, ~is_video):
            if mask.sum() > 2:
                frame_intervals[mask] = _estimate_frame_intervals(distinct_times[mask])
    intervals = np.diff(distinct_times)
    is_gap = intervals > GAP_FACTOR * np.maximum(frame_intervals[:-1], frame_intervals[1:] * np.diff(is_video))
    durations = np.r_[np.where(is_gap, frame_intervals[:-1], intervals), frame_intervals[-1]]
    if len(distinct_times) == len(times):
        return Timeline(times, times, times + durations), frame_intervals
    repeats = np.diff(np.r_[first_indices, len(times)])
    ranks = np.arange(len(times)) - first_indices.repeat(repeats)
    durations, sizes = durations.repeat(repeats), repeats.repeat(repeats)
    starts, ends = (times + durations * rank // sizes for rank in (ranks, ranks + 1))
    return Timeline(times, starts, ends), frame_intervals


def aggregate_buckets(timeline: Timeline, values: FloatArray, edges: IntArray) -> Buckets:
    """Return the time-weighted mean, the extremes and the covered time between each pair of consecutive `edges`.

    The extremes are those of the frames captured in the bucket. The count that holds from before the bucket is
    included only if the bucket has no such frame, or if the mean would otherwise lie outside the extremes.
    """
    bucket_count = len(edges) - 1
    if not len(values):
        missing, zeros = np.full(bucket_count, np.nan), np.zeros(bucket_count, np.int64)
        return Buckets(missing, missing, missing, zeros - 1, zeros, zeros)
    is_valid = ~np.isnan(values)
    means, covered = compute_means(timeline, values, edges)
    boundaries = timeline.times.searchsorted(edges)
    frame_counts = np.diff(np.r_[0, is_valid.cumsum()][boundaries])
    peak_indices, minimums = np.full(bucket_count, -1), np.full(bucket_count, np.nan)
    if (has_frames := frame_counts > 0).any():
        first_indices, included_values = boundaries[:-1][has_frames], values[: boundaries[-1]]
        peak_indices[has_frames] = _find_segment_maximums(included_values, first_indices)
        minimums[has_frames] = np.fmin.reduceat(included_values, first_indices)
    held_indices, tolerance = boundaries[:-1] - 1, 10.0**-_DECIMALS
    uses_held_peak = (covered > 0) & (~has_frames | (means > values[peak_indices] + tolerance))
    uses_held_minimum = (covered > 0) & ~(means >= minimums - tolerance)
    peak_indices[uses_held_peak] = held_indices[uses_held_peak]
    minimums[uses_held_minimum] = values[held_indices[uses_held_minimum]]
    peaks = np.where(peak_indices >= 0, values[peak_indices], np.nan)
    return Buckets(means.clip(minimums, peaks), minimums, peaks, peak_indices, covered, frame_counts)


def compute_means(timeline: Timeline, values: FloatArray, edges: IntArray) -> tuple[FloatArray, IntArray]:
    """Return the time-weighted mean of each bucket, or NaN, and the time in it that has data."""
    is_valid = ~np.isnan(values)
    covered = integrate_buckets(timeline, is_valid, edges)
    integrals = integrate_buckets(timeline, np.where(is_valid, values, 0), edges)
    return (integrals / np.where(covered > 0, covered, np.nan)).round(_DECIMALS), covered


def integrate_buckets(timeline: Timeline, values: FloatArray | BoolArray, edges: IntArray) -> NDArray[Any]:
    """Return the integral of the step function `values` over each bucket. A mask gives the time that it is true."""
    if not len(values):
        return np.zeros(len(edges) - 1, np.int64)
    durations = timeline.ends - timeline.starts
    indices = (timeline.starts.searchsorted(edges, "right") - 1).clip(0)
    remainders = (timeline.ends[indices] - edges).clip(0, durations[indices])
    return np.asarray(np.diff((durations * values).cumsum()[indices] - remainders * values[indices]))


def find_periods(timeline: Timeline, mask: BoolArray, values: FloatArray) -> Periods:
    """Return the runs of frames where `mask` is true, split at gaps. A run lasts until its last count stops holding."""
    indices = np.flatnonzero(mask)
    if not len(indices):
        return Periods(indices, indices, indices, indices)
    is_break = timeline.starts[indices[1:]] > timeline.ends[indices[:-1]]
    firsts, lasts = np.flatnonzero(np.r_[True, is_break]), np.flatnonzero(np.r_[is_break, True])
    peak_indices = indices[_find_segment_maximums(values[indices], firsts)]
    return Periods(timeline.starts[indices[firsts]], timeline.ends[indices[lasts]], lasts - firsts + 1, peak_indices)


def sum_series(key: SeriesKey, members: Sequence[TimeSeries]) -> TimeSeries:
    """Return the sum of `members` at each instant. It is missing wherever one of them is."""
    event_times, count_changes, member_changes = [], [], []
    for member in members:
        is_valid = ~np.isnan(member.counts)
        counts = member.counts[is_valid]
        event_times += [member.timeline.starts[is_valid], member.timeline.ends[is_valid]]
        count_changes += [counts, -counts]
        member_changes += [np.full(len(counts), sign, np.int16) for sign in (1, -1)]
    times = np.concatenate(event_times)
    order = times.argsort(kind="stable")
    times = times[order]
    is_complete = np.concatenate(member_changes)[order].cumsum(dtype=np.int32)[:-1] == len(members)
    indices = np.flatnonzero(is_complete & (np.diff(times) > 0))
    totals = np.concatenate(count_changes)[order].cumsum()[indices].round(_DECIMALS) + 0.0  # Adding 0.0 removes -0.0.
    starts = times[indices]
    return TimeSeries(key, Timeline(starts, starts, times[indices + 1]), totals)


def _estimate_frame_intervals(times: IntArray) -> IntArray:
    """Return the expected interval after each of the distinct `times`.

    It is the median interval, or the highest median of `_LOCAL_WINDOW` consecutive intervals that include this one
    if that is longer. A camera may therefore be sampled more slowly for a part of the time.
    """
    intervals = np.diff(times)
    if not len(intervals):
        return np.full(len(times), _DEFAULT_FRAME_INTERVAL)
    median = np.partition(intervals, middle := (len(intervals) - 1) // 2)[middle]
    padded = np.pad(intervals, _LOCAL_WINDOW - 1, "symmetric")
    local_medians = np.sort(sliding_window_view(padded, _LOCAL_WINDOW))[:, _LOCAL_WINDOW // 2]
    local_medians[local_medians > _MAX_LOCAL_INTERVAL + MINUTE] = 0  # One minute allows for jitter.
    shifted = [local_medians[shift : shift + len(intervals)] for shift in range(_LOCAL_WINDOW)]
    estimates = np.maximum(np.maximum.reduce(shifted), median)
    return np.append(estimates, estimates[-1])


def _find_segment_maximums(values: FloatArray, first_indices: IntArray) -> IntArray:
    """Return the index of the first maximum of each segment of `values`. Each must have a value that is not NaN."""
    maximums = np.fmax.reduceat(values, first_indices).repeat(np.diff(np.r_[first_indices, len(values)]))
    matches: IntArray = first_indices[0] + np.flatnonzero(values[first_indices[0] :] == maximums)
    return matches[matches.searchsorted(first_indices)]
