"""Commits counts and crossings on a thread, so that slow or failing storage delays no alert."""

import logging
import threading
from collections import deque

from headcount.cameras.config import Cameras
from headcount.devices import Precision
from headcount.inference.table_appender import CountAppender
from headcount.live.config import CameraTask, WatchConfig
from headcount.live.messages import LineUpdate, describe_error
from headcount.models.model_directory import Model
from headcount.schemas.count_record import CountRecord
from headcount.tables.crossing_recorder import CrossingRecorder

logger = logging.getLogger(__name__)

COMMIT_INTERVAL_SECONDS = 5.0
_MAX_PENDING_ROWS = 200_000  # About 80 minutes of 200 cameras.


class TableWriter:
    def __init__(self, directory: str, config: WatchConfig, precision: Precision) -> None:
        self.error: str | None = None
        self.committed_row_count = 0
        self._directory, self._precision = directory, precision
        self._cameras = self._stored_cameras = config.cameras
        self._appender = CountAppender(directory, config.cameras)
        self._appender_row_count = 0
        self._pending_rows: deque[tuple[CountRecord, Model, Cameras]] = deque(maxlen=_MAX_PENDING_ROWS)
        self._recorders: dict[str, tuple[object, CrossingRecorder]] = {}  # With the settings that each was built for.
        self._retired_recorders: deque[CrossingRecorder] = deque()
        self._stop_request = threading.Event()
        self._thread = threading.Thread(target=self._commit_periodically, name="headcount-table", daemon=True)
        self._thread.start()

    def set_config(self, config: WatchConfig) -> None:
        self._cameras = config.cameras
        for name, (key, recorder) in list(self._recorders.items()):
            if name not in config.tasks or key != _get_recorder_key(config.tasks[name]):
                del self._recorders[name]
                self._retired_recorders.append(recorder)

    def add_record(self, record: CountRecord, model: Model) -> None:
        self._pending_rows.append((record, model, self._cameras))

    def add_line_update(self, update: LineUpdate, task: CameraTask) -> None:
        settings = task.camera.settings
        if task.name not in self._recorders:
            recorder = CrossingRecorder(
                self._directory,
                task.name,
                list(settings.lines),
                source_uri=task.source_uri,
                model=task.model.name,
                weights_hash=task.model.manifest.weights_hash,
                timezone=settings.timezone,
            )
            self._recorders[task.name] = (_get_recorder_key(task), recorder)
        recorder = self._recorders[task.name][1]
        crossings = [crossing for crossing in update.crossings if crossing.line in settings.lines]
        if update.timestamp is None:
            recorder.add_crossings(crossings)
        else:
            recorder.add_frame(update.timestamp, crossings)

    def close(self) -> None:
        """Commit the remaining rows, or raise the storage error."""
        self._stop_request.set()
        self._thread.join()
        self._retired_recorders.extend(recorder for _, recorder in self._recorders.values())
        self._recorders = {}
        self._commit_rows()

    def _commit_periodically(self) -> None:
        while not self._stop_request.wait(COMMIT_INTERVAL_SECONDS):
            try:
                self._commit_rows()
                self._appender.compact()
            except Exception as error:  # If this thread ended, the rows would silently stop.
                cause = describe_error(error)
                is_full = len(self._pending_rows) == _MAX_PENDING_ROWS
                outcome = "the oldest rows are being dropped" if is_full else "its rows are kept in memory"
                if not self.error or outcome not in self.error:
                    logger.error("Cannot write the count table, and %s: %s", outcome, cause)
                self.error = f"Cannot write the count table, and {outcome}: {cause}"
            else:
                if self.error:
                    logger.info("The count table can be written again.")
                self.error = None

    def _commit_rows(self) -> None:
        self._flush_appender()  # Retries a failed commit first, so that the appender's own buffer stays bounded.
        for _ in range(len(self._pending_rows)):
            record, model, cameras = row = self._pending_rows.popleft()
            try:
                self._store_cameras(cameras)  # A row keeps the settings that it was counted with, across a reload.
            except Exception:
                self._pending_rows.appendleft(row)
                raise
            self._appender.add(record, model, self._precision)
            self._appender_row_count += 1
        self._flush_appender()
        latest_cameras = self._cameras  # Read first: a row that is added later cannot have earlier settings.
        if not self._pending_rows:
            self._store_cameras(latest_cameras)
        for _, recorder in list(self._recorders.values()):
            recorder.commit_rows()
        while self._retired_recorders:
            self._retired_recorders[0].commit_rows(final=True)
            self._retired_recorders.popleft()

    def _store_cameras(self, cameras: Cameras) -> None:
        if cameras is not self._stored_cameras:
            self._appender.update_cameras(cameras)
            self._stored_cameras = cameras

    def _flush_appender(self) -> None:
        self._appender.flush()
        self.committed_row_count += self._appender_row_count
        self._appender_row_count = 0


def _get_recorder_key(task: CameraTask) -> object:
    return task.camera.settings, task.model.name, task.model.manifest.weights_hash
