"""Counting the crossings in one camera's video files, with tracks that continue from a file into the next."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from av.video.reformatter import VideoReformatter
from xxhash import xxh3_128_hexdigest

from headcount import storage
from headcount.cameras.config import Camera
from headcount.errors import CredentialsError, FrameRateError, HeadcountError, ImageError, StorageError
from headcount.inference.counter import Counter
from headcount.media.timestamps import resolve_capture_time
from headcount.media.video_frames import VideoFrame, iter_decoded_frames
from headcount.schemas.crossings import Crossing, CrossingRecord
from headcount.schemas.summary import Failure, RunSummary
from headcount.storage import FileInfo
from headcount.tracking.continuation import (
    THUMBNAIL_SIZE,
    RecordingState,
    find_predecessor,
    has_clock_gap,
    is_next_frame,
    make_stored_thumbnail,
)
from headcount.tracking.line_counter import MAX_FRAME_INTERVAL_SECONDS, LineCounter, make_frame_rate_error
from headcount.tracking.scene import MAX_DELAY_SECONDS, TrackCallback

_CHECKPOINT_SECONDS = 0.25
_MAX_TIME_DIFFERENCE_SECONDS = 2  # Between two reports of one crossing.


@dataclass
class VideoCrossings:
    """One video's crossings, at times in seconds of the video. With an `error`, they cover only the readable part."""

    file: FileInfo
    camera: Camera
    crossings: list[Crossing] = field(default_factory=list)
    start_seconds: float = 0  # Of the first frame.
    duration_seconds: float = 0
    clock_offset_seconds: float = 0  # Converts a time in the video to the clock of the tracks.
    captured_at: datetime | None = None  # Of the first frame.
    content_hash: str | None = None
    error: HeadcountError | None = None
    state: RecordingState | None = None  # Set if the video was counted to its end.

    @property
    def ended_at(self) -> datetime | None:
        return self.captured_at + timedelta(seconds=self.duration_seconds) if self.captured_at else None

    def build_records(self) -> list[CrossingRecord]:
        """Return a record for each line, if any part of the video was counted, and then one for the error."""
        video = CrossingRecord(
            uri=storage.escape_non_utf8(self.file.uri),
            camera=self.camera.name,
            captured_at=self.captured_at,
            duration_seconds=self.duration_seconds,
        )
        records = []
        for line in self.camera.settings.lines if self.duration_seconds else ():
            directions = [crossing.direction for crossing in self.crossings if crossing.line == line]
            totals = {"entries": directions.count("in"), "exits": directions.count("out")}
            records.append(video.model_copy(update={"line": line, **totals}))
        if self.error:
            error = storage.escape_non_utf8(str(self.error))
            records.append(video.model_copy(update={"error": error, "error_code": self.error.code.value}))
        return records

    def add_to_summary(self, summary: RunSummary, *, is_retry: bool = False) -> None:
        if self.error:
            uri, error = (storage.escape_non_utf8(text) for text in (self.file.uri, str(self.error)))
            summary.add_failure(Failure(uri=uri, error=error, error_code=self.error.code.value), is_retry=is_retry)
        else:
            summary.add_success(len(self.crossings), is_retry=is_retry)


def count_videos(
    files: Iterable[FileInfo],
    camera: Camera,
    counter: Counter,
    on_track: TrackCallback | None = None,
    states: Sequence[RecordingState] = (),
) -> Iterator[VideoCrossings]:
    """Yield one result for each of `files`, in order. A video that cannot be read has its `error` set.

    A video that does not continue the file before it resumes from the one of `states` that it continues, if any.
    """
    sequence = _VideoSequence(LineCounter(counter, camera, on_track), camera, states)
    for file in files:
        yield from sequence.add_video(file)
    sequence.end_recording()
    yield from sequence.pop_results(math.inf)


class _VideoSequence:
    """Feeds videos to one `LineCounter` on one clock. A recording is a run of videos that continue each other."""

    def __init__(self, line_counter: LineCounter, camera: Camera, states: Sequence[RecordingState]) -> None:
        self._line_counter, self._camera, self._states = line_counter, camera, list(states)
        self._reported_crossings: list[Crossing] = []  # By an earlier run, which the current recording continues.
        self._reformatter = VideoReformatter()
        self._pending: deque[VideoCrossings] = deque()  # Videos that may still receive crossings.
        self._video: VideoCrossings | None = None  # The last video of the current recording.
        self._checkpoints: deque[tuple[float, VideoFrame]] = deque(maxlen=2)
        self._last_frame: VideoFrame | None = None
        self._clock_seconds = self._frame_interval_seconds = 0.0
        self._min_interval_seconds = math.inf  # Between the frames of `_video`.
        self._frame_count = 0  # In the current recording.

    def add_video(self, file: FileInfo) -> Iterator[VideoCrossings]:
        video = VideoCrossings(file, self._camera)
        frame_count = corrupt_count = 0
        try:
            for frame in iter_decoded_frames(file.uri, self._camera.settings):
                if frame.error:
                    corrupt_count += 1
                    continue
                if not frame_count:
                    yield from self._start_video(video, frame)
                self._add_frame(video, frame)
                frame_count += 1
                yield from self.pop_results(self._clock_seconds - MAX_DELAY_SECONDS)
            self._validate_video(video, frame_count, corrupt_count)
            video.state = self._export_state(video)
        except CredentialsError:  # Affects every file, so it stops the run.
            raise
        except (ImageError, StorageError) as error:
            self.end_recording()
            video.error = error
            if isinstance(error, FrameRateError | StorageError):  # The totals are unreliable, or will be recounted.
                video.crossings, video.duration_seconds = [], 0
        if not self._pending or self._pending[-1] is not video:
            self._pending.append(video)

    def end_recording(self) -> None:
        self._assign_crossings(self._line_counter.flush())
        if self._frame_count == 1 and self._video:
            self._video.error = FrameRateError("the video has only one frame, like a still image")
            self._video.duration_seconds = 0
        self._video, self._reported_crossings = None, []
        self._checkpoints.clear()
        self._clock_seconds += MAX_DELAY_SECONDS
        self._last_frame, self._frame_count, self._frame_interval_seconds = None, 0, 0

    def pop_results(self, end_seconds: float) -> Iterator[VideoCrossings]:
        """Remove and yield the videos that ended by `end_seconds` on the clock."""
        while self._pending and _get_clock_start(self._pending[0]) + self._pending[0].duration_seconds <= end_seconds:
            yield self._pending.popleft()

    def _start_video(self, video: VideoCrossings, frame: VideoFrame) -> Iterator[VideoCrossings]:
        """Start `video` at its first frame. Yield the pending videos first if the clock may be reset."""
        rgb = frame.to_rgb()
        assert self._camera.geometry is not None
        self._camera.geometry.validate_image_size(rgb.shape[:2])
        video.content_hash, video.start_seconds = xxh3_128_hexdigest(rgb.data), frame.seconds
        capture_time = resolve_capture_time(self._camera.settings, frame.uri, frame.creation_time, frame.seconds)
        video.captured_at = capture_time.utc
        if not self._is_continuation(video, frame):
            self.end_recording()
            if self._states:  # Restoring one resets the clock.
                yield from self.pop_results(math.inf)
                self._restore_state(video, frame)
        # A later video that resembles these states is not their continuation, unless capture times say so.
        self._states = [state for state in self._states if state.ended_at and video.captured_at]
        video.clock_offset_seconds = self._clock_seconds + (self._frame_interval_seconds or 0.1) - frame.seconds
        self._video, self._min_interval_seconds = video, math.inf
        self._pending.append(video)

    def _export_state(self, video: VideoCrossings) -> RecordingState | None:
        if video is not self._video or not self._last_frame or not (state := self._line_counter.export_state()):
            return None
        stored_frames = () if video.ended_at else (self._last_frame, self._checkpoints[0][1])
        return RecordingState(
            uri=storage.escape_non_utf8(video.file.uri),
            ended_at=video.ended_at,
            frame_count=self._frame_count,
            frame_interval_seconds=self._frame_interval_seconds,
            thumbnails=[make_stored_thumbnail(frame).tolist() for frame in stored_frames],
            line_counter=state,
            reported_crossings=[
                item for item in self._reported_crossings if item.seconds > self._clock_seconds - MAX_DELAY_SECONDS
            ],
        )

    def _restore_state(self, video: VideoCrossings, first_frame: VideoFrame) -> None:
        state = find_predecessor(self._states, first_frame, video.captured_at)
        if state is None:
            return
        self._states.remove(state)
        self._line_counter.restore_state(state.line_counter)
        self._clock_seconds, self._frame_count = state.line_counter.frame_seconds, state.frame_count
        self._frame_interval_seconds = state.frame_interval_seconds
        self._reported_crossings = list(state.reported_crossings)

    def _add_frame(self, video: VideoCrossings, frame: VideoFrame) -> None:
        seconds = frame.seconds + video.clock_offset_seconds
        if frame.seconds > video.start_seconds:
            self._min_interval_seconds = min(self._min_interval_seconds, seconds - self._clock_seconds)
        if self._frame_count:
            self._frame_interval_seconds = min(seconds - self._clock_seconds, MAX_FRAME_INTERVAL_SECONDS)
        self._clock_seconds, self._last_frame, self._frame_count = seconds, frame, self._frame_count + 1
        if not self._checkpoints or seconds - self._checkpoints[-1][0] >= _CHECKPOINT_SECONDS:
            self._checkpoints.append((seconds, frame))
        video.duration_seconds = frame.seconds - video.start_seconds + (self._frame_interval_seconds or 0.1)
        read_rgb = partial(frame.to_rgb, reformatter=self._reformatter)
        self._assign_crossings(self._line_counter.add_frame(seconds, read_rgb))

    def _validate_video(self, video: VideoCrossings, frame_count: int, corrupt_count: int) -> None:
        if corrupt_count:
            raise ImageError(f"{corrupt_count:,} of the video's {frame_count + corrupt_count:,} frames are corrupt")
        if frame_count > 1 and self._min_interval_seconds > MAX_FRAME_INTERVAL_SECONDS:
            raise make_frame_rate_error(self._min_interval_seconds)
        self._line_counter.validate_repeated_frames()

    def _assign_crossings(self, crossings: list[Crossing]) -> None:
        """Add each crossing to the video in which it happened, or to the first one that is still pending."""
        videos = [video for video in self._pending if video.duration_seconds]
        for crossing in crossings:
            if self._remove_reported_crossing(crossing):
                continue
            index = max(0, bisect_right(videos, crossing.seconds, key=_get_clock_start) - 1)
            video = videos[index]
            video.crossings.append(crossing._replace(seconds=crossing.seconds - video.clock_offset_seconds))
            for later_video in videos[index:]:
                if later_video.state:
                    later_video.state.reported_crossings.append(crossing)

    def _remove_reported_crossing(self, crossing: Crossing) -> bool:
        """Remove `crossing` from those that an earlier run reported. Return False if it is not among them."""
        matches = [
            (difference, item)
            for item in self._reported_crossings
            if (item.line, item.direction) == (crossing.line, crossing.direction)
            and (difference := abs(item.seconds - crossing.seconds)) <= _MAX_TIME_DIFFERENCE_SECONDS
        ]
        if matches:
            self._reported_crossings.remove(min(matches)[1])
        return bool(matches)

    def _is_continuation(self, video: VideoCrossings, first_frame: VideoFrame) -> bool:
        if self._video is None or self._last_frame is None or has_clock_gap(self._video.ended_at, video.captured_at):
            return False
        frames = (first_frame, self._last_frame, self._checkpoints[0][1])
        thumbnails = [frame.to_rgb(THUMBNAIL_SIZE) for frame in frames]
        if self._frame_count == 1:
            return thumbnails[0].shape == thumbnails[1].shape
        state = self._video.state
        return is_next_frame(thumbnails, has_flux=state is not None and state.line_counter.scene.has_flux)


def _get_clock_start(video: VideoCrossings) -> float:
    return video.start_seconds + video.clock_offset_seconds
