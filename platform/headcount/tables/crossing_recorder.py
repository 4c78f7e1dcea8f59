"""Summing crossings by time interval, into the rows of a crossings table."""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from headcount.schemas.crossing_table import INTERVAL_SECONDS
from headcount.schemas.crossings import Crossing
from headcount.tables.crossing_table import SUBDIRECTORY, Row, append_crossing_rows, compact_crossing_table

_MAX_FRAME_GAP_SECONDS = 2  # The time between frames that are further apart was not observed.
_COMMIT_DELAY_SECONDS = 10  # A live interval stays open this long after its end, because crossings are reported late.


@dataclass
class _Interval:
    start_seconds: float
    duration_seconds: float = 0
    totals: Counter[tuple[str, str]] = field(default_factory=Counter)  # By line and direction.


class IntervalTotals:
    """The observed time and the crossings in each interval of `INTERVAL_SECONDS` on one clock."""

    def __init__(self, line_names: Sequence[str]) -> None:
        self._line_names = line_names
        self._intervals: dict[int, _Interval] = {}

    def add_observed_time(self, start_seconds: float, end_seconds: float) -> None:
        for index in range(int(start_seconds // INTERVAL_SECONDS), math.ceil(end_seconds / INTERVAL_SECONDS)):
            start = max(start_seconds, index * INTERVAL_SECONDS)
            interval = self._intervals.setdefault(index, _Interval(start))
            interval.duration_seconds += min(end_seconds, (index + 1) * INTERVAL_SECONDS) - start

    def add_crossing(self, crossing: Crossing) -> None:
        """Add `crossing` to its interval, or to the nearest one if that was not observed or was already removed."""
        index = int(crossing.seconds // INTERVAL_SECONDS)
        if index not in self._intervals:
            index = min(self._intervals, key=lambda other: abs(other - index), default=index)
        self._intervals.setdefault(index, _Interval(crossing.seconds)).totals[crossing.line, crossing.direction] += 1

    def pop_rows(self, end_seconds: float = math.inf) -> Iterator[tuple[float, Row]]:
        """Remove the intervals that end by `end_seconds`. Yield each one's start, with each line's columns."""
        for index in sorted(index for index in self._intervals if (index + 1) * INTERVAL_SECONDS <= end_seconds):
            interval = self._intervals.pop(index)
            for line in self._line_names:
                totals = {"entries": interval.totals[line, "in"], "exits": interval.totals[line, "out"]}
                yield interval.start_seconds, {"line": line, "duration_seconds": interval.duration_seconds, **totals}


class CrossingRecorder:
    """Appends one live camera's crossings to the crossings table inside a count table. Times are POSIX seconds.

    One thread may add frames while another commits.
    """

    def __init__(
        self,
        count_table_uri: str,
        camera_name: str,
        line_names: Iterable[str],
        *,
        source_uri: str,
        model: str,
        weights_hash: str,
        timezone: str | None = None,
    ) -> None:
        self._directory = f"{count_table_uri}/{SUBDIRECTORY}"
        self._columns = {
            "uri": source_uri,
            "camera": camera_name,
            "model": model,
            "weights_hash": weights_hash,
            "timezone": timezone,
        }
        self._totals = IntervalTotals(list(line_names))
        self._frame_seconds = -math.inf
        self._uncommitted_rows: list[Row] = []
        self._totals_lock, self._commit_lock = threading.Lock(), threading.Lock()

    def add_frame(self, seconds: float, crossings: Iterable[Crossing]) -> None:
        with self._totals_lock:
            if 0 < seconds - self._frame_seconds <= _MAX_FRAME_GAP_SECONDS:
                self._totals.add_observed_time(self._frame_seconds, seconds)
            self._frame_seconds = seconds
        self.add_crossings(crossings)

    def add_crossings(self, crossings: Iterable[Crossing]) -> None:
        with self._totals_lock:
            for crossing in crossings:
                self._totals.add_crossing(crossing)

    def commit_rows(self, *, final: bool = False) -> None:
        """Write the complete intervals, or with `final` all of them. If the write raises, the next call retries it."""
        with self._commit_lock:
            columns = self._columns | {"scored_at": datetime.now(UTC)}
            with self._totals_lock:
                end_seconds = math.inf if final else self._frame_seconds - _COMMIT_DELAY_SECONDS
                self._uncommitted_rows += (
                    columns | row | {"captured_at": datetime.fromtimestamp(start_seconds, UTC)}
                    for start_seconds, row in self._totals.pop_rows(end_seconds)
                )
            if self._uncommitted_rows:
                append_crossing_rows(self._directory, self._uncommitted_rows)
                self._uncommitted_rows = []
                compact_crossing_table(self._directory)
