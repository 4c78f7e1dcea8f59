"""Counts one live camera's line crossings, on the newest frame each time, so that a slow tracker builds no queue."""

import math
import threading
from collections.abc import Callable

from av.video.reformatter import VideoReformatter

from headcount.errors import ImageError
from headcount.inference.counter import Counter
from headcount.live.config import CameraTask
from headcount.live.messages import LineUpdate, Message, describe_error
from headcount.live.stream_reader import StreamReader
from headcount.tracking.line_counter import LineCounter

_POLL_SECONDS = 0.2


class LineFollower:
    def __init__(self, task: CameraTask, counter: Counter, send_message: Callable[[Message], None]) -> None:
        """Raise SettingsError if the model of `counter` cannot count lines."""
        self._task, self._send_message = task, send_message
        self._line_counter = LineCounter(counter, task.camera)
        self._is_closed = False
        self._thread: threading.Thread | None = None

    def start(self, reader: StreamReader) -> None:
        self._thread = threading.Thread(target=self._follow_frames, args=[reader], name="headcount-lines", daemon=True)
        self._thread.start()

    def matches(self, task: CameraTask) -> bool:
        """Return True if `task` would give the same crossings, so that the tracks can be kept."""
        return (
            task.url == self._task.url
            and task.camera.settings == self._task.camera.settings
            and task.model.manifest == self._task.model.manifest
        )

    def close(self) -> None:
        self._is_closed = True
        if self._thread:
            self._thread.join()

    def _follow_frames(self, reader: StreamReader) -> None:
        name, last_timestamp = self._task.name, -math.inf
        reformatter = VideoReformatter()
        while not self._is_closed:
            if not reader.packet_event.wait(_POLL_SECONDS):
                continue
            reader.packet_event.clear()
            try:
                if reader.is_snapshot:
                    raise ImageError("lines need a video stream, not a snapshot URL")
                if (frame := reader.read_frame(reformatter)) and frame.timestamp > last_timestamp:
                    last_timestamp = frame.timestamp
                    crossings = self._line_counter.add_frame(frame.timestamp, frame.read_rgb)
                    self._send_message(LineUpdate(name, frame.timestamp, crossings))
            except Exception as error:  # If this thread ended, the crossings would silently stop.
                self._send_message(LineUpdate(name, None, [], describe_error(error)))
        self._send_message(LineUpdate(name, None, self._line_counter.flush()))
