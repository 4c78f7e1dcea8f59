"""Tracks one live camera's state, and decides which of its counts an alert may rely on."""

import logging
import math
from collections import Counter, deque
from dataclasses import replace
from typing import Literal, NamedTuple

from headcount.live.messages import CameraErrorMessage, Sample
from headcount.reports.health import find_view_change
from headcount.schemas.count_record import CountRecord
from headcount.schemas.flags import FROZEN_FLAG, UNLIT_FLAGS
from headcount.schemas.health import MIN_FROZEN_SECONDS

logger = logging.getLogger(__name__)

LiveState = Literal["connecting", "ok", "view-changed", "dark", "frozen", "offline"]
TREND_SECONDS = 1800
_TREND_POINT_COUNT = 120
_SIGNATURE_INTERVAL_SECONDS = 60  # A signature in every row would quadruple the table's size.
_MAX_VIEW_HISTORY = 64


class Reading(NamedTuple):
    people: float
    timestamp: float
    changed_at: float  # Of the last frame that differed from the one before it.
    usable_since: float  # The timestamp of the first frame after the last outage.
    is_corrupt: bool  # True if part of the frame is a decoder's fill color, so that `people` may be too low.


class CameraMonitor:
    def __init__(self, name: str, start_time: float) -> None:
        self.name = name
        self.state: LiveState = "connecting"
        self.detail: str | None = None
        self.state_since = start_time
        self.last_sample: Sample | None = None
        self.sample_interval_seconds: float | None = None  # Between the last two samples.
        self.latency_seconds: float | None = None  # From the last frame's arrival to its count.
        self.trend: deque[tuple[float, float]] = deque(maxlen=_TREND_POINT_COUNT)  # (timestamp, peak count) pairs.
        self.unusable_since: float | None = start_time  # When the counts stopped being usable, for any reason.
        self.crossing_counts = Counter[tuple[str, str]]()  # By line and direction.
        self.has_frame_changed = False  # True once a frame has differed from an earlier one.
        self._last_message_time = self._changed_at = self._usable_since = start_time
        self._repeat_count = 0
        self._last_signature_time = -math.inf
        self._view_history: list[bytes] = []
        self._has_view_changed = False

    def add_sample(self, sample: Sample, now: float) -> CountRecord:
        """Update the state, and return the row to store."""
        previous, record = self.last_sample, sample.record
        if sample.is_repeat:
            self._repeat_count += 1
        else:
            self._repeat_count, self._changed_at = 0, sample.timestamp
            self.has_frame_changed = previous is not None
        if self.unusable_since is not None:
            self._usable_since = sample.timestamp
        is_continuous = previous is not None and self.state != "offline"
        self.sample_interval_seconds = sample.timestamp - previous.timestamp if previous and is_continuous else None
        self.last_sample, self.latency_seconds, self._last_message_time = sample, now - sample.timestamp, now
        if UNLIT_FLAGS.intersection(record.flags or ()):
            self._set_state("dark", "the frames are dark or blank", now)
        elif self._repeat_count >= 2 and sample.timestamp - self._changed_at >= MIN_FROZEN_SECONDS:
            self._set_state("frozen", "the frames do not change", now)
            record = replace(record, flags=(*(record.flags or ()), FROZEN_FLAG))
        else:
            if sample.timestamp - self._last_signature_time >= _SIGNATURE_INTERVAL_SECONDS:
                self._last_signature_time = sample.timestamp
                self._add_view(sample.view_signature)
                record = replace(record, view_signature=sample.view_signature)
            if self._has_view_changed:
                self._set_state("view-changed", "the view differs from the earlier one; check the zones", now)
            else:
                self._set_state("ok", None, now)
            self._add_trend_point(sample.timestamp, record.count or 0)
        return record

    def add_error(self, error: CameraErrorMessage, now: float) -> None:
        self._last_message_time = now
        self._set_state("offline", error.message, now)

    def check_timeout(self, now: float, timeout_seconds: float) -> None:
        """Mark the camera offline if its worker has reported neither a count nor an error for `timeout_seconds`."""
        if now - self._last_message_time > timeout_seconds and self.state != "offline":
            self._set_state("offline", f"no count for {timeout_seconds:.0f} s", now)

    def reset_view(self) -> None:
        """Accept the current view as the camera's own."""
        self._view_history, self._has_view_changed = [], False

    def get_reading(self, zone: str | None) -> Reading | None:
        """Return the current count of `zone` or of the whole frame, or None if the camera gives no usable count."""
        if self.unusable_since is not None or self.last_sample is None:
            return None
        record = self.last_sample.record
        counts = {None: record.count} | {item.name: item.count for item in record.zones or ()}
        people = counts.get(zone)  # A zone that a reload added is missing until the next sample.
        if people is None:
            return None
        is_corrupt = "corrupt" in (record.flags or ())
        return Reading(people, self.last_sample.timestamp, self._changed_at, self._usable_since, is_corrupt)

    def _set_state(self, state: LiveState, detail: str | None, now: float) -> None:
        if state != self.state:
            self.state_since = now
            if detail:
                logger.warning("The camera %r is %s: %s", self.name, state, detail)
            elif self.state != "connecting":
                logger.info("The camera %r is ok.", self.name)
        self.state, self.detail = state, detail
        # A dense crowd can hide the background, so a changed view must not suspend alerts.
        if state in ("ok", "view-changed"):
            self.unusable_since = None
        elif self.unusable_since is None:
            self.unusable_since = now

    def _add_view(self, signature: bytes) -> None:
        history = self._view_history
        history.append(signature)
        if (
            len(history) > _MAX_VIEW_HISTORY
        ):  # Subsample the middle, and keep both the original view and the latest ones.
            del history[_MAX_VIEW_HISTORY // 4 : -_MAX_VIEW_HISTORY // 4 : 2]
        self._has_view_changed = find_view_change(history) is not None

    def _add_trend_point(self, timestamp: float, count: float) -> None:
        if self.trend and timestamp - self.trend[-1][0] < TREND_SECONDS / _TREND_POINT_COUNT:
            self.trend[-1] = (self.trend[-1][0], max(self.trend[-1][1], count))
        else:
            self.trend.append((timestamp, count))
