"""The summary that each run of a batch job writes to its table's `_runs/` directory."""

from datetime import UTC, datetime
from enum import IntEnum
from typing import Literal, Self

from pydantic import BaseModel, Field

from headcount.schemas.health import CameraHealth

MAX_RECORDED_FAILURES = 100
_SUMMED_FIELDS = (
    "unchanged",
    "archived",
    "succeeded",
    "failed",
    "failed_archives",
    "retried",
    "retried_errors",
    "without_camera",
    "people",
)


class RowStatus(IntEnum):
    """The state of an image in a table. Values from `PERMANENT_ERROR` upward require no work."""

    NEW = 0  # No row matches the file's version and the run's settings.
    RETRYABLE_ERROR = 1
    PERMANENT_ERROR = 2
    COMPLETE = 3


class TimeProblem(BaseModel):
    image_count: int
    example_uri: str


class Failure(BaseModel):
    uri: str
    error: str
    error_code: str | None = Field(default=None, description="The error's stable identifier.")


class RunSummary(BaseModel):
    command: Literal["count", "preprocess", "crossings"]
    status: Literal["running", "finished", "failed", "interrupted", "dry run"] = Field(
        default="running", description="Remains 'running' if the process was killed with SIGKILL."
    )
    error: str | None = Field(default=None, description="The error message, if the run failed.")
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    seconds: float = Field(default=0, description="The run's duration.")
    model: str | None = None
    new_images: int = Field(default=0, description="Image files scheduled in this run, excluding archives and videos.")
    new_archives: int = Field(default=0, description="Archives and videos scheduled in this run.")
    unchanged: int = Field(default=0, description="Images skipped because an earlier run processed them.")
    unchanged_errors: int = Field(default=0, description="Skipped images that have a permanent error.")
    archived: int = Field(default=0, description="Files skipped until they are restored from S3 Glacier.")
    skipped_by_suffix: dict[str, int] = Field(default_factory=dict, description="Files that are not images or videos.")
    succeeded: int = Field(default=0, description="Images processed successfully in this run.")
    failed: int = Field(default=0, description="Images, archives and videos that failed in this run.")
    failed_archives: int = Field(default=0, description="Failures of an entire archive or video.")
    retried: int = Field(default=0, description="Images that had a retryable error in an earlier run.")
    retried_errors: int = Field(default=0, description="Retried images that failed again.")
    without_camera: int = Field(default=0, description="Images of this run that match no camera of the zones file.")
    people: float = Field(default=0, description="People counted or labelled in the images that succeeded.")
    failures: list[Failure] = Field(default_factory=list, description=f"The first {MAX_RECORDED_FAILURES} failures.")
    time_problems: dict[str, TimeProblem] = Field(
        default_factory=dict, description="By cause, the images whose paths seem to state a time but give none."
    )
    unhealthy_cameras: list[CameraHealth] = Field(default_factory=list, description="As `headcount status` has them.")

    def add_success(self, people_count: float, *, is_retry: bool = False) -> None:
        self.people += people_count
        self.succeeded += 1
        self.retried += is_retry

    def add_failure(self, failure: Failure, *, is_retry: bool = False) -> None:
        self.failed += 1
        self.retried += is_retry
        self.retried_errors += is_retry
        if len(self.failures) < MAX_RECORDED_FAILURES:
            self.failures.append(failure)

    def add_time_problem(self, cause: str, example_uri: str, image_count: int = 1) -> None:
        if cause not in self.time_problems:
            self.time_problems[cause] = TimeProblem(image_count=0, example_uri=example_uri)
        self.time_problems[cause].image_count += image_count

    def add_statistics(self, other: Self) -> None:
        """Add the totals of one part of the run."""
        for name in _SUMMED_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.failures += other.failures[: MAX_RECORDED_FAILURES - len(self.failures)]
        for suffix, file_count in other.skipped_by_suffix.items():
            self.skipped_by_suffix[suffix] = self.skipped_by_suffix.get(suffix, 0) + file_count
        for cause, problem in other.time_problems.items():
            self.add_time_problem(cause, problem.example_uri, problem.image_count)

    def update_duration(self) -> None:
        self.seconds = (datetime.now(UTC) - self.started_at).total_seconds()

    def finish_run(self, max_failed_fraction: float) -> None:
        """Set the duration, the error and the status of a run that reached its end."""
        self.update_duration()
        self.error = self.describe_excess_failures(max_failed_fraction)
        self.status = "failed" if self.error else "finished"

    def describe_excess_failures(self, max_failed_fraction: float) -> str | None:
        """Return an error message if a failure rate exceeds `max_failed_fraction`, and None otherwise.

        Three rates are checked. The rate among new images detects a failed run on a large existing table. The rate
        among all images detects a failed table on a rerun. Archives have their own rate, because an unreadable
        archive is a single failure regardless of its number of images.
        """
        processed_count, item_unit = self.succeeded + self.failed, "video" if self.command == "crossings" else "image"
        for failed_count, total_count, unit in (
            (self.failed - self.retried_errors, processed_count - self.retried, item_unit),
            (self.failed + self.unchanged_errors, processed_count + self.unchanged, item_unit),
            (self.failed_archives, self.new_archives, "archive or video file"),
        ):
            if failed_count > max_failed_fraction * total_count:
                ratio_text = f"{failed_count:,} of {total_count:,} {unit}{'s' * (total_count != 1)}"
                return f"{ratio_text} failed, which is more than {max_failed_fraction * 100:g}%"
        return None
