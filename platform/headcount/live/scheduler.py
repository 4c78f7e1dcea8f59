"""Decides which camera to count next. It holds no frames, so an overload lengthens the interval and builds no queue."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from headcount.live.config import CameraTask
from headcount.live.messages import CameraErrorMessage
from headcount.live.repeat_detector import RepeatDetector
from headcount.live.stream_reader import TIMEOUT_SECONDS, StreamReader

_POLL_SECONDS = 0.02
_MAX_FRAME_AGE_SECONDS = 1.0
_MAX_CHEAP_PACKETS = 8  # Decoding more than this is worth avoiding by a wait for the next keyframe.
_MAX_COST_PACKETS = 50
_STALL_SECONDS = TIMEOUT_SECONDS + 1  # For a stream that keeps its connection alive without video.
_REPEAT_SHIFT_FRACTION = 0.07
_GOLDEN_FRACTION = 0.618  # Its multiples spread any number of cameras evenly over the interval.


@dataclass(eq=False)
class CameraSlot:
    """A camera's scheduling state. Times are from `time.monotonic()`."""

    task: CameraTask
    reader: StreamReader
    due_time: float
    requested_time: float = math.inf  # An alert's deadline, at which to count once more.
    last_count_time: float = -math.inf
    last_error_time: float = -math.inf
    last_frame_timestamp: float | None = None  # The POSIX time of the last counted frame.
    is_busy: bool = False
    is_saturated: bool = False
    repeat_detector: RepeatDetector = field(default_factory=RepeatDetector)


class Scheduler:
    def __init__(self, interval_seconds: float, report_error: Callable[[CameraErrorMessage], None]) -> None:
        self.slots: dict[str, CameraSlot] = {}  # Replaced as a whole, so that readers need no lock.
        self._interval_seconds, self._report_error = interval_seconds, report_error
        self._lock = threading.Lock()
        self._last_idle_time = time.monotonic()
        self._is_closed = False

    def set_tasks(self, tasks: Mapping[str, CameraTask]) -> None:
        """Connect to new cameras and disconnect from removed ones. A camera whose URL is unchanged stays connected."""
        slots, now = {}, time.monotonic()
        for index, (name, task) in enumerate(tasks.items()):
            slot = self.slots.get(name)
            if slot is None or slot.task.url != task.url:
                offset_seconds = index * _GOLDEN_FRACTION % 1 * min(self._interval_seconds, 10)
                slot = CameraSlot(task, StreamReader(task.url), now + offset_seconds)
            slot.task, slots[name] = task, slot
        previous_slots, self.slots = self.slots, slots
        for name, slot in previous_slots.items():
            if slots.get(name) is not slot:
                slot.reader.close()

    def request_sample(self, camera: str, timestamp: float) -> None:
        """Count the first frame of `camera` after the POSIX time `timestamp`, in addition to its regular samples."""
        if slot := self.slots.get(camera):
            slot.requested_time = min(slot.requested_time, timestamp - time.time() + time.monotonic())

    def acquire_slot(self) -> CameraSlot | None:
        """Block until a camera is due and has a fresh frame. Return its slot, or None after `close`."""
        with self._lock:
            while not self._is_closed:
                now = time.monotonic()
                if ready_slots := [slot for slot in self.slots.values() if self._poll_slot(slot, now)]:
                    slot = min(ready_slots, key=self._get_priority)
                    slot.is_busy, slot.is_saturated = True, now - self._last_idle_time > self._interval_seconds
                    return slot
                self._last_idle_time = now
                time.sleep(_POLL_SECONDS)
        return None

    def release_slot(self, slot: CameraSlot, start_time: float, *, has_frame: bool) -> None:
        """Schedule the next sample. Without a frame, as before the first keyframe, the camera stays due."""
        slot.last_count_time = start_time
        if has_frame:
            if slot.requested_time <= start_time:
                slot.requested_time = math.inf
            if slot.due_time <= start_time:
                interval = self._interval_seconds
                slot.due_time = max(slot.due_time + interval, start_time + interval / 2)
                # Shift the phase, so that a scene whose period divides the interval is not mistaken for a frozen one.
                slot.due_time += _REPEAT_SHIFT_FRACTION * interval * slot.repeat_detector.is_repeating
        elif start_time - slot.due_time > self._interval_seconds + 3 * _STALL_SECONDS:
            self._throttle_error(slot, start_time, "the stream has no frame that can be decoded")
        slot.is_busy = False

    def close(self) -> None:
        self._is_closed = True
        self.set_tasks({})

    def _get_priority(self, slot: CameraSlot) -> float:
        """Lower is earlier. Under load, cameras that are near a keyframe go first, by up to one interval."""
        decode_cost = min(1, slot.reader.pending_packet_count / _MAX_COST_PACKETS)
        return min(slot.due_time + decode_cost * self._interval_seconds, slot.requested_time)

    def _poll_slot(self, slot: CameraSlot, now: float) -> bool:
        """Return True if `slot` can be counted now. If it is due without a fresh frame, request one or report why."""
        reader, due_time = slot.reader, min(slot.due_time, slot.requested_time)
        if slot.is_busy or now < due_time:
            return False
        oldest_time = max(slot.last_count_time, now - _MAX_FRAME_AGE_SECONDS)
        if slot.requested_time <= now:
            oldest_time = max(oldest_time, slot.requested_time)
        if reader.last_packet_time <= oldest_time:
            reader.request_snapshot()
            if reader.error:
                self._throttle_error(slot, now, reader.error)
            elif now - max(due_time, reader.last_packet_time) > _STALL_SECONDS:
                self._throttle_error(slot, now, f"{reader.url}: no frames are arriving")
            return False
        if slot.repeat_detector.is_repeating:
            return True
        # A keyframe costs one decode, while the end of its group costs 25 or more. So wait for one that is near.
        deadline = min(slot.due_time + self._interval_seconds / 2, slot.requested_time)
        is_keyframe_near = now < deadline and reader.next_keyframe_time < deadline
        return reader.pending_packet_count <= _MAX_CHEAP_PACKETS or not is_keyframe_near

    def _throttle_error(self, slot: CameraSlot, now: float, message: str) -> None:
        if now - slot.last_error_time >= 1:
            slot.last_error_time = now
            self._report_error(CameraErrorMessage(slot.task.name, time.time(), message))
