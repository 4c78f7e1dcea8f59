"""Selecting the files that have no up-to-date row in a count table, and partitioning them into tasks."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, compress
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headcount import storage
from headcount.errors import AccessDeniedError, SettingsError, StorageError
from headcount.media.discovery import IMAGE_SUFFIX, is_archive
from headcount.media.loader import is_container_file
from headcount.pipelines.count_targets import CountTargets
from headcount.pipelines.work_plan import WorkPlan
from headcount.schemas.summary import RowStatus, RunSummary
from headcount.storage import FileInfo
from headcount.tables.container_state import ContainerState
from headcount.tables.count_identity import Mask
from headcount.tables.count_index import CountIndex, Hashes, RevisedRows

logger = logging.getLogger(__name__)

MAX_IMAGES_PER_TASK = 2**15  # Ray Data spends milliseconds of the driver's time on each task.
_MAX_SHARD_COUNT = 64
_MIN_SHARD_BYTES = 2**26
_MAX_SUFFIX_LENGTH = 8
_ACCESS_PROBE_COUNT = 20
_LOOKUP_BATCH_SIZE = 1000  # A larger batch of `FileInfo` leaves the CPU cache, and triggers garbage collections.
_SAMPLE_SIZE = 2000
# A URI is binary because a file's name need not be valid UTF-8.
_FILE_SCHEMA = pa.schema({"uri": pa.large_binary(), "version": pa.large_string(), "size": pa.int64()})


@dataclass(frozen=True)
class ImageChunk:
    """Image files, as columns because those are several times faster to pickle."""

    files: pa.Table  # With `_FILE_SCHEMA`.
    stored_days: Sequence[int] = ()  # The days on which the table has rows that these files may supersede.

    @classmethod
    def from_columns(cls, uris: Sequence[str], versions: Sequence[str], sizes: Sequence[int]) -> Self:
        encoded_uris = uris if "".join(uris).isascii() else [uri.encode(errors="surrogateescape") for uri in uris]
        return cls(pa.table([encoded_uris, versions, sizes], schema=_FILE_SCHEMA))

    @cached_property
    def uris(self) -> list[str]:
        return [uri.decode(errors="surrogateescape") for uri in self.files["uri"].to_pylist()]

    @cached_property
    def versions(self) -> list[str]:
        return list(self.files["version"].to_pylist())

    @cached_property
    def sizes(self) -> list[int]:
        return list(self.files["size"].to_pylist())


@dataclass(frozen=True)
class Shard:
    """A container, or a contiguous range of a zip file's members. Other containers can only be read from the start."""

    container: FileInfo
    skipped_uri_hashes: Hashes  # Members that already have an up-to-date row.
    stored_days: Sequence[int] = ()
    index: int = 0
    shard_count: int = 1


TaskInput = ImageChunk | Shard


class CountPlan:
    """The pending work of one run. It is falsy if there is none. `summary` receives its totals."""

    def __init__(self, index: CountIndex, state: ContainerState, targets: CountTargets, summary: RunSummary) -> None:
        self._index, self._state, self._targets, self._summary = index, state, targets, summary
        self._files = _FILE_SCHEMA.empty_table()  # The pending images. As Python objects, they slow garbage collection.
        self.images = WorkPlan[int](summary)  # Indices in `_files`.
        self.containers: list[Shard] = []

    def __bool__(self) -> bool:
        return bool(self.images or self.containers)

    def add_files(self, files: Iterable[FileInfo]) -> None:
        tables = [self._files]
        for batch in batched(files, _LOOKUP_BATCH_SIZE, strict=False):
            uris, versions, sizes, _, archived_flags = zip(*batch, strict=True)
            table = ImageChunk.from_columns(uris, versions, sizes).files
            statuses = self._index.get_statuses(_escape_uris(uris), versions)
            is_image = ~_find_containers(batch, table["uri"])
            for index in np.flatnonzero(~is_image):
                self._add_container(batch[index], RowStatus(statuses[index]))
            is_pending = is_image & (statuses < RowStatus.PERMANENT_ERROR)
            if any(archived_flags):
                self._summary.archived += int((is_pending & archived_flags).sum())
                is_pending &= ~np.array(archived_flags)
            self.images.add_unchanged(statuses[is_image])
            if is_pending.any():
                tables.append(table.filter(is_pending))
                self.images.add_items(range(len(self.images), len(self.images) + len(tables[-1])), statuses[is_pending])
        self._files = pa.concat_tables(tables).combine_chunks()
        indices = np.array(self.images.new_items, np.int64)
        self.images.new_items = indices[pc.sort_indices(self._files["uri"].take(indices)).to_numpy()].tolist()
        self._summary.new_archives = len(self.containers)

    def sum_file_sizes(self) -> int:
        return int(self._files["size"].to_numpy().sum()) + sum(shard.container.size for shard in self.containers)

    def sample_new_images(self) -> ImageChunk:
        """Return at most `_SAMPLE_SIZE` images, evenly spaced in the order of their URIs."""
        return self._take_images(self.images.new_items[:: 1 + len(self.images.new_items) // _SAMPLE_SIZE])

    def has_retries(self) -> bool:
        """Return True if an image or a container's member may have failed in an earlier run."""
        return bool(self.images.retry_items) or any(shard.stored_days for shard in self.containers)

    def count_splits(self) -> int:
        """Return the largest number of tasks that the work can be split into."""
        return len(self.images) + sum(_count_shards(shard.container, _MAX_SHARD_COUNT) for shard in self.containers)

    def build_task_inputs(self, worker_count: int) -> list[TaskInput]:
        """Order the tasks longest first."""
        task_inputs: list[TaskInput] = []
        for shard in sorted(self.containers, key=lambda shard: -shard.container.size):
            shard_count = _count_shards(shard.container, worker_count)
            task_inputs += (replace(shard, index=index, shard_count=shard_count) for index in range(shard_count))
        for indices in self.images.split_into_chunks(worker_count, MAX_IMAGES_PER_TASK):
            task_inputs.append(replace(self._take_images(indices), stored_days=self._find_revised_images(indices).days))
        return task_inputs

    def validate_settings_kept(self, directory: str, *, has_stored_settings: bool) -> None:
        """Raise `SettingsError` if a recount would remove the camera or the time zone of stored rows."""
        if not self._index.has_row_losing_settings():
            return
        message = (
            f"{directory} has rows with a camera or a time zone, but no stored settings for them; "
            "pass their --zones, --camera or --timezone once"
        )
        revisions = list(map(self._find_revised_images, self.images.split_into_chunks(1, MAX_IMAGES_PER_TASK)))
        revisions += (self._find_revised_members(shard.container) for shard in self.containers)
        if any(revision.loses_settings for revision in revisions):
            raise SettingsError(message)
        if self and not has_stored_settings:
            logger.warning("%s", message)

    def probe_read_access(self) -> list[str]:
        """Return at most one S3 URI that the driver can read, which workers use to verify their own access.

        Raise `AccessDeniedError` if `_ACCESS_PROBE_COUNT` sampled files are all denied. Fewer become error rows.
        """
        images = self.sample_new_images()
        uris = [*compress(images.uris, images.sizes)]
        uris += (shard.container.uri for shard in self.containers if shard.container.size)
        access_errors = []
        for uri in uris[:: max(1, len(uris) // _ACCESS_PROBE_COUNT)]:
            try:
                storage.validate_read_access(uri)
                return [uri] if uri.startswith("s3://") else []
            except AccessDeniedError as error:
                access_errors.append(error)
            except StorageError:
                break
        if len(access_errors) >= _ACCESS_PROBE_COUNT:
            raise access_errors[0]
        return []

    def _take_images(self, indices: Sequence[int]) -> ImageChunk:
        return ImageChunk(self._files.take(np.array(indices, np.int64)))

    def _find_revised_images(self, indices: Sequence[int]) -> RevisedRows:
        if not len(self._index):
            return RevisedRows([], False)
        images = self._take_images(indices)
        return self._index.find_revised_rows(_escape_uris(images.uris), images.versions)

    def _find_revised_members(self, container: FileInfo) -> RevisedRows:
        return self._index.find_revised_rows(_escape_uris([container.uri]), [container.version], with_members=True)

    def _add_container(self, container: FileInfo, status: RowStatus) -> None:
        uri, version = storage.escape_non_utf8(container.uri), container.version
        members, target = self._index.get_member_rows(uri, version), self._targets.get_target(container.uri)
        is_corrupt, is_up_to_date = status == RowStatus.PERMANENT_ERROR, members.statuses >= RowStatus.PERMANENT_ERROR
        is_skipped = is_up_to_date & members.has_same_version
        # A frame that is unchanged in a longer video keeps the row of the earlier version.
        row_count = int((is_skipped if is_archive(uri) else is_up_to_date).sum())
        is_complete, reused_count = False, 0
        for settings_hash in target.equivalent_hashes:
            member_count = self._state.get_member_count(uri, version, target.weights_hash, settings_hash)
            if member_count is not None and row_count >= member_count:
                is_complete, reused_count = True, max(0, member_count - int(is_skipped.sum()))
            is_complete |= (
                self._state.get_version_1_row_count(uri, version, settings_hash) == is_skipped.sum() + is_corrupt
            )
        self.images.add_unchanged(np.append(members.statuses[is_skipped], [status] * is_corrupt))
        if is_complete and (is_corrupt or not self._index.has_error(uri)):
            self._summary.unchanged += reused_count
        elif container.is_archived:
            self._summary.archived += 1
        else:
            days = self._find_revised_members(container).days
            self.containers.append(Shard(container, members.uri_hashes[is_skipped], days))


def _escape_uris(uris: Sequence[str]) -> Sequence[str]:
    """Apply `escape_non_utf8` in bulk."""
    return uris if "".join(uris).isascii() else list(map(storage.escape_non_utf8, uris))


def _find_containers(files: Sequence[FileInfo], uris: pa.ChunkedArray) -> Mask:
    """Apply `is_container_file` to `files`. Those with an image suffix are excluded in bulk."""
    if pc.all(pc.ends_with(uris, ".jpg")).as_py():  # Twenty times faster than the regular expression.
        return np.zeros(len(uris), bool)
    suffixes = pc.binary_slice(uris, -_MAX_SUFFIX_LENGTH, 2**31 - 1)
    mask = ~np.asarray(pc.match_substring_regex(suffixes, f"(?i){IMAGE_SUFFIX}$"))
    mask[mask] = [is_container_file(files[index]) for index in np.flatnonzero(mask).tolist()]
    return mask


def _count_shards(container: FileInfo, worker_count: int) -> int:
    if not container.uri.lower().endswith(".zip"):
        return 1
    return max(1, min(_MAX_SHARD_COUNT, worker_count, math.floor(container.size / _MIN_SHARD_BYTES)))
