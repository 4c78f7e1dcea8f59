"""Converts count rows to one time series for each camera, zone and group, and finds their outages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headcount.reports.buckets import IntArray
from headcount.reports.changes import HASH_COLUMNS, CountVersion, list_versions
from headcount.reports.timeseries import (
    GAP_FACTOR,
    BoolArray,
    FloatArray,
    SeriesKey,
    Timeline,
    TimeSeries,
    build_timeline,
    find_periods,
    sum_series,
)
from headcount.schemas.alerts import Area
from headcount.schemas.flags import UNUSABLE_FLAGS

_UNUSABLE_CAUSES = ("not counted", *UNUSABLE_FLAGS)


class Intervals(NamedTuple):
    """Time intervals in chronological order, each with a cause."""

    starts: IntArray
    ends: IntArray
    causes: NDArray[np.object_]


@dataclass(frozen=True, eq=False)
class CameraOccupancy:
    name: str
    series: list[TimeSeries]  # The whole frame, then each zone. They share one timeline.
    row_indices: IntArray  # The row of each frame.
    frame_intervals: tuple[int, int]  # At the first and at the last frame.
    cause_codes: NDArray[np.int8]  # For each frame, an index into `_UNUSABLE_CAUSES`, or -1 if it is usable.
    versions: list[CountVersion]

    @property
    def timeline(self) -> Timeline:
        return self.series[0].timeline

    def find_outages(self, start: int, end: int) -> Intervals:
        """Return the gaps in [`start`, `end`), and the runs of unusable frames."""
        times, starts, ends = self.timeline
        gap_starts, gap_ends = np.r_[start, ends], np.r_[starts, end]
        is_gap = gap_ends > gap_starts
        if len(times):
            is_gap[0] &= times[0] - start > GAP_FACTOR * self.frame_intervals[0]
            is_gap[-1] &= end - times[-1] > GAP_FACTOR * self.frame_intervals[1]
        intervals_by_cause = {"no frames": (gap_starts[is_gap], gap_ends[is_gap])}
        for code in np.unique(self.cause_codes[self.cause_codes >= 0]):
            periods = find_periods(self.timeline, self.cause_codes == code, np.zeros(len(times)))
            intervals_by_cause[_UNUSABLE_CAUSES[code]] = (periods.starts, periods.ends)
        return merge_intervals(intervals_by_cause)


def merge_intervals(intervals_by_cause: Mapping[str, tuple[IntArray, IntArray]]) -> Intervals:
    """Combine the (starts, ends) of each cause in chronological order."""
    no_times = np.zeros(0, np.int64)
    starts, ends = (
        np.concatenate([no_times, *(pair[side] for pair in intervals_by_cause.values())]) for side in (0, 1)
    )
    causes = np.array(list(intervals_by_cause), object).repeat([len(pair[0]) for pair in intervals_by_cause.values()])
    order = starts.argsort(kind="stable")
    return Intervals(starts[order], ends[order], causes[order])


def compute_flag_masks(rows: pa.Table) -> dict[str, BoolArray]:
    """Return, for each flag that occurs in `rows`, a mask of the rows that have it."""
    names, codes = encode_column(pc.list_flatten(rows["flags"]))
    row_indices = pc.list_parent_indices(rows["flags"]).to_numpy()
    masks = {name: np.zeros(len(rows), bool) for name in names}
    for code, mask in enumerate(masks.values()):
        mask[row_indices[codes == code]] = True
    return masks


def compute_cause_codes(rows: pa.Table, include_flagged: bool) -> NDArray[np.int8]:
    """Return why each row is missing data, as an index into `_UNUSABLE_CAUSES`, or -1 if it is usable."""
    masks = {} if include_flagged else compute_flag_masks(rows)
    masks["not counted"] = rows["count"].is_null().to_numpy()
    codes = np.full(len(rows), -1, np.int8)
    for code, cause in reversed(list(enumerate(_UNUSABLE_CAUSES))):
        if cause in masks:
            codes[masks[cause]] = code
    return codes


def encode_column(column: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32]]:
    """Return the distinct values of a string column, and each row's index into them. A null has the index -1."""
    encoded = column.dictionary_encode().unify_dictionaries()
    if not encoded.num_chunks:
        return [], np.zeros(0, np.int32)
    codes = pa.chunked_array([chunk.indices for chunk in encoded.chunks]).cast(pa.int32()).fill_null(-1)
    return encoded.chunk(0).dictionary.to_pylist(), codes.to_numpy()


def build_cameras(rows: pa.Table, camera_names: Sequence[str], include_flagged: bool) -> list[CameraOccupancy]:
    """Return the series of each of `camera_names`. Rows with no capture time are ignored."""
    cameras = _build_whole_frame_series(rows, camera_names, include_flagged)
    pa.default_memory_pool().release_unused()
    _append_zone_series(rows, cameras)
    return cameras


def _build_whole_frame_series(
    rows: pa.Table, camera_names: Sequence[str], include_flagged: bool
) -> list[CameraOccupancy]:
    times = rows["captured_at"].cast(pa.int64()).fill_null(0).to_numpy()
    has_time, is_video = (rows[name].is_valid().to_numpy() for name in ("captured_at", "video_seconds"))
    cause_codes = compute_cause_codes(rows, include_flagged)
    counts = rows["count"].to_numpy()
    version_codes = is_video.astype(np.int64)
    for name in HASH_COLUMNS:
        hashes, codes = encode_column(rows[name])
        version_codes = version_codes * (len(hashes) + 1) + codes + 1
    names, camera_codes = encode_column(rows["camera"])
    order = camera_codes.argsort(kind="stable")
    boundaries = np.r_[0, np.bincount(camera_codes, minlength=len(names)).cumsum()]
    indices_by_name = {name: order[boundaries[code] : boundaries[code + 1]] for code, name in enumerate(names)}

    cameras = []
    for name in camera_names:
        indices = indices_by_name.get(name, order[:0])
        indices = indices[has_time[indices]]
        indices = indices[times[indices].argsort(kind="stable")]
        timeline, frame_intervals = build_timeline(times[indices], is_video[indices])
        causes = cause_codes[indices]
        series = [TimeSeries(SeriesKey(camera=name), timeline, np.where(causes < 0, counts[indices], np.nan))]
        counted = indices[~np.isnan(counts[indices])]
        versions = list_versions(rows, counted, times[counted], is_video[counted], version_codes[counted])
        outer_intervals = (int(frame_intervals[0]), int(frame_intervals[-1])) if len(indices) else (0, 0)
        cameras.append(CameraOccupancy(name, series, indices, outer_intervals, causes, versions))
    return cameras


def iter_groups(
    members_by_group: Mapping[str, Sequence[Area]], cameras: Sequence[CameraOccupancy]
) -> Iterator[TimeSeries]:
    """Yield the sum of each group's members. A member with no frames leaves its group with no data."""
    series_by_area = {(series.key.camera, series.key.zone): series for camera in cameras for series in camera.series}
    no_times = np.zeros(0, np.int64)
    for name, members in members_by_group.items():
        if all(member in series_by_area for member in members):
            yield sum_series(SeriesKey(group=name), [series_by_area[member] for member in members])
        else:
            yield TimeSeries(SeriesKey(group=name), Timeline(no_times, no_times, no_times), np.zeros(0))


def _append_zone_series(rows: pa.Table, cameras: Sequence[CameraOccupancy]) -> None:
    """Add a series for each zone to `camera.series`. The `zones` column is converted one chunk at a time."""
    camera_indices, frame_indices = np.full(len(rows), -1, np.int32), np.zeros(len(rows), np.int32)
    for camera_index, camera in enumerate(cameras):
        is_usable = camera.cause_codes < 0
        camera_indices[camera.row_indices[is_usable]] = camera_index
        frame_indices[camera.row_indices[is_usable]] = np.flatnonzero(is_usable)
    values_by_zone: dict[tuple[int, str], FloatArray] = {}  # Shape (2, frames): the counts and the densities.
    for start in range(0, len(rows), batch_size := 50_000):
        column = rows["zones"].slice(start, batch_size).combine_chunks()
        zones, row_indices = column.flatten(), start + pc.list_parent_indices(column).to_numpy()
        names, codes = encode_column(pa.chunked_array([zones.field("name")]))
        values = np.array([zones.field(name).to_numpy(zero_copy_only=False) for name in ("count", "per_m2")])
        keys = camera_indices[row_indices].astype(np.int64) * len(names) + codes
        order = keys.argsort(kind="stable")
        order = order[keys[order] >= 0]
        for entries in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else ():
            camera_index, code = divmod(int(keys[entries[0]]), len(names))
            if (key := (camera_index, names[code])) not in values_by_zone:
                values_by_zone[key] = np.full((2, len(cameras[camera_index].row_indices)), np.nan)
            values_by_zone[key][:, frame_indices[row_indices[entries]]] = values[:, entries]
    for (camera_index, zone), (counts, per_m2) in sorted(values_by_zone.items()):
        camera = cameras[camera_index]
        densities = None if np.isnan(per_m2).all() else per_m2
        camera.series.append(TimeSeries(SeriesKey(camera=camera.name, zone=zone), camera.timeline, counts, densities))
