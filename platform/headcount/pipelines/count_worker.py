"""The counting job. A worker counts a task's images, writes their rows, and reports statistics."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

from headcount import storage
from headcount.devices import Device
from headcount.errors import ChecksumError, CredentialsError, ErrorCode, HeadcountError, ImageError, StorageError
from headcount.inference.counter_pool import CounterPool
from headcount.inference.records import add_to_summary
from headcount.media.discovery import is_archive
from headcount.media.loader import FetchResult, fetch_file, fetch_member, iter_container_members
from headcount.pipelines.count_planner import ImageChunk, Shard, TaskInput
from headcount.pipelines.count_targets import CountTargets
from headcount.pipelines.count_task import CountOutput, CountTask
from headcount.pipelines.executor import TaskAttempt, make_worker_crash_error
from headcount.schemas.count_record import CountRecord
from headcount.schemas.summary import RunSummary
from headcount.storage import FileInfo
from headcount.storage.prefetch import prefetch_map
from headcount.tables import count_table
from headcount.tables.count_migration import hash_strings
from headcount.tables.stored_frames import StoredFrames, read_previous_rows

_MAX_LOADED_MODELS = 4
_MAX_PREFETCH_FILES = 16
_MAX_PREFETCH_BYTES = 2**26


@dataclass
class ShardResult:
    """The container's number of members, and the error that stopped reading, if any."""

    container: FileInfo
    shard_count: int
    member_count: int = 0
    error: HeadcountError | None = None
    skipped_by_suffix: Counter[str] = field(default_factory=Counter)
    output: CountOutput | None = None  # For the container's own URI.


class CountReport(NamedTuple):
    statistics: RunSummary
    size_bytes: int
    records: list[CountRecord]
    shard_result: ShardResult | None


@dataclass(frozen=True)
class CountJob:
    """An empty archive is an error only if it is in `source_uris`. Reports have records only if `returns_records`."""

    directory: str
    targets: CountTargets
    device: Device = "cpu"
    thread_count: int | None = None
    version_1_days: Collection[int] = ()
    source_uris: Collection[str] = ()
    returns_records: bool = False

    @cached_property
    def counters(self) -> CounterPool:
        return CounterPool(
            self.targets.models,
            device=self.device,
            precision=self.targets.precision,
            threads=self.thread_count,
            max_size=_MAX_LOADED_MODELS,
        )

    def is_atomic(self, task_input: TaskInput) -> bool:
        """A compressed tar file's checksum is at its end, and no member is known to be intact before it."""
        uri = task_input.container.uri.lower() if isinstance(task_input, Shard) else ""
        return is_archive(uri) and not uri.endswith((".zip", ".tar"))

    def process(self, task_input: TaskInput, attempt: TaskAttempt) -> Iterator[CountOutput | ShardResult]:
        """Yield an output for each image, and after those a shard's `ShardResult`."""
        uris = task_input.uris if isinstance(task_input, ImageChunk) else [task_input.container.uri]
        previous_rows = read_previous_rows(
            self.directory,
            task_input.stored_days,
            list(map(storage.escape_non_utf8, uris)),
            with_members=isinstance(task_input, Shard),
        )
        task = CountTask(self.targets, StoredFrames(self.directory, self.version_1_days), previous_rows)
        count_sources = partial(task.count_sources, self.counters, batch_size=1 if attempt.is_retry else None)
        if isinstance(task_input, ImageChunk):
            yield from count_sources(_fetch_images(task_input, attempt))
            return
        result = ShardResult(task_input.container, task_input.shard_count)
        yield from count_sources(self._fetch_members(task_input, attempt, result))
        if not result.error and not result.member_count and task_input.container.uri in self.source_uris:
            result.error = ImageError("the archive contains no images")
        # Every shard of a zip file reads the same directory, so only the first one reports on it.
        if task_input.index == 0 or isinstance(result.error, StorageError):
            result.output = task.build_container_output(task_input.container, result.error)
        yield result

    def commit(self, task_input: TaskInput, items: list[CountOutput | ShardResult]) -> CountReport:
        outputs = [item for item in items if isinstance(item, CountOutput)]
        statistics, records = RunSummary(command="count"), []
        statistics.unchanged = sum(output.record is None for output in outputs)
        shard_result = items[-1] if items and isinstance(items[-1], ShardResult) else None
        if shard_result:
            error = shard_result.error
            if isinstance(error, ChecksumError) or (error and error.is_retryable and self.is_atomic(task_input)):
                outputs, shard_result.member_count = [], 0
            statistics.skipped_by_suffix = dict(shard_result.skipped_by_suffix)
            if output := shard_result.output:
                outputs.append(output)
                statistics.failed_archives = int(bool(output.record and output.record.error_code != ErrorCode.ARCHIVED))
        count_table.append_row_groups(self.directory, (output.rows for output in outputs))
        for record, _, is_retry in outputs:
            if record and record.error_code == ErrorCode.ARCHIVED:
                statistics.archived += 1
            elif record:
                records.append(record)
                add_to_summary(statistics, record, self.targets.options.cameras, is_retry=is_retry)
        size_bytes = sum(record.size_bytes for record in records)
        return CountReport(statistics, size_bytes, records if self.returns_records else [], shard_result)

    def _fetch_members(self, shard: Shard, attempt: TaskAttempt, result: ShardResult) -> Iterator[FetchResult]:
        """Yield the shard's pending members, and update `result` while reading."""
        container, options = shard.container, self.targets.options
        if attempt.is_input_failed:
            result.error = make_worker_crash_error(container.uri)
            return
        skipped_uri_hashes, output_indices = set(shard.skipped_uri_hashes.tolist()), count()
        iter_members = partial(
            iter_container_members, container.uri, options.frame_interval_seconds, options.cameras.get_settings
        )
        try:
            total_count = sum(1 for _ in iter_members()) if shard.shard_count > 1 else 0  # Reads only the directory.
            for index, member in enumerate(iter_members(result.skipped_by_suffix if shard.index == 0 else None)):
                result.member_count = index + 1
                if total_count and index * shard.shard_count // total_count != shard.index:
                    continue
                if hash_strings([storage.escape_non_utf8(member.uri)]).item() in skipped_uri_hashes:
                    continue
                if (output_index := next(output_indices)) < attempt.start_index:
                    continue
                if output_index in attempt.failed_indices:
                    error = make_worker_crash_error(member.uri)
                    yield FetchResult(member.uri, container.version, error, member.video_seconds)
                    continue
                source = fetch_member(member, container.version)
                if isinstance(source.content, StorageError | ChecksumError):
                    raise source.content  # It applies to the remaining members too.
                yield source
        except CredentialsError:  # Affects every file, so it stops the run.
            raise
        except (ImageError, StorageError) as error:
            result.error = error


def _fetch_images(chunk: ImageChunk, attempt: TaskAttempt) -> Iterator[FetchResult]:
    def fetch_image(index: int) -> FetchResult:
        uri, version = chunk.uris[index], chunk.versions[index]
        if index in attempt.failed_indices:
            return FetchResult(uri, version, make_worker_crash_error(uri))
        return fetch_file(FileInfo(uri, version, chunk.sizes[index], 0))

    indices = range(attempt.start_index, len(chunk.uris))
    return prefetch_map(
        fetch_image, indices, _MAX_PREFETCH_FILES, max_bytes=_MAX_PREFETCH_BYTES, get_size=chunk.sizes.__getitem__
    )
