"""An in-memory index of a count table for planning a run, using a few dozen bytes for each row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headcount.errors import RETRYABLE_ERROR_CODES, ErrorCode
from headcount.schemas.summary import RowStatus
from headcount.tables.count_identity import Mask, mask_group_minima
from headcount.tables.count_migration import hash_strings
from headcount.tables.count_parts import UNDATED, compute_days
from headcount.tables.count_reader import scan_rows
from headcount.tables.count_revisions import REVISION_COLUMNS

Hashes = NDArray[np.uint64]
_BATCH_ROW_COUNT = 50_000
_DTYPES = {
    "uri_hash": np.uint64,
    "version_hash": np.uint64,
    "container_hash": np.uint64,  # Of the containing archive's or video's URI; 0 for a standalone file.
    "scored_at": np.int64,
    "day": np.int32,
    "model_id": np.int32,
    "status": np.uint8,  # The `RowStatus`, provided that the file's version is unchanged.
    "flags": np.uint8,
}


class RowMatch:
    """Bits that describe how a stored row compares with what the run would write for its URI."""

    SAME_MODEL = 1
    SAME_SETTINGS = 2
    LOSES_SETTINGS = 4  # The row has a camera or a time zone, and the run has none for it.


_IS_COUNT, _IS_ERROR = 8, 16  # Stored beside the bits of `RowMatch`. A row with neither clears an error.


class RevisedRows(NamedTuple):
    """The stored rows that counting some files may supersede."""

    days: list[int]
    loses_settings: bool


class MemberRows(NamedTuple):
    """The newest row of each member of a container, among those with the run's model."""

    uri_hashes: Hashes
    has_same_version: Mask
    statuses: NDArray[np.uint8]  # Provided that the version is the same.


class CountIndex:
    """A snapshot of the table, taken at construction. URIs and versions are held as 64-bit hashes.

    `compare_rows` returns each row's `RowMatch`. The groups of the regex `member_pattern` form a member's container.
    """

    def __init__(
        self, directory: str, compare_rows: Callable[[pa.Table], NDArray[np.uint8]], member_pattern: str
    ) -> None:
        self.version_1_days: set[int] = set()  # The capture days that have counts with no content hash.
        self.has_worker_crash = False  # True if any row records one.
        self._model_ids: dict[str, int] = {}
        chunks: dict[str, list[NDArray[np.generic]]] = {name: [np.zeros(0, dtype)] for name, dtype in _DTYPES.items()}
        for table in scan_rows(directory, REVISION_COLUMNS):
            for start in range(0, len(table), _BATCH_ROW_COUNT):
                rows = table.slice(start, _BATCH_ROW_COUNT)
                rows = rows.filter(pc.or_(rows["count"].is_valid(), rows["error_code"].is_valid()))
                for name, values in self._convert_rows(rows, compare_rows(rows), member_pattern).items():
                    chunks[name].append(values.astype(_DTYPES[name], copy=False))
        uri_hashes = np.concatenate(chunks.pop("uri_hash"))
        order = np.argsort(uri_hashes)
        self._uri_hashes = uri_hashes = uri_hashes[order]

        def take_sorted(name: str) -> NDArray[Any]:
            return np.concatenate(chunks.pop(name))[order]

        self._version_hashes, self._days = take_sorted("version_hash"), take_sorted("day")
        self._statuses, self._flags = take_sorted("status"), take_sorted("flags")
        container_hashes = take_sorted("container_hash")
        member_indices = np.flatnonzero(container_hashes)
        self._member_indices = member_indices[np.argsort(container_hashes[member_indices])]
        self._container_hashes = container_hashes[self._member_indices]
        del container_hashes, member_indices

        # Only the URIs with several rows need their rows ranked.
        is_repeat = uri_hashes[1:] == uri_hashes[:-1]
        indices = np.flatnonzero(np.r_[is_repeat, False] | np.r_[False, is_repeat]) if len(uri_hashes) else order
        uri_codes = np.cumsum(np.diff(uri_hashes[indices], prepend=np.uint64(0)) != 0)
        ranks, model_ids = -take_sorted("scored_at")[indices], take_sorted("model_id")[indices]
        self._is_current = self._flags & RowMatch.SAME_MODEL != 0  # The newest row of a URI with the run's model.
        self._is_recent = np.ones(len(uri_hashes), bool)  # The newest count or error of a URI and a model.
        self._is_current[indices] = mask_group_minima(self._is_current[indices], ranks, uri_codes)
        keys = (uri_codes, model_ids, self._flags[indices] & _IS_COUNT)
        self._is_recent[indices] = mask_group_minima(self._is_recent[indices], ranks, *keys)

    def __len__(self) -> int:
        return len(self._uri_hashes)

    def get_statuses(self, uris: Sequence[str], versions: Sequence[str]) -> NDArray[np.uint8]:
        """Return the `RowStatus` of each file."""
        statuses = np.full(len(uris), RowStatus.NEW, np.uint8)
        if len(self):
            file_indices, indices = self._find_rows(uris)
            is_match = self._is_current[indices] & (
                self._version_hashes[indices] == hash_strings(versions)[file_indices]
            )
            statuses[file_indices[is_match]] = self._statuses[indices[is_match]]
        return statuses

    def has_error(self, uri: str) -> bool:
        """Return True if the newest row for `uri` with the run's model is an error, for any version and settings."""
        indices = self._find_rows([uri])[1]
        return bool((self._flags[indices[self._is_current[indices]]] & _IS_ERROR).any())

    def get_member_rows(self, container_uri: str, version: str) -> MemberRows:
        indices = self._find_member_rows(container_uri)
        indices = indices[self._is_current[indices]]
        has_same_version = self._version_hashes[indices] == hash_strings([version])
        return MemberRows(self._uri_hashes[indices], has_same_version, self._statuses[indices])

    def find_revised_rows(
        self, uris: Sequence[str], versions: Sequence[str], *, with_members: bool = False
    ) -> RevisedRows:
        """With `with_members`, `uris` is one container."""
        if not len(self):
            return RevisedRows([], False)
        file_indices, indices = self._find_rows(uris)
        version_hashes = hash_strings(versions)[file_indices]
        if with_members:
            indices = np.r_[indices, self._find_member_rows(uris[0])]
            version_hashes = hash_strings(versions)
        indices = indices[self._is_recent[indices] | (self._version_hashes[indices] == version_hashes)]
        loses_settings = bool((self._flags[indices] & RowMatch.LOSES_SETTINGS).any())
        return RevisedRows(np.unique(self._days[indices]).tolist(), loses_settings)

    def has_row_losing_settings(self) -> bool:
        return bool((self._flags & RowMatch.LOSES_SETTINGS).any())

    def _find_rows(self, uris: Sequence[str]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For each row of one of `uris`, return the index in `uris` and the index of the row."""
        uri_hashes = hash_strings(uris)
        starts = self._uri_hashes.searchsorted(uri_hashes, "left")
        row_counts = self._uri_hashes.searchsorted(uri_hashes, "right") - starts
        file_indices = np.repeat(np.arange(len(uris)), row_counts)
        return file_indices, np.arange(len(file_indices)) + (starts - row_counts.cumsum() + row_counts)[file_indices]

    def _find_member_rows(self, container_uri: str) -> NDArray[np.intp]:
        (container_hash,) = hash_strings([container_uri])
        start, stop = (self._container_hashes.searchsorted(container_hash, side) for side in ("left", "right"))
        return self._member_indices[start:stop]

    def _convert_rows(
        self, rows: pa.Table, matches: NDArray[np.uint8], member_pattern: str
    ) -> dict[str, NDArray[np.generic]]:
        is_count, is_error = (rows[name].is_valid().to_numpy() for name in ("count", "error"))
        is_tombstone, days = ~is_count & ~is_error, compute_days(rows)
        has_no_hash = is_count & rows["content_hash"].is_null().to_numpy() & (days != UNDATED)
        self.version_1_days.update(np.unique(days[has_no_hash]).tolist())

        self.has_worker_crash |= ErrorCode.WORKER_CRASHED in pc.unique(rows["error_code"]).to_pylist()

        container_hashes = np.zeros(len(rows), np.uint64)
        candidates = np.flatnonzero(pc.match_substring_regex(rows["uri"], "!/|#t=").to_numpy())
        containers = pc.extract_regex(rows["uri"].take(candidates), member_pattern).combine_chunks()
        is_member = containers.is_valid().to_numpy(zero_copy_only=False)
        container_uris = pc.binary_join_element_wise(*containers.drop_null().flatten(), "")
        container_hashes[candidates[is_member]] = hash_strings(container_uris.to_pylist())

        weights = rows["weights_hash"].combine_chunks().dictionary_encode()
        model_ids = [self._model_ids.setdefault(name, len(self._model_ids)) for name in weights.dictionary.to_pylist()]
        is_retryable = pc.is_in(rows["error_code"], pa.array([code.value for code in RETRYABLE_ERROR_CODES])).to_numpy()
        return {
            "uri_hash": hash_strings(rows["uri"].to_pylist()),
            "version_hash": hash_strings(rows["version"].to_pylist()),
            "container_hash": container_hashes,
            "scored_at": rows["scored_at"].cast(pa.int64()).to_numpy(),
            "day": days,
            "model_id": np.array(model_ids, np.int32)[weights.indices.to_numpy()],
            "status": np.select(
                [is_tombstone | (matches & RowMatch.SAME_SETTINGS == 0), is_retryable, is_error],
                [RowStatus.NEW, RowStatus.RETRYABLE_ERROR, RowStatus.PERMANENT_ERROR],
                RowStatus.COMPLETE,
            ),
            "flags": matches | is_count * np.uint8(_IS_COUNT) | is_error * np.uint8(_IS_ERROR),
        }
