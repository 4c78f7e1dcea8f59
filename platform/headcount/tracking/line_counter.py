"""The streaming line counter, which video files and live cameras share."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcount.cameras.config import Camera
from headcount.errors import FrameRateError, ImageError, SettingsError
from headcount.inference.counter import Counter
from headcount.schemas.crossings import Crossing
from headcount.tracking.scene import SceneCounter, SceneState, TrackCallback

METHOD_VERSION = 1  # Increment it when the same model produces different crossings, to recount tables.
MIN_FRAME_RATE = 2
MAX_FRAME_INTERVAL_SECONDS = 1.1 / MIN_FRAME_RATE  # With a tolerance for rounded timestamps.
_MAX_GAP_SECONDS = 2.0
_MAX_SLOW_FRAME_COUNT = 8
_MAX_FINAL_REPEAT_COUNT = 3
_MIN_REPEAT_SECONDS = 0.98 / MIN_FRAME_RATE  # Duplicates of one frame span less than this at `MIN_FRAME_RATE`.

RgbReader = Callable[[], NDArray[np.uint8]]


class LineCounterState(NamedTuple):
    frame_seconds: float
    scene: SceneState


class LineCounter:
    """Counts the people who cross the lines of `camera`, in constant memory. Use it from one thread at a time."""

    def __init__(self, counter: Counter, camera: Camera, on_track: TrackCallback | None = None) -> None:
        if not camera.settings.lines:
            raise SettingsError(f"the camera {camera.name!r} has no lines")
        if counter.model.manifest.network.perspective:
            raise SettingsError(f"the model {counter.model.name} has a perspective, so it cannot count a frame's band")
        self._counter, self._camera, self._on_track = counter, camera, on_track
        self._scene: SceneCounter | None = None
        self._frame_seconds = self._sample_seconds = -math.inf
        self._skipped_frame: RgbReader | None = None  # The last frame, if it was not sampled.
        self._slow_frame_count = 0
        self._change_seconds = -math.inf  # Of the last sample that was not a duplicate.
        # For each consecutive frame that was repeated as padding, the time until the next distinct frame.
        self._repeat_intervals: list[float] = []

    def export_state(self) -> LineCounterState | None:
        """Return a snapshot that has no pixels, or None if no sequence of frames is in progress."""
        return LineCounterState(self._frame_seconds, self._scene.export_state()) if self._scene else None

    def restore_state(self, state: LineCounterState) -> None:
        """Continue the sequence of a counter with the same model and lines. Call it only with none in progress."""
        self._scene = SceneCounter(self._counter, self._camera, state.scene.size_hw, self._on_track)
        self._scene.restore_state(state.scene)
        self._frame_seconds = state.frame_seconds
        self._sample_seconds = self._change_seconds = state.scene.tracker.seconds

    def validate_repeated_frames(self, max_count: int = _MAX_FINAL_REPEAT_COUNT) -> None:
        """Raise `FrameRateError` if duplicates padded the last `max_count` distinct frames, which hides a low rate."""
        if len(intervals := self._repeat_intervals) >= max_count:
            self._repeat_intervals = []
            raise FrameRateError(f"{make_frame_rate_error(statistics.fmean(intervals))}, not counting duplicate frames")

    def add_frame(self, seconds: float, read_rgb: RgbReader) -> list[Crossing]:
        """Add the next frame, and return the crossings that it confirms, which may be some seconds old.

        `read_rgb` is called only if the frame is sampled, possibly in a later call. Tracking restarts after a gap, a
        step back in time or a change of size. Raises `FrameRateError` if the scene keeps changing between frames that
        are over `MAX_FRAME_INTERVAL_SECONDS` apart, with or without duplicates between them.
        """
        interval = seconds - self._frame_seconds
        if interval == 0:
            return []
        crossings = [] if 0 < interval <= _MAX_GAP_SECONDS else self._end_scene()
        self._frame_seconds, self._skipped_frame = seconds, read_rgb
        # Sample the frame that is nearest to the target time.
        if self._scene is None or seconds + interval / 2 >= self._sample_seconds + self._scene.sample_interval_seconds:
            crossings += self._sample_frame()
        # Some recorders lower their frame rate while nothing moves, which loses no crossing.
        is_slow = (
            MAX_FRAME_INTERVAL_SECONDS < interval < math.inf and self._scene is not None and self._scene.has_changed
        )
        self._slow_frame_count = self._slow_frame_count + 1 if is_slow else 0
        if self._slow_frame_count >= _MAX_SLOW_FRAME_COUNT:
            self._slow_frame_count = 0
            raise make_frame_rate_error(interval)
        self.validate_repeated_frames(_MAX_SLOW_FRAME_COUNT)
        return crossings

    def flush(self) -> list[Crossing]:
        """End the sequence of frames, and return its remaining crossings. The next frame starts a new one."""
        crossings = self._end_scene()
        self._frame_seconds, self._slow_frame_count = -math.inf, 0
        return crossings

    def _end_scene(self) -> list[Crossing]:
        crossings = []
        with suppress(ImageError):  # The earlier frames' crossings are valid without the last frame.
            crossings = self._sample_frame()
        scene, self._scene, self._repeat_intervals = self._scene, None, []
        return crossings + (scene.flush() if scene else [])

    def _sample_frame(self) -> list[Crossing]:
        read_rgb, self._skipped_frame = self._skipped_frame, None
        if read_rgb is None:
            return []
        rgb, crossings = read_rgb(), []
        if self._scene is None or self._scene.size_hw != rgb.shape[:2]:
            scene = SceneCounter(self._counter, self._camera, rgb.shape[:2], self._on_track)
            crossings, self._scene = self._end_scene(), scene
        repeat_seconds, self._sample_seconds = self._sample_seconds - self._change_seconds, self._frame_seconds
        crossings += self._scene.add_sample(self._frame_seconds, rgb)
        if not self._scene.is_duplicate:
            if repeat_seconds >= _MIN_REPEAT_SECONDS and self._scene.has_motion:
                self._repeat_intervals.append(self._frame_seconds - self._change_seconds)
            elif repeat_seconds < _MIN_REPEAT_SECONDS / 2:
                self._repeat_intervals = []
            self._change_seconds = self._frame_seconds
        return crossings


def make_frame_rate_error(interval_seconds: float) -> FrameRateError:
    return FrameRateError(
        f"the frame rate is too low to track people: {1 / interval_seconds:.2g} frames per second; "
        f"expected at least {MIN_FRAME_RATE}"
    )
