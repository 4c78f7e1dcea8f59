"""The preprocessing job. A worker builds a task's density rows, writes them, and reports statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from headcount import storage
from headcount.datasets.types import DatasetEntry
from headcount.datasets.validation import build_density_row, compute_inputs_hash
from headcount.errors import CredentialsError, HeadcountError, ImageError, LabelError, StorageError
from headcount.pipelines.executor import TaskAttempt, make_worker_crash_error
from headcount.schemas.kernel import KernelConfig
from headcount.schemas.summary import Failure, RunSummary
from headcount.storage.prefetch import prefetch_map
from headcount.tables import density_writer

_MAX_PREFETCH_IMAGES = 16
_MAX_PREFETCH_BYTES = 2**23

TaskInput = tuple[int, Sequence[DatasetEntry]]  # The task's index, and its entries.
EntryOutput = tuple[DatasetEntry, dict[str, Any] | HeadcountError]


class PreprocessReport(NamedTuple):
    statistics: RunSummary
    errors: dict[str, HeadcountError]  # By `inputs_hash`.


def try_build_row(kernel: KernelConfig, entry: DatasetEntry) -> dict[str, Any] | HeadcountError:
    """Return the entry's density row, or the error if it is specific to this entry."""
    try:
        return build_density_row(entry, kernel)[0]
    except CredentialsError:
        raise
    except (ImageError, LabelError, StorageError) as error:
        return error


@dataclass(frozen=True)
class PreprocessJob:
    """`retried_hashes` are the `inputs_hash` values that had a retryable error in an earlier run."""

    directory: str
    kernel: KernelConfig
    retried_hashes: frozenset[str] = frozenset()

    def is_atomic(self, task_input: TaskInput) -> bool:
        return False

    def process(self, task_input: TaskInput, attempt: TaskAttempt) -> Iterator[EntryOutput]:
        entries = task_input[1]

        def build_output(index: int) -> EntryOutput:
            entry = entries[index]
            if index in attempt.failed_indices:
                return entry, make_worker_crash_error(entry.image.uri)
            return entry, try_build_row(self.kernel, entry)

        indices = range(attempt.start_index, len(entries))
        if attempt.is_retry or not entries[0].image.uri.startswith("s3://"):
            return map(build_output, indices)
        return prefetch_map(
            build_output,
            indices,
            _MAX_PREFETCH_IMAGES,
            max_bytes=_MAX_PREFETCH_BYTES,
            get_size=lambda index: entries[index].image.size,
        )

    def commit(self, task_input: TaskInput, outputs: list[EntryOutput]) -> PreprocessReport:
        report, rows = PreprocessReport(RunSummary(command="preprocess"), {}), []
        for entry, row in outputs:
            if isinstance(row, HeadcountError):
                report.errors[inputs_hash := compute_inputs_hash(entry, self.kernel)] = row
                uri, message = map(storage.escape_non_utf8, (entry.image.uri, str(row)))
                failure = Failure(uri=uri, error=message, error_code=row.code)
                report.statistics.add_failure(failure, is_retry=inputs_hash in self.retried_hashes)
            else:
                rows.append(row)
                report.statistics.add_success(row["count"], is_retry=row["inputs_hash"] in self.retried_hashes)
        density_writer.write_rows(self.directory, task_input[0], rows, self.kernel)
        return report
