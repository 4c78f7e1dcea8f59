"""Counts a set of cameras in one process: a thread reads each stream, and a few threads run the models."""

import queue
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from headcount.devices import Device, Precision
from headcount.inference.counter import Counter
from headcount.inference.records import build_count_record, compute_content_hash
from headcount.live.config import CameraTask
from headcount.live.line_follower import LineFollower
from headcount.live.messages import CameraErrorMessage, Message, Sample, describe_error
from headcount.live.scheduler import CameraSlot, Scheduler
from headcount.live.stream_reader import LiveFrame
from headcount.media.image_decoder import DecodedImage
from headcount.media.view_signature import compute_view_signature
from headcount.models.model_directory import Model

_MAX_COUNTING_THREADS = 8  # Each may hold its own copy of every model.


@dataclass(frozen=True)
class WorkerOptions:
    interval_seconds: float
    cpu_count: int
    device: Device = "auto"
    precision: Precision = "auto"


class CameraWorker:
    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._scheduler = Scheduler(options.interval_seconds, self._messages.put)
        self._threads: list[threading.Thread] = []
        self._counters: dict[tuple[str, str], list[Counter]] = {}  # For each model, up to one for each thread.
        self._line_followers: dict[str, LineFollower] = {}

    def set_tasks(self, tasks: Mapping[str, CameraTask]) -> None:
        """Follow exactly the cameras in `tasks`. If a model cannot run, raise and change nothing."""
        thread_count = len(self._threads) or max(1, min(len(tasks), self._options.cpu_count, _MAX_COUNTING_THREADS))
        models = {_get_model_key(task.model): task.model for task in tasks.values()}
        counters = {}
        for key, model in models.items():
            camera_count = sum(_get_model_key(task.model) == key for task in tasks.values())
            existing = self._counters.get(key, [])
            missing_count = min(thread_count, camera_count) - len(existing)
            counters[key] = existing + [self._build_counter(model, thread_count) for _ in range(missing_count)]
        line_followers = self._build_line_followers(tasks)
        self._counters = self._counters | counters  # A running thread may still hold a task of an earlier model.
        self._scheduler.set_tasks(tasks)
        self._counters = counters
        self._replace_line_followers(line_followers)
        for index in range(len(self._threads), thread_count):
            thread = threading.Thread(target=self._count_slots, args=[index], name="headcount-count", daemon=True)
            self._threads.append(thread)
            thread.start()

    def exchange_messages(self, sample_requests: Sequence[tuple[str, float]], timeout_seconds: float) -> list[Message]:
        """Schedule a sample for each (camera, timestamp), then wait up to `timeout_seconds` for messages."""
        for camera, timestamp in sample_requests:
            self._scheduler.request_sample(camera, timestamp)
        messages = []
        with suppress(queue.Empty):
            messages.append(self._messages.get(timeout=timeout_seconds))
            while True:
                messages.append(self._messages.get_nowait())
        return messages

    def close(self) -> list[Message]:
        """Disconnect, and return the remaining messages."""
        self._scheduler.close()
        self._replace_line_followers({})
        for thread in self._threads:
            thread.join()
        return self.exchange_messages([], 0)

    def _build_counter(self, model: Model, thread_count: int) -> Counter:
        options = self._options
        threads = max(1, options.cpu_count // thread_count)
        return Counter(model, device=options.device, precision=options.precision, threads=threads)

    def _build_line_followers(self, tasks: Mapping[str, CameraTask]) -> dict[str, LineFollower]:
        """Return a follower for each camera that has lines: the running one if it still matches, or a new one."""
        followers = {}
        for name, task in tasks.items():
            if (follower := self._line_followers.get(name)) and follower.matches(task):
                followers[name] = follower
            elif task.camera.settings.lines:
                # Tracking needs several frames a second, and would block the other cameras on a shared Counter.
                followers[name] = LineFollower(task, self._build_counter(task.model, len(tasks)), self._messages.put)
        return followers

    def _replace_line_followers(self, followers: dict[str, LineFollower]) -> None:
        previous_followers, self._line_followers = self._line_followers, followers
        for name, follower in previous_followers.items():
            if followers.get(name) is not follower:
                follower.close()
        for name, follower in followers.items():
            if previous_followers.get(name) is not follower:
                follower.start(self._scheduler.slots[name].reader)

    def _count_slots(self, thread_index: int) -> None:
        while slot := self._scheduler.acquire_slot():
            task, start_time, has_frame = slot.task, time.monotonic(), True
            try:
                counters = self._counters.get(_get_model_key(task.model))
                # A packet may give no new frame, and a second row for the last one would double it.
                if counters and (frame := slot.reader.read_frame()) and frame.timestamp != slot.last_frame_timestamp:
                    slot.last_frame_timestamp = frame.timestamp
                    self._messages.put(_count_frame(counters[thread_index % len(counters)], task, slot, frame))
                else:
                    has_frame = False
            except Exception as error:  # One camera's frames must not end the thread that counts the others.
                self._messages.put(CameraErrorMessage(task.name, time.time(), describe_error(error)))
            self._scheduler.release_slot(slot, start_time, has_frame=has_frame)


def _count_frame(counter: Counter, task: CameraTask, slot: CameraSlot, frame: LiveFrame) -> Sample:
    image, captured_at = DecodedImage(frame.read_rgb()), datetime.fromtimestamp(frame.timestamp, UTC)
    result = replace(counter.count(image, camera=task.camera), captured_at=captured_at)
    uri = f"{task.source_uri}/{captured_at:%Y-%m-%dT%H:%M:%S.%fZ}"
    return Sample(
        task.name,
        frame.timestamp,
        build_count_record(uri, task.model.name, result, task.camera, content_hash=compute_content_hash(image)),
        compute_view_signature(image.rgb),
        slot.repeat_detector.add_frame(image.rgb),
        slot.is_saturated,
        result if task.needs_heatmap else None,
    )


def _get_model_key(model: Model) -> tuple[str, str]:
    return model.name, model.manifest.weights_hash
