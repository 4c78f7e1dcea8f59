"""The loop of `watch`: it turns the workers' messages into rows, alerts and a status. One thread runs it."""

import base64
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Protocol

from headcount.errors import HeadcountError, SettingsError
from headcount.inference.heatmap import encode_jpeg
from headcount.inference.heatmap_writer import render_heatmap
from headcount.live.alert_engine import AlertEngine, EngineState
from headcount.live.camera_monitor import CameraMonitor
from headcount.live.config import CameraTask, WatchConfig
from headcount.live.messages import CameraErrorMessage, LineUpdate, Message, Sample
from headcount.live.mqtt import MqttPublisher
from headcount.live.outbox import Outbox, Sender
from headcount.live.reloader import ConfigReloader
from headcount.live.status import WatchStatus, build_camera_status, list_alert_statuses, sum_groups
from headcount.live.stream_reader import TIMEOUT_SECONDS
from headcount.live.table_writer import TableWriter
from headcount.live.webhook import WebhookSender
from headcount.media.image_decoder import load_image
from headcount.schemas.alerts import AlertEvent

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_STATUS_INTERVAL_SECONDS = 0.5
_TIMER_STORE_INTERVAL_SECONDS = 20
_FIRST_FRAME_TIMEOUT_SECONDS = TIMEOUT_SECONDS + 2
_WORKER_TIMEOUT_SECONDS = 60
_OVERLOAD_RATIO = 1.2  # Of the achieved interval to the requested one.
_MIN_LOAD_SAMPLES = 10


class Worker(Protocol):
    def set_tasks(self, tasks: Mapping[str, CameraTask]) -> None: ...
    def exchange_messages(
        self, sample_requests: Sequence[tuple[str, float]], timeout_seconds: float
    ) -> list[Message]: ...
    def close(self) -> list[Message]: ...


class Watcher:
    def __init__(
        self,
        reloader: ConfigReloader,
        worker: Worker,
        table_writer: TableWriter,
        outbox: Outbox,
        engine_state: EngineState | None,
        interval_seconds: float,
        on_event: Callable[[AlertEvent], None],
    ) -> None:
        """`engine_state` is None on the first run for a table."""
        self._reloader, self._worker, self._table_writer, self._outbox = reloader, worker, table_writer, outbox
        self._interval_seconds, self._on_event = interval_seconds, on_event
        self._engine = AlertEngine(engine_state or EngineState(), interval_seconds)
        self._has_ever_counted = engine_state is not None
        self._config = reloader.initial_config
        self._monitors: dict[str, CameraMonitor] = {}
        self._mqtt: MqttPublisher | None = None
        self._sample_requests: list[tuple[str, float]] = []
        self._recent_intervals: deque[tuple[float, bool]] = deque()  # With `Sample.is_saturated`.
        self._line_errors: dict[str, str] = {}
        self._stored_timers: tuple[float, set[str]] = (0, set())
        self.status = WatchStatus(time=datetime.now(UTC), interval_seconds=interval_seconds)

    def apply_config(self, config: WatchConfig) -> None:
        self._worker.set_tasks(config.tasks)
        previous, self._config, now = self._config, config, time.time()
        self._monitors = {name: self._monitors.get(name) or CameraMonitor(name, now) for name in config.tasks}
        for name, task in config.tasks.items():
            if name in previous.tasks and task.camera.settings != previous.tasks[name].camera.settings:
                self._monitors[name].reset_view()
        self._recent_intervals = deque(maxlen=max(2 * len(config.tasks), _MIN_LOAD_SAMPLES))
        self._line_errors = {}
        if self._mqtt and self._mqtt.url != config.mqtt_url:
            self.close_feed()
        if config.mqtt_url and not self._mqtt:
            self._mqtt = MqttPublisher(config.mqtt_url)
        senders: dict[str, Sender] = {"mqtt": self._mqtt} if self._mqtt else {}
        if config.webhook_url:
            senders["webhook"] = WebhookSender(config.webhook_url)
        self._outbox.set_senders(senders)
        self._table_writer.set_config(config)
        self._emit_events(self._engine.set_targets(config.alerts, list(config.tasks), now))
        self._update_status(now)

    def run_until(self, should_stop: Callable[[], bool]) -> None:
        start_time, status_time = time.monotonic(), -math.inf
        try:
            while not should_stop():
                requests, self._sample_requests = self._sample_requests, []
                for message in self._worker.exchange_messages(requests, _POLL_SECONDS):
                    self._handle_message(message)
                if time.monotonic() - status_time >= _STATUS_INTERVAL_SECONDS:
                    status_time = time.monotonic()
                    self._reload_config()
                    self._check_cameras(status_time - start_time)
                    self._store_timers()
                    self._update_status(time.time())
        finally:
            for message in self._worker.close():
                self._handle_message(message)

    def close_feed(self) -> None:
        if self._mqtt:
            self._mqtt.close()
            self._mqtt = None

    def _reload_config(self) -> None:
        if config := self._reloader.get_update():
            try:
                self.apply_config(config)
                logger.info("Reloaded the cameras file.")
            except HeadcountError as error:
                self._reloader.report_error(error)

    def _handle_message(self, message: Message) -> None:
        name, now = message.camera, time.time()
        if name not in self._monitors:  # A reload has removed the camera.
            return
        monitor, task = self._monitors[name], self._config.tasks[name]
        match message:
            case LineUpdate():
                self._handle_line_update(message, task)
                return
            case CameraErrorMessage():
                monitor.add_error(message, now)
            case Sample():
                # Far past capacity, even the first round of counts takes longer than the interval.
                first_wait_seconds = now - monitor.state_since if monitor.state == "connecting" else None
                self._table_writer.add_record(monitor.add_sample(message, now), task.model)
                if interval := monitor.sample_interval_seconds or first_wait_seconds:
                    self._recent_intervals.append((interval, message.is_saturated))
                if not self._has_ever_counted:
                    self._has_ever_counted = True
                    self._outbox.commit_events([], self._engine.state)
                if outage_end := self._engine.evaluate_outage(monitor, now):
                    self._emit_events([outage_end])
        self._emit_events([self._attach_heatmap(event) for event in self._engine.evaluate_alerts(name, self._monitors)])
        if isinstance(message, Sample):
            deadlines = self._engine.list_deadlines(name)
            self._sample_requests += [(name, deadline) for deadline in deadlines if deadline > message.timestamp]

    def _handle_line_update(self, update: LineUpdate, task: CameraTask) -> None:
        if update.error:
            if task.name not in self._line_errors:
                logger.warning("The lines of the camera %r are not counted: %s", task.name, update.error)
            self._line_errors[task.name] = update.error
            return
        if update.crossings:
            self._line_errors.pop(task.name, None)
        self._monitors[task.name].crossing_counts.update((item.line, item.direction) for item in update.crossings)
        self._table_writer.add_line_update(update, task)

    def _check_cameras(self, elapsed_seconds: float) -> None:
        now, monitors = time.time(), self._monitors.values()
        slowest_interval = max((interval for interval, _ in self._recent_intervals), default=0)
        for monitor in monitors:
            monitor.check_timeout(now, _WORKER_TIMEOUT_SECONDS + 3 * max(slowest_interval, self._interval_seconds))
        if self._has_ever_counted:
            events = (self._engine.evaluate_outage(monitor, now) for monitor in monitors)
            self._emit_events([event for event in events if event])
        elif elapsed_seconds > _FIRST_FRAME_TIMEOUT_SECONDS and all(item.state == "offline" for item in monitors):
            # On a later run, the same URLs have worked before, so the cameras are probably still booting.
            first = next(iter(monitors))
            raise SettingsError(f"no camera gave a frame to count; the camera {first.name!r}: {first.detail}")

    def _store_timers(self) -> None:
        """Store the alerts whose minimum duration is running, so that a restart does not reset them."""
        keys = {key for key, state in self._engine.state.alerts.items() if state.above_since is not None}
        stored_time, stored_keys = self._stored_timers
        if keys != stored_keys or (keys and time.monotonic() - stored_time > _TIMER_STORE_INTERVAL_SECONDS):
            self._stored_timers = (time.monotonic(), keys)
            self._outbox.commit_events([], self._engine.state)

    def _attach_heatmap(self, event: AlertEvent) -> AlertEvent:
        if event.event != "raised" or event.camera is None or event.alert is None:
            return event
        mode, sample = self._config.cameras.site.alerts[event.alert].heatmap, self._monitors[event.camera].last_sample
        if mode == "none" or sample is None or sample.result is None:
            return event
        heatmap = render_heatmap(sample.result, load_image(sample.result.background).rgb, show_faces=mode == "full")
        return event.model_copy(update={"heatmap_jpeg_base64": base64.b64encode(encode_jpeg(heatmap)).decode()})

    def _emit_events(self, events: list[AlertEvent]) -> None:
        if events:
            self._outbox.commit_events(events, self._engine.state)
        for event in events:
            self._on_event(event)

    def _describe_overload(self) -> str | None:
        if len(self._recent_intervals) < _MIN_LOAD_SAMPLES:
            return None
        saturated = [interval for interval, is_saturated in self._recent_intervals if is_saturated]
        if len(saturated) < len(self._recent_intervals) / 4:
            return None
        if (interval := statistics.fmean(saturated)) < _OVERLOAD_RATIO * self._interval_seconds:
            return None
        return (
            f"Over capacity: cameras are counted every {interval:.1f} s instead of every {self._interval_seconds:g} s. "
            "Use substreams, a longer --every, or more CPUs."
        )

    def _update_status(self, now: float) -> None:
        overload = self._describe_overload()
        if overload and not self.status.is_overloaded:
            logger.warning("%s", overload)
        elif self.status.is_overloaded and not overload:
            logger.info("Cameras are counted every %g s again.", self._interval_seconds)
        pending_events = self._outbox.get_pending_counts()
        warnings = [overload, self._reloader.error, self._table_writer.error, *self._outbox.errors.values()]
        warnings += [f"The lines of {name} are not counted: {error}" for name, error in self._line_errors.items()]
        self.status = WatchStatus(
            time=datetime.fromtimestamp(now, UTC),
            interval_seconds=self._interval_seconds,
            cameras={name: build_camera_status(monitor, self._config) for name, monitor in self._monitors.items()},
            groups=sum_groups(self._monitors, self._config),
            alerts=list_alert_statuses(self._engine.state, self._config),
            pending_events=pending_events,
            is_overloaded=overload is not None,
            warnings=[warning for warning in warnings if warning],
        )
        if self._mqtt:
            self._mqtt.publish_status(self.status)
