"""Reads the recent frames of each camera in a count table, in memory that does not grow with the table."""

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headcount.errors import SettingsError
from headcount.schemas.validation import format_unknown_name_error
from headcount.tables.count_identity import encode_column
from headcount.tables.count_reader import Selection, get_time_range, iter_counts
from headcount.tables.count_settings import read_settings_history

_COLUMNS = ("uri", "camera", "captured_at", "count", "flags", "view_signature", "error", "scored_at")
_MIN_LOOKBACK = timedelta(days=8)
_MIN_ROW_COUNT = 50_000  # The lookback grows until it has this many rows, or reaches the table's start.
_MAX_FRAMES = 200
_MAX_VIEWS_PER_CHUNK = 256
_MAX_VIEWS = 2048
# A frame's file name, and the directories or archives above it that are named by a date.
_DATED_PATH_PATTERN = r"(/[0-9][0-9_T .-]+(\.[a-z.]+!)?)*/[^/]*$"


class Frame(NamedTuple):
    captured_at: datetime | None
    count: float  # type: ignore[assignment]
    flags: Sequence[str]
    view_signature: bytes | None


@dataclass
class CameraHistory:
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_MAX_FRAMES))  # The last counted ones.
    views: list[Frame] = field(default_factory=list)  # A sample of all those that have a signature.
    is_live: bool = False
    last_error: str | None = None  # If the last row is an error.
    last_scored_at: datetime | None = None
    _longest_gaps: list[timedelta] = field(default_factory=list)

    def add_rows(self, rows: pa.Table) -> None:
        """Add rows that are sorted by time, and later than those added before."""
        self.last_error = rows["error"][-1].as_py()
        rows = rows.filter(rows["count"].is_valid())
        if not len(rows):
            return
        self.is_live = rows["uri"][-1].as_py().startswith("live://")
        self.last_scored_at = max(filter(None, (self.last_scored_at, pc.max(rows["scored_at"]).as_py())))
        times = rows["captured_at"].drop_null().cast(pa.int64()).to_numpy()
        gaps = [timedelta(microseconds=int(gap)) for gap in np.sort(np.diff(times))[-2:]]
        if len(times) and self.frames and (previous_time := self.frames[-1].captured_at):
            gaps.append(rows["captured_at"][0].as_py() - previous_time)
        self._longest_gaps = heapq.nlargest(2, self._longest_gaps + gaps)
        self.frames.extend(_convert_frames(rows[-_MAX_FRAMES:]))
        indices = np.flatnonzero(rows["view_signature"].is_valid())
        tail_length = _MAX_VIEWS_PER_CHUNK // 4
        sample = [indices[: -tail_length : len(indices) // _MAX_VIEWS_PER_CHUNK + 1], indices[-tail_length:]]
        if len(self.views) > _MAX_VIEWS:
            self.views = self.views[::2]
        self.views += _convert_frames(rows.take(np.concatenate(sample)))

    def estimate_max_gap(self) -> timedelta:
        """Return the longest gap that is normal: three intervals, or a recurring pause, such as each night's."""
        times = [frame.captured_at for frame in self.frames if frame.captured_at]
        gaps = sorted(later - earlier for earlier, later in pairwise(times))
        if not gaps:
            return timedelta(days=1)
        # A live camera's earlier outages are no schedule, and a single pause may have been an outage.
        has_pause = len(self._longest_gaps) == 2 and not self.is_live
        return max(3 * gaps[len(gaps) // 2], 1.25 * self._longest_gaps[1] if has_pause else timedelta())


def read_camera_histories(
    directory: str, camera_patterns: Sequence[str] | None, since: datetime | None, now: datetime
) -> dict[str, CameraHistory]:
    """Return the history of each camera that has rows or stored settings.

    If no row has a camera, each directory stands for one, and its key is the directory's URI with a trailing slash.
    """
    first_day, last_day = get_time_range(directory) or (now.date(), now.date())
    end = min(now, datetime.combine(last_day, time.max, UTC))  # A camera's clock may be set far in the future.
    start = max(filter(None, (since, datetime.combine(first_day, time.min, UTC))))
    lookback, row_count, is_complete = _MIN_LOOKBACK, 0, False
    while row_count < _MIN_ROW_COUNT and not is_complete:
        is_complete = lookback > end - start
        histories, row_count = _read_histories(directory, Selection(start=since if is_complete else end - lookback))
        lookback *= 8
    for name in read_settings_history(directory).get_cameras_document()["cameras"]:
        histories.setdefault(name, CameraHistory())
    if camera_patterns is None:
        return histories
    selected: dict[str, CameraHistory] = {}
    for pattern in camera_patterns:
        matches = {name: item for name, item in histories.items() if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise SettingsError(format_unknown_name_error("camera", pattern, list(histories)))
        selected |= matches
    return selected


def _read_histories(directory: str, selection: Selection) -> tuple[dict[str, CameraHistory], int]:
    by_camera, by_directory = (defaultdict[str, CameraHistory](CameraHistory) for _ in range(2))
    row_count = 0
    for rows in iter_counts(directory, _COLUMNS, selection):
        row_count += len(rows)
        _add_chunk(by_camera, rows.filter(rows["camera"].is_valid()))
        if not by_camera:
            rows = rows.filter(rows["view_signature"].is_valid())
            directories = pc.replace_substring_regex(rows["uri"], _DATED_PATH_PATTERN, "/", max_replacements=1)
            _add_chunk(by_directory, rows.set_column(rows.column_names.index("camera"), "camera", directories))
    return dict(by_camera or by_directory), row_count


def _add_chunk(histories: defaultdict[str, CameraHistory], rows: pa.Table) -> None:
    if not len(rows):
        return
    is_undated = rows["captured_at"].null_count > 0
    if is_undated:  # Order such frames by name, with frame9 before frame10.
        padded_uris = pc.replace_substring_regex(rows["uri"], r"(\d+)", r"000000000000\1")
        order = pc.sort_indices(pc.replace_substring_regex(padded_uris, r"0*(\d{12,})", r"\1")).to_numpy()
    else:
        order = np.argsort(rows["captured_at"].cast(pa.int64()).to_numpy(), kind="stable")
    codes = encode_column(rows["camera"])[order]
    rows = rows.take(order[np.argsort(codes, kind="stable")])
    for start, stop in pairwise([0, *np.bincount(codes).cumsum().tolist()]):
        history = histories[rows["camera"][start].as_py()]
        if not (is_undated and history.frames):  # Frames without a time cannot be ordered among those with one.
            history.add_rows(rows[start:stop])


def _convert_frames(rows: pa.Table) -> list[Frame]:
    columns = (rows[name].to_pylist() for name in Frame._fields)
    return [Frame(at, count, flags or (), signature) for at, count, flags, signature in zip(*columns, strict=True)]
