"""Entries, exits and net occupancy by time bucket, from the rows of a crossings table."""

from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headcount.reports.buckets import SECOND, BucketWidth, build_bucket_edges
from headcount.reports.occupancy import encode_column


def resample_crossing_rows(rows: pa.Table, width: BucketWidth, timezone: ZoneInfo) -> pa.Table:
    """Return a row for each camera, time bucket and line, in that order. Rows with no capture time are ignored.

    `net_occupancy` is the camera's entries minus its exits, over all its lines, up to the end of the bucket.
    """
    rows = rows.filter(pc.field("captured_at").is_valid())
    times = rows["captured_at"].cast(pa.int64()).to_numpy()
    edges = build_bucket_edges(times, width, timezone)
    keys, values = ["camera", "bucket", "line"], ["entries", "exits", "duration_seconds"]
    totals = (
        rows.append_column("bucket", pa.array(edges.searchsorted(times, "right") - 1))
        .group_by(keys)
        .aggregate([(name, "sum") for name in values])
        .sort_by([(name, "ascending") for name in keys])
    )
    buckets, (_, cameras) = totals["bucket"].to_numpy(), encode_column(totals["camera"])
    entries, exits, seconds = (totals[f"{name}_sum"].to_numpy() for name in values)
    running_net = np.r_[0, (entries - exits).cumsum()]
    bucket_keys = cameras.astype(np.int64) * len(edges) + buckets
    net_occupancy = (
        running_net[bucket_keys.searchsorted(bucket_keys, "right")] - running_net[cameras.searchsorted(cameras)]
    )
    timestamp = pa.timestamp("us", timezone.key)
    return pa.table(
        {
            "camera": totals["camera"],
            "line": totals["line"],
            "start": pa.array(edges[buckets], timestamp),
            "end": pa.array(edges[buckets + 1], timestamp),
            "entries": entries,
            "exits": exits,
            "net_occupancy": net_occupancy,
            "coverage": np.minimum(seconds * SECOND / np.diff(edges)[buckets], 1).round(6),
        }
    )
