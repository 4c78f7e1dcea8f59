"""Deciding whether a video continues a recording, and the state from which a later run continues one."""

import math
from collections.abc import Sequence
from datetime import datetime

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from headcount.media.video_frames import VideoFrame
from headcount.schemas.crossings import Crossing
from headcount.tracking.line_counter import LineCounterState

THUMBNAIL_SIZE = 160
_STORED_THUMBNAIL_SIZE = 24  # The resolution of a blurred heat map, which identifies nobody.
_MAX_CLOCK_GAP_SECONDS = 3  # File names give times to the second, and recorders' clocks are no more exact.
_NOISE_LEVEL = 8  # In gray levels of a thumbnail.
_MAX_CHANGE_RATIO = 0.85
_MAX_FLUX_CHANGE_RATIO = 1.3  # A fast, dense crowd changes as much in one frame as in several.
_UNCHANGED_TOTAL = 50  # The summed difference, above `_NOISE_LEVEL`, of equal thumbnails of `THUMBNAIL_SIZE`.


class RecordingState(BaseModel):
    """The state at the end of the video `uri`, before its tracks were ended."""

    uri: str
    ended_at: datetime | None
    frame_count: int
    frame_interval_seconds: float
    thumbnails: list[list[list[int]]]  # Only without `ended_at`: the last frame and a slightly earlier one, in gray.
    line_counter: LineCounterState
    reported_crossings: list[Crossing]  # `line_counter` will return these, but this or an earlier video has them.


def find_predecessor(
    states: Sequence[RecordingState], first_frame: VideoFrame, captured_at: datetime | None
) -> RecordingState | None:
    """Return the state that a video continues: the nearest in time, or without capture times the first if it fits."""
    if captured_at:
        gaps = [abs((captured_at - state.ended_at).total_seconds()) if state.ended_at else math.inf for state in states]
        return states[gaps.index(min(gaps))] if gaps and min(gaps) <= _MAX_CLOCK_GAP_SECONDS else None
    if not states or not (state := states[0]).thumbnails:
        return None
    thumbnails = [make_stored_thumbnail(first_frame), *map(np.array, state.thumbnails)]
    has_flux = state.line_counter.scene.has_flux
    return state if is_next_frame([thumbnail[..., None] for thumbnail in thumbnails], has_flux=has_flux) else None


def has_clock_gap(ended_at: datetime | None, captured_at: datetime | None) -> bool:
    return bool(ended_at and captured_at and (captured_at - ended_at).total_seconds() > _MAX_CLOCK_GAP_SECONDS)


def make_stored_thumbnail(frame: VideoFrame) -> NDArray[np.uint8]:
    return np.asarray(frame.to_rgb(_STORED_THUMBNAIL_SIZE).mean(axis=2).round(), np.uint8)


def is_next_frame(thumbnails: Sequence[NDArray[np.uint8]], *, has_flux: bool) -> bool:
    """Return True if a video's first frame resembles a recording's last frame more than a slightly earlier one.

    `thumbnails` has those three frames in that order, each of shape (height, width, channels).
    """
    first, last, earlier = (thumbnail.astype(np.int16) for thumbnail in thumbnails)
    if not first.shape == last.shape == earlier.shape:
        return False
    last_change, earlier_change = (
        float((np.abs(first - other).mean(axis=2) - _NOISE_LEVEL).clip(0).sum()) for other in (last, earlier)
    )
    tolerance: float = _UNCHANGED_TOTAL * (max(first.shape[:2]) / THUMBNAIL_SIZE) ** 2
    return last_change <= (_MAX_FLUX_CHANGE_RATIO if has_flux else _MAX_CHANGE_RATIO) * earlier_change + tolerance
