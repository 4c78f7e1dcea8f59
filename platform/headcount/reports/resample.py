"""Occupancy by time bucket, and periods above a threshold, as Arrow tables."""

from collections.abc import Sequence
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from headcount.reports.buckets import SECOND, BucketWidth, IntArray, build_bucket_edges
from headcount.reports.thresholds import Threshold, select_thresholds
from headcount.reports.timeseries import SeriesKey, TimeSeries, aggregate_buckets

_KEY_FIELDS = [(name, pa.string()) for name in ("level", "group", "camera", "zone")]


def resample_series(all_series: Sequence[TimeSeries], width: BucketWidth, timezone: ZoneInfo) -> pa.Table:
    """Return a row for each series and each bucket that has usable frames."""
    timestamp = pa.timestamp("us", timezone.key)
    schema = pa.schema(
        [
            *_KEY_FIELDS,
            *((name, timestamp) for name in ("start", "end")),
            *((name, pa.float64()) for name in ("mean", "peak", "coverage")),
            ("peak_at", timestamp),
            *((name, pa.float64()) for name in ("mean_per_m2", "peak_per_m2")),
            ("frames", pa.int64()),
        ]
    )
    all_edges = build_shared_edges(all_series, width, timezone)
    batches = []
    for series in all_series:
        if not len(series.counts):
            continue
        # Other series' buckets are dropped first, so that the cost does not grow with the square of the series count.
        numbers = np.unique(all_edges.searchsorted(series.timeline.times, "right"))
        edges = all_edges[np.union1d(numbers - 1, numbers)]
        buckets = aggregate_buckets(series.timeline, series.counts, edges)
        columns = {
            "start": edges[:-1],
            "end": edges[1:],
            "mean": buckets.means,
            "peak": buckets.peaks,
            "coverage": buckets.covered / np.diff(edges),
            "peak_at": series.timeline.times[buckets.peak_indices],
        }
        if series.per_m2 is not None:
            densities = aggregate_buckets(series.timeline, series.per_m2, edges)
            columns |= {"mean_per_m2": densities.means, "peak_per_m2": densities.peaks}
        if series.key.group is None:
            columns["frames"] = buckets.frame_counts
        batches.append(_build_batch(series.key, columns, schema).filter(buckets.frame_counts > 0))
    return pa.Table.from_batches(batches, schema)


def list_periods(all_series: Sequence[TimeSeries], thresholds: Sequence[Threshold], timezone: ZoneInfo) -> pa.Table:
    """Return a row for each period in which a series is above one of its thresholds."""
    timestamp = pa.timestamp("us", timezone.key)
    schema = pa.schema(
        [
            *_KEY_FIELDS,
            ("threshold", pa.float64()),
            ("unit", pa.string()),
            *((name, timestamp) for name in ("start", "end")),
            *((name, pa.float64()) for name in ("duration_seconds", "peak")),
            ("peak_at", timestamp),
            ("frames", pa.int64()),
        ]
    )
    batches = []
    for series in all_series:
        for threshold in select_thresholds(series, thresholds):
            periods = threshold.find_periods(series)
            columns = {
                "start": periods.starts,
                "end": periods.ends,
                "threshold": threshold.value,
                "unit": "people_per_m2" if threshold.is_per_m2 else "people",
                "duration_seconds": (periods.ends - periods.starts) / SECOND,
                "peak": threshold.get_values(series)[periods.peak_indices],
                "peak_at": series.timeline.times[periods.peak_indices],
                "frames": periods.frame_counts if series.key.group is None else None,
            }
            batches.append(_build_batch(series.key, columns, schema))
    return pa.Table.from_batches(batches, schema)


def build_shared_edges(all_series: Sequence[TimeSeries], width: BucketWidth, timezone: ZoneInfo) -> IntArray:
    """Return the edges of the buckets that have a frame. A zone's or a group's frames are also a camera's."""
    camera_times = [series.timeline.starts for series in all_series if series.key.level == "camera"]
    return build_bucket_edges(np.concatenate([np.zeros(0, np.int64), *camera_times]), width, timezone)


def _build_batch(key: SeriesKey, columns: dict[str, Any], schema: pa.Schema) -> pa.RecordBatch:
    """Build a batch from arrays and constants. NaN and absent columns become null."""
    columns, row_count = {"level": key.level, **key._asdict(), **columns}, len(columns["start"])
    arrays = [
        pa.array(value, field.type, from_pandas=True)
        if isinstance(value := columns.get(field.name), np.ndarray)
        else pa.repeat(pa.scalar(value, field.type), row_count)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
