"""Finds the cameras of a count table that are silent, dark, frozen or moved."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import takewhile

import numpy as np

from headcount.media.view_signature import compute_view_similarities, get_pixel_hash
from headcount.reports.camera_history import CameraHistory, Frame, read_camera_histories
from headcount.reports.formatting import format_duration
from headcount.schemas.flags import FROZEN_FLAG, UNLIT_FLAGS
from headcount.schemas.health import MIN_FROZEN_SECONDS, CameraHealth

_MIN_RUN_LENGTH = 3  # Frames that must agree on a frozen or changed view.
_MIN_VIEW_SIMILARITY = 0.5  # A fixed view scores 0.6 or more as its crowd changes, and 0.48 or less once turned by 15°.
_MAX_RELATIVE_SIMILARITY = 0.75  # Of the similarity between the frames before a change.
_VIEW_LOOKBACK = timedelta(days=7)
_MIN_VIEW_FRAMES = 20
_MAX_VIEW_FRAMES = 256
_MIN_LIVE_SILENCE = timedelta(minutes=1)
_MIN_ARCHIVE_SILENCE = timedelta(minutes=15)
_MAX_TABLE_AGE = timedelta(hours=36)  # One nightly run has been missed.


def read_camera_health(
    directory: str,
    *,
    camera_patterns: Sequence[str] | None = None,
    since: datetime | None = None,
    include_directories: bool = False,
    max_silence_seconds: float | None = None,
) -> list[CameraHealth]:
    """Return the health of each camera in the count table at `directory`, sorted by name.

    With `include_directories`, a table that names no camera is assessed by directory.
    """
    now = datetime.now(UTC)
    histories = read_camera_histories(directory, camera_patterns, since, now)
    archive_frames = [history.frames[-1] for history in histories.values() if history.frames and not history.is_live]
    newest_capture = max((frame.captured_at for frame in archive_frames if frame.captured_at), default=now)
    newest_count = max(
        (history.last_scored_at for history in histories.values() if history.last_scored_at), default=now
    )
    max_silence = None if max_silence_seconds is None else timedelta(seconds=max_silence_seconds)
    describe_silence = partial(_describe_silence, now, min(newest_capture, now), newest_count, max_silence)
    return [
        _assess_camera(name, histories[name], describe_silence(histories[name]))
        for name in sorted(histories)
        if include_directories or not name.endswith("/")
    ]


def find_view_change(signatures: Sequence[bytes]) -> int | None:
    """Return the index from which the camera shows a new view, or None.

    That takes a fixed view before the index, a fixed view after it, and no pair of similar frames across it. So a crowd
    that grows over several frames, a recurring night view and a camera on a patrol are no change.
    """
    if len(signatures) < _MIN_RUN_LENGTH + 2:
        return None
    similarities = compute_view_similarities(signatures)
    np.fill_diagonal(similarities, 0)
    best_earlier = np.maximum.accumulate(similarities, axis=1)  # [i, j]: of frame i with any frame up to j.
    for index in range(len(signatures) - _MIN_RUN_LENGTH, 1, -1):
        across = best_earlier[index:, index - 1].max()
        if across < _MIN_VIEW_SIMILARITY:
            before = np.median(best_earlier[:index, index - 1])
            after = np.median(similarities[index:, index:].max(axis=1))
            if min(before, after) >= _MIN_VIEW_SIMILARITY and across < _MAX_RELATIVE_SIMILARITY * before:
                return index
    return None


def _assess_camera(name: str, history: CameraHistory, silence: str | None) -> CameraHealth:
    if not history.frames:
        return CameraHealth(camera=name, state="silent", detail=silence)
    last = history.frames[-1]
    create_health = partial(CameraHealth, camera=name, last_frame_at=last.captured_at, count=last.count)
    if silence:
        return create_health(state="silent", since=last.captured_at, detail=silence)
    dark_run = _get_last_run(history, lambda frame: not UNLIT_FLAGS.isdisjoint(frame.flags))
    if len(dark_run) >= min(2, len(history.frames)):
        return create_health(state="dark", since=dark_run[-1].captured_at, detail="its last frames are dark or blank")
    frozen_run = _get_last_run(history, partial(_is_same_image, last))
    start_time = frozen_run[-1].captured_at
    is_long = not (start_time and last.captured_at) or (
        (last.captured_at - start_time).total_seconds() >= MIN_FROZEN_SECONDS
    )
    if FROZEN_FLAG in last.flags or (len(frozen_run) >= _MIN_RUN_LENGTH and is_long):
        return create_health(state="frozen", since=start_time, detail="its last frames are identical")
    views = _select_views(history)
    if (index := find_view_change([frame.view_signature or b"" for frame in views])) is not None:
        since = views[index].captured_at
        time_text = f" since {since:%Y-%m-%d %H:%M} UTC" if since else ""
        return create_health(state="view-changed", since=since, detail=f"it shows another view{time_text}")
    return create_health(state="ok")


def _describe_silence(
    now: datetime,
    newest_capture: datetime,
    newest_count: datetime,
    max_silence: timedelta | None,
    history: CameraHistory,
) -> str | None:
    """An archive is counted long after its capture, so by default its cameras are compared with each other."""
    error_text = f"; its last error: {history.last_error}" if history.last_error else ""
    if not history.frames:
        return f"it has no recent count{error_text}"
    if captured_at := history.frames[-1].captured_at:
        is_absolute = history.is_live or max_silence is not None
        if max_silence is None:
            minimum = _MIN_LIVE_SILENCE if history.is_live else _MIN_ARCHIVE_SILENCE
            max_silence = max(minimum, history.estimate_max_gap())
        if (age := (now if is_absolute else newest_capture) - captured_at) > max_silence:
            reference = "ago" if is_absolute else "before the table's newest"
            return f"its last frame was {_format_duration(age)} {reference}{error_text}"
        if is_absolute:
            return None
    if now - newest_count > (max_silence if max_silence and not captured_at else _MAX_TABLE_AGE):
        return f"the table has had no new count for {_format_duration(now - newest_count)}"
    return None


def _get_last_run(history: CameraHistory, predicate: Callable[[Frame], bool]) -> list[Frame]:
    """Return the last consecutive frames that satisfy `predicate`, newest first."""
    return list(takewhile(predicate, reversed(history.frames)))


def _is_same_image(first: Frame, second: Frame) -> bool:
    if first.view_signature and second.view_signature:
        return get_pixel_hash(first.view_signature) == get_pixel_hash(second.view_signature)
    return first.count == second.count != 0  # Two different images do not give the same float.


def _select_views(history: CameraHistory) -> list[Frame]:
    """Select the lit frames of the lookback period, so that a moved camera is not reported for ever."""
    views = [frame for frame in history.views if UNLIT_FLAGS.isdisjoint(frame.flags)]
    if views and (last_time := views[-1].captured_at):
        recent_count = sum(
            bool(frame.captured_at and last_time - frame.captured_at <= _VIEW_LOOKBACK) for frame in views
        )
        views = views[-max(recent_count, _MIN_VIEW_FRAMES) :]
    tail_length = _MAX_VIEW_FRAMES // 4
    return views[: -tail_length : len(views) // _MAX_VIEW_FRAMES + 1] + views[-tail_length:]


def _format_duration(duration: timedelta) -> str:
    return format_duration(duration // timedelta(microseconds=1))
