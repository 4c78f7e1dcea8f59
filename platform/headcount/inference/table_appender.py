"""Appending the records of live cameras to a count table."""

import threading

from headcount.cameras.config import Cameras
from headcount.devices import Precision
from headcount.inference.row_hashes import compute_geometry_hash, compute_method_key, compute_settings_hash
from headcount.inference.table_settings import TableSettings
from headcount.models.model_directory import Model
from headcount.schemas.count_record import CountRecord
from headcount.tables import compaction, count_table
from headcount.tables.count_revisions import Row


class CountAppender:
    """Creates or migrates the table in `directory`, stores the settings of `cameras`, and buffers rows for it.

    Every record must be a new frame, with a `uri` of its own.
    """

    def __init__(self, directory: str, cameras: Cameras) -> None:
        self._directory = directory
        self._rows: list[Row] = []
        self._lock = threading.Lock()
        count_table.validate_table_directory(directory)
        count_table.prepare_table(directory)
        self.update_cameras(cameras)

    def update_cameras(self, cameras: Cameras) -> None:
        """Store the settings of `cameras`, and apply them to the records that are added from now on."""
        settings = TableSettings(self._directory)
        settings.add_cameras(cameras)
        settings.commit_changes()
        self._cameras = cameras

    def add(self, record: CountRecord, model: Model, precision: Precision = "auto") -> None:
        camera = self._cameras.get(record.camera or "", self._cameras.fallback)
        settings_hash = compute_settings_hash(compute_method_key(model, precision), camera.fingerprint)
        row = record.to_row(model.manifest.weights_hash, settings_hash, compute_geometry_hash(camera))
        with self._lock:
            self._rows.append(row)

    def flush(self) -> None:
        """Commit the buffered rows. If that raises, they stay buffered, and a retry doubles no current row."""
        with self._lock:
            rows, self._rows = self._rows, []
        try:
            count_table.append_row_groups(self._directory, ([row] for row in rows))
        except BaseException:
            with self._lock:
                self._rows[:0] = rows
            raise

    def compact(self) -> None:
        compaction.compact_table(self._directory)
