"""Run monitoring: a JSON summary in the output table, and counters in Ray's Prometheus metrics."""

import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import ValidationError

from headcount import storage
from headcount.errors import ErrorCode, HeadcountError, NotFoundError, SettingsError, UnavailableError
from headcount.schemas.summary import RunSummary
from headcount.storage.prefetch import prefetch_map

MAX_STORED_SUMMARIES = 100
_STALE_TASK_FILE_SECONDS = 7 * 86_400
_MAX_CONSECUTIVE_UNAVAILABLE = 20
_METRICS = {  # By field of `RunSummary`: the metric's name and description.
    "succeeded": ("headcount_images_succeeded", "Images processed successfully."),
    "failed": ("headcount_images_failed", "Images that failed."),
    "unchanged": ("headcount_images_unchanged", "Images skipped because an earlier run processed them."),
    "people": ("headcount_people", "People counted or labelled."),
}


class RunRecorder:
    """Accumulates a run's `RunSummary`, and writes it to `directory`/_runs."""

    def __init__(self, directory: str, summary: RunSummary) -> None:
        self.summary = summary
        self.output_exists = False  # While False, a failure writes nothing, so invalid arguments create no directory.
        self._directory = directory
        self._run_name = f"{summary.started_at:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}"
        self._counters: dict[str, Any] = {}
        self._published_values: dict[str, float] = {}
        self._consecutive_unavailable = 0

    def mark_started(self) -> None:
        """Write the summary with the status "running". This also verifies write access before any work starts."""
        self.output_exists = True
        self._write_summary()

    def was_previous_run_killed(self) -> bool:
        """Return True if the latest summary is still "running". Call it before `mark_started`."""
        with suppress(NotFoundError, ValidationError):
            data = storage.read_bytes(f"{self._directory}/_runs/latest.json")
            return RunSummary.model_validate_json(data).status == "running"
        return False

    def add_statistics(self, statistics: RunSummary) -> None:
        """Add one commit's totals. Raise `UnavailableError` on an S3 outage, where each image takes 30 s to fail."""
        self.summary.add_statistics(statistics)
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            self._publish_metrics()
        if statistics.succeeded:
            self._consecutive_unavailable = 0
            return
        failures = [item for item in statistics.failures if item.error_code == ErrorCode.STORAGE_UNAVAILABLE]
        self._consecutive_unavailable += max(0, len(failures) - statistics.retried_errors)
        if self._consecutive_unavailable >= _MAX_CONSECUTIVE_UNAVAILABLE:
            raise UnavailableError(
                f"stopped after {_MAX_CONSECUTIVE_UNAVAILABLE} consecutive failures: {failures[-1].error}"
            )

    def _publish_metrics(self) -> None:
        """Increment the Prometheus counters to the summary's values."""
        from ray.util.metrics import Counter

        for field_name, (metric_name, description) in _METRICS.items():
            if field_name not in self._counters:
                self._counters[field_name] = Counter(metric_name, description, tag_keys=("command",))
            value = getattr(self.summary, field_name)
            if (increment := value - self._published_values.get(field_name, 0)) > 0:
                self._counters[field_name].inc(increment, {"command": self.summary.command})
                self._published_values[field_name] = value

    @contextmanager
    def record_run(self, max_failed_fraction: float, *, dry_run: bool) -> Iterator[None]:
        """Set the final status and write the summary when the block exits, including by an exception."""
        if not 0 <= max_failed_fraction <= 1:
            raise SettingsError(f"max_failed_fraction must be between 0 and 1, got {max_failed_fraction}")
        summary = self.summary
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception):
                summary.status, summary.error = "failed", storage.escape_non_utf8(str(error))
            else:
                summary.status, summary.error = "interrupted", None
            if self.output_exists and not dry_run:
                with suppress(HeadcountError):  # A write failure must not mask the original exception.
                    self._write_summary()
            raise
        if dry_run:
            summary.status = "dry run"
            self.summary.update_duration()
        else:
            summary.finish_run(max_failed_fraction)
            self._write_summary()
            self._remove_old_files()

    def _remove_old_files(self) -> None:
        """Remove all but the newest summaries, and the temporary files of killed runs."""
        files, cutoff_time = storage.list_files(self._directory, "_"), time.time() - _STALE_TASK_FILE_SECONDS
        summary_uris = [file.uri for file in files if file.uri.startswith(f"{self._directory}/_runs/2")]
        storage.remove_files(summary_uris[:-MAX_STORED_SUMMARIES])
        for file in files:
            if file.uri.startswith(f"{self._directory}/_tasks/") and file.modified < cutoff_time:
                storage.remove(file.uri.rpartition("/")[0])
        if not self._directory.startswith("s3://"):
            storage.remove_stale_temp_files(self._directory)

    def _write_summary(self) -> None:
        self.summary.update_duration()
        data = f"{self.summary.model_dump_json(indent=1)}\n".encode()
        uris = [f"{self._directory}/_runs/{name}.json" for name in (self._run_name, "latest")]
        list(prefetch_map(lambda uri: storage.write_bytes(uri, data), uris))
