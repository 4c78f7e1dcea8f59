"""Time buckets that follow a time zone's wall clock. Times are int64 microseconds since the Unix epoch."""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from headcount.errors import SettingsError

type IntArray = NDArray[np.int64]

SECOND = 10**6
MINUTE, HOUR, DAY, WEEK = (seconds * SECOND for seconds in (60, 3600, 86_400, 604_800))
FIRST_MONDAY = 4 * DAY  # 1970-01-05. Buckets are counted from it, so that weeks start on a Monday.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OFFSET_RESOLUTION = 15 * MINUTE  # UTC offsets, and the times at which they change, are multiples of it.
_MAX_WIDTH = 3660 * DAY
_UNIT_NAMES = {
    SECOND: ("s", "sec", "second"),
    MINUTE: ("m", "min", "minute"),
    HOUR: ("h", "hr", "hour"),
    DAY: ("d", "day"),
    WEEK: ("w", "week"),
}


class BucketWidth(NamedTuple):
    """A number of microseconds of wall-clock time, or of calendar months if `is_months`."""

    length: int
    is_months: bool = False

    @classmethod
    def from_text(cls, text: str | timedelta) -> Self:
        """Parse a width such as 30s, 15min, 1h, 1d, 1w or 1mo."""
        length = text // timedelta(microseconds=1) if isinstance(text, timedelta) else 0
        # "1M" is a month in pandas and a minute elsewhere, so it is rejected.
        if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)? ?(?!M$)([A-Za-z]+?)s?", str(text).strip()):
            number, unit = float(match[1] or 1), match[2].lower()
            if unit in ("mo", "month") and number.is_integer() and 1 <= number <= 120:
                return cls(int(number), is_months=True)
            if not str(text).endswith("ms"):
                length = sum(round(number * size) for size, names in _UNIT_NAMES.items() if unit in names)
        if not SECOND <= length <= _MAX_WIDTH or length % SECOND:
            raise SettingsError(
                f"expected a bucket width from 1 second to 10 years, such as 15min, 1h, 1d, 1w or 1mo, not {text!r}"
            )
        return cls(length)


def build_bucket_edges(times: IntArray, width: BucketWidth, timezone: ZoneInfo) -> IntArray:
    """Return the sorted start and end of every bucket that contains one of `times`.

    An edge is a multiple of `width` on the wall clock, so a day has 23 or 25 hours at a daylight saving transition.
    A repeated hour has its own buckets if `width` is at most one hour, and otherwise extends the bucket that has it.
    """
    resolution = _OFFSET_RESOLUTION if width.is_months else math.gcd(width.length, _OFFSET_RESOLUTION)
    samples = pc.unique(times // resolution).to_numpy() * resolution
    # Near a transition, a bucket's edges may have either of the two offsets.
    wall_times = np.concatenate([samples + offsets for offsets in _compute_surrounding_offsets(samples, timezone)])
    if width.is_months:
        numbers = wall_times.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64) // width.length
        months = np.union1d(numbers, numbers + 1) * width.length
        wall_edges = months.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)
    else:
        numbers = (wall_times - FIRST_MONDAY) // width.length
        wall_edges = np.union1d(numbers, numbers + 1) * width.length + FIRST_MONDAY

    offsets_before, offsets_after = _compute_surrounding_offsets(wall_edges, timezone)
    edges_before, edges_after = wall_edges - offsets_before, wall_edges - offsets_after
    is_valid_before = compute_utc_offsets(edges_before, timezone) == offsets_before
    is_valid_after = compute_utc_offsets(edges_after, timezone) == offsets_after
    skipped_edges = edges_after[~is_valid_before & ~is_valid_after]
    transitions = np.array([_find_next_transition(edge, timezone) for edge in skipped_edges.tolist()], np.int64)
    if width.is_months or width.length > HOUR:
        is_valid_after &= ~is_valid_before
    return np.unique(np.concatenate([edges_before[is_valid_before], edges_after[is_valid_after], transitions]))


def build_contiguous_edges(start: int, end: int, width: BucketWidth, timezone: ZoneInfo) -> IntArray:
    """Return the edges of all buckets that overlap [`start`, `end`)."""
    step = WEEK if width.is_months else max(width.length // 2, SECOND)
    edges = build_bucket_edges(np.r_[np.arange(start, end, step), end - 1], width, timezone)
    return edges[edges.searchsorted(start, "right") - 1 : edges.searchsorted(end) + 1]


def compute_utc_offsets(times: IntArray, timezone: ZoneInfo) -> IntArray:
    """Return the UTC offset of `timezone` at each of `times`."""
    steps, inverse_indices = np.unique(times // _OFFSET_RESOLUTION, return_inverse=True)
    offsets = [_get_utc_offset(step * _OFFSET_RESOLUTION, timezone) for step in steps.tolist()]
    return np.array(offsets, np.int64)[inverse_indices]


def find_utc_offset_changes(start: int, end: int, timezone: ZoneInfo) -> list[tuple[int, int]]:
    """Return (time, UTC offset) at `start`, and at each change of the offset until `end`."""
    days = np.arange(start, end + DAY, DAY)
    indices = np.flatnonzero(np.diff(compute_utc_offsets(days, timezone)))
    times = [start, *(_find_next_transition(day, timezone) for day in days[indices].tolist())]
    return [(time, _get_utc_offset(time, timezone)) for time in times]


def to_microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def to_datetime(time: int, timezone: ZoneInfo) -> datetime:
    return (_EPOCH + timedelta(microseconds=int(time))).astimezone(timezone)


def _get_utc_offset(time: int, timezone: ZoneInfo) -> int:
    offset = datetime.fromtimestamp(time // SECOND, timezone).utcoffset()
    return int(offset.total_seconds()) * SECOND if offset else 0


def _compute_surrounding_offsets(times: IntArray, timezone: ZoneInfo) -> tuple[IntArray, IntArray]:
    """Return the UTC offsets at least one day before and at least one day after each of `times`."""
    midnights = times // DAY * DAY
    return compute_utc_offsets(midnights - DAY, timezone), compute_utc_offsets(midnights + 2 * DAY, timezone)


def _find_next_transition(time: int, timezone: ZoneInfo) -> int:
    """Return the first change of the UTC offset after `time`. There must be one within four days."""
    steps = (time // _OFFSET_RESOLUTION + np.arange(4 * DAY // _OFFSET_RESOLUTION)) * _OFFSET_RESOLUTION
    offsets = compute_utc_offsets(steps, timezone)
    return int(steps[(offsets != offsets[0]).argmax()])
