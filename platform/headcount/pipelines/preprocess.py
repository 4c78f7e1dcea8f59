"""Incrementally synchronizing a density table with a dataset's labels, on Ray Data."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import numpy as np

from headcount import storage
from headcount.datasets.discovery import discover_dataset, select_entries
from headcount.datasets.types import ClassSelection, DatasetEntry, DatasetIssue, normalize_classes
from headcount.datasets.validation import compute_inputs_hash
from headcount.errors import HeadcountError, OutputExistsError, StorageError, UnavailableError
from headcount.pipelines.executor import open_executor, run_in_background
from headcount.pipelines.preprocess_worker import PreprocessJob, try_build_row
from headcount.pipelines.run_summary import RunRecorder
from headcount.pipelines.work_plan import WorkPlan
from headcount.progress import Progress, ProgressCallback
from headcount.runtime import ray_session, storage_checks
from headcount.schemas.kernel import KernelConfig
from headcount.schemas.summary import RowStatus, RunSummary
from headcount.tables import density_writer

logger = logging.getLogger(__name__)

_RAY_START_DELAY_SECONDS = 3
_TARGET_TASK_BYTES = 2**26
_MAX_IMAGES_PER_TASK = 2048
_READ_PROBE_COUNT = 20


class _ErrorRecord(TypedDict):
    """An entry's error. The table's marker stores these by `inputs_hash`, under its key "faults"."""

    message: str
    retry: bool


@dataclass
class PreprocessResult:
    """The summary of one run, and statistics of the entire table after it. Counts are keyed by (dataset, split)."""

    summary: RunSummary
    image_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    head_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    issues: list[DatasetIssue] = field(default_factory=list)

    @property
    def unreadable_count(self) -> int:
        """The number of images that have no row because they or their labels cannot be read."""
        return sum(issue.kind == "broken" for issue in self.issues)


def run_preprocessing(
    source: storage.Location,
    output_uri: storage.Location,
    kernel: KernelConfig,
    *,
    dataset: str | None = None,
    scene: str | None = None,
    label: ClassSelection = None,
    overwrite: bool = False,
    max_failed_fraction: float = 0.05,
    dry_run: bool = False,
    address: str | None = None,
    progress: ProgressCallback | None = None,
) -> PreprocessResult:
    """Update the table at `output_uri` to one row for each labelled image of `source`.

    An image that cannot be read gets no row, and is listed in the result's `issues`.
    """
    directory = storage_checks.resolve_persistent_uri(output_uri)
    result = PreprocessResult(RunSummary(command="preprocess"))
    recorder = RunRecorder(directory, result.summary)
    with recorder.record_run(max_failed_fraction, dry_run=dry_run), ExitStack() as stack:
        marker = density_writer.validate_table_directory(directory, kernel, overwrite=overwrite)
        recorder.output_exists = bool(marker)
        discovery = run_in_background(partial(discover_dataset, source, label))
        if not marker and not dry_run and wait([discovery], _RAY_START_DELAY_SECONDS).not_done:
            # A slow discovery means a large dataset, which needs Ray. Its startup overlaps the rest.
            stack.enter_context(ray_session.connect_ray(address))
        all_entries, result.issues = discovery.result()
        selected_entries = select_entries(all_entries, dataset=dataset, scene=scene)
        entries_by_hash = {compute_inputs_hash(entry, kernel): entry for entry in selected_entries}
        source_uri = storage_checks.resolve_persistent_uri(source)
        scope = {"source": source_uri, "dataset": dataset, "scene": scene, "label": normalize_classes(label)}

        stored_hashes = _read_stored_hashes(directory, marker, scope, entries_by_hash) if marker else []
        errors = {key: error for key, error in marker.get("faults", {}).items() if key in entries_by_hash}
        plan = _plan_entries(entries_by_hash, stored_hashes, errors, result.summary)
        logger.debug("Planned %d images; %d are unchanged", len(plan), result.summary.unchanged)
        if len(plan) == len(entries_by_hash):
            _validate_any_readable([*plan.new_items, *plan.retry_items], kernel)
        if dry_run:
            return result
        needs_isolation = bool(marker) and recorder.was_previous_run_killed()
        recorder.mark_started()
        has_obsolete_rows = any(key not in entries_by_hash for key in stored_hashes)
        if plan or has_obsolete_rows or len(stored_hashes) != marker.get("rows"):
            density_writer.write_marker(directory, kernel, None, scope=scope, faults=errors)
            density_writer.prune_rows(directory, kernel, entries_by_hash if marker else ())
            if plan:
                job = PreprocessJob(directory, kernel, frozenset(errors))
                errors |= _process_entries(
                    job, plan, source, address, recorder, progress, needs_isolation=needs_isolation
                )
            density_writer.prune_rows(directory, kernel, entries_by_hash)  # A restarted task may duplicate rows.
            density_writer.compact_table(directory, kernel)
        _summarize_table(directory, entries_by_hash, errors, result)
        issues = [{"kind": issue.kind, "uri": issue.uri, "message": issue.message} for issue in result.issues]
        row_count = result.image_counts.total()
        density_writer.write_marker(directory, kernel, row_count, scope=scope, problems=issues, faults=errors)
    return result


def _read_stored_hashes(
    directory: str, marker: dict[str, Any], scope: dict[str, Any], entries_by_hash: dict[str, DatasetEntry]
) -> list[str]:
    """List the table's `inputs_hash` values.

    Rows of deleted files may be pruned, but a changed `scope` that would prune rows raises `OutputExistsError`.
    """
    expected_uris = None if marker.get("scope") == scope else {entry.image.uri for entry in entries_by_hash.values()}
    stored_hashes = []
    for _, table in density_writer.scan_parts(directory, ["uri", "inputs_hash"]):
        stored_hashes += table["inputs_hash"].to_pylist()
        if expected_uris is not None and (unexpected_uris := set(table["uri"].to_pylist()) - expected_uris):
            raise OutputExistsError(
                f"{directory} already contains a density table of other data, such as {min(unexpected_uris)}; "
                "pass --overwrite to replace it"
            )
    return stored_hashes


def _plan_entries(
    entries_by_hash: dict[str, DatasetEntry],
    stored_hashes: list[str],
    errors: dict[str, _ErrorRecord],
    summary: RunSummary,
) -> WorkPlan[DatasetEntry]:
    statuses = {
        key: RowStatus.RETRYABLE_ERROR if error["retry"] else RowStatus.PERMANENT_ERROR for key, error in errors.items()
    }
    statuses |= dict.fromkeys(stored_hashes, RowStatus.COMPLETE)
    plan = WorkPlan[DatasetEntry](summary)
    entry_statuses = np.array([statuses.get(key, RowStatus.NEW) for key in entries_by_hash], np.uint8)
    plan.add_items(list(entries_by_hash.values()), entry_statuses)
    return plan


def _validate_any_readable(entries: Sequence[DatasetEntry], kernel: KernelConfig) -> None:
    """Raise the first error if every sampled entry fails, before an existing table is modified."""
    errors = []
    for entry in entries[:: max(1, len(entries) // _READ_PROBE_COUNT)]:
        if not isinstance(error := try_build_row(kernel, entry), HeadcountError):
            return
        if isinstance(error, UnavailableError):
            raise error
        errors.append(error)
    raise errors[0]


def _process_entries(
    job: PreprocessJob,
    plan: WorkPlan[DatasetEntry],
    source: storage.Location,
    address: str | None,
    recorder: RunRecorder,
    progress: ProgressCallback | None,
    *,
    needs_isolation: bool,
) -> dict[str, _ErrorRecord]:
    """Write the rows of the plan's entries, and return their errors."""
    errors: dict[str, _ErrorRecord] = {}
    total_bytes = sum(entry.image.size for entry in (*plan.new_items, *plan.retry_items))
    max_chunk_size = min(_MAX_IMAGES_PER_TASK, 1 + _TARGET_TASK_BYTES * len(plan) // (1 + total_bytes))
    with open_executor(
        job.directory,
        address,
        file_count=len(plan),
        total_bytes=total_bytes,
        required_uris=storage_checks.list_required_uris([source]),
        needs_isolation=needs_isolation or bool(plan.retry_items),
    ) as executor:
        task_inputs = list(enumerate(plan.split_into_chunks(executor.worker_count, max_chunk_size)))
        with closing(executor.run_tasks(job, task_inputs)) as reports:
            for report in reports:
                errors |= {
                    key: {"message": str(error), "retry": error.is_retryable} for key, error in report.errors.items()
                }
                recorder.add_statistics(report.statistics)
                if progress:
                    progress(Progress(recorder.summary.succeeded + recorder.summary.failed, len(plan), "images"))
    return errors


def _summarize_table(
    directory: str, entries_by_hash: dict[str, DatasetEntry], errors: dict[str, _ErrorRecord], result: PreprocessResult
) -> None:
    """Fill `result` from the stored rows, and verify that each entry has exactly one row or an error."""
    conflict_message = f"another run is modifying {directory}; run preprocess again after it has finished"
    missing_hashes = set(entries_by_hash)
    columns = ["inputs_hash", "uri", "dataset", "split", "count", "points_outside"]
    for key, uri, dataset, split, head_count, outside_count in _iter_rows(directory, columns):
        if key not in missing_hashes:
            raise StorageError(conflict_message)
        missing_hashes.remove(key)
        errors.pop(key, None)
        result.image_counts[dataset, split or ""] += 1
        result.head_counts[dataset, split or ""] += head_count
        if outside_count:
            label_uri, image_name = entries_by_hash[key].label_uri, uri.rpartition("/")[2]
            message = f"{label_uri}: {outside_count} of {head_count} points are outside the image {image_name}"
            result.issues.append(DatasetIssue("outside", uri, message))
    if missing_hashes - errors.keys():
        raise StorageError(conflict_message)
    for key in missing_hashes:
        result.issues.append(DatasetIssue("broken", entries_by_hash[key].image.uri, errors[key]["message"]))
    if any(split == "test" for _, split in result.image_counts):
        result.issues += _find_test_leaks(directory)
    result.issues.sort(key=lambda issue: (issue.kind, issue.uri))


def _find_test_leaks(directory: str) -> list[DatasetIssue]:
    """Report each image outside the test split whose content equals a test image's."""
    columns = ["uri", "sha256", "split"]
    test_uris = {sha256: uri for uri, sha256, split in _iter_rows(directory, columns) if split == "test"}
    return [
        DatasetIssue("leak", uri, f"{uri} is the same file as {test_uris[sha256]}")
        for uri, sha256, split in _iter_rows(directory, columns)
        if split != "test" and sha256 in test_uris
    ]


def _iter_rows(directory: str, columns: list[str]) -> Iterator[tuple[Any, ...]]:
    for _, table in density_writer.scan_parts(directory, columns):
        yield from zip(*(table[name].to_pylist() for name in columns), strict=True)
