"""A worker's lookups in a count table: the earlier rows of its files, and other copies of its frames."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from math import isclose

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headcount.tables.count_identity import select_current_rows
from headcount.tables.count_parts import to_day
from headcount.tables.count_reader import RowReader
from headcount.tables.count_revisions import REVISION_COLUMNS, Row, build_tombstone, revise_rows

_MAX_CACHED_DAYS = 4
_MAX_COUNT_DRIFT = 0.05  # Relative, between two devices that count one image with the same weights and settings.


def read_previous_rows(
    directory: str, days: Sequence[int], uris: Sequence[str], *, with_members: bool = False
) -> dict[str, list[Row]]:
    """Return the counts and errors of `uris` on `days`, by URI. With `with_members`, `uris` is one container."""
    rows_by_uri: dict[str, list[Row]] = defaultdict(list)
    if not days:
        return rows_by_uri
    condition = pc.field("uri").isin(uris)
    if with_members:
        condition |= pc.starts_with(pc.field("uri"), f"{uris[0]}!/") | pc.starts_with(pc.field("uri"), f"{uris[0]}#t=")
    condition &= pc.field("count").is_valid() | pc.field("error").is_valid()
    reader = RowReader(directory, REVISION_COLUMNS, lambda rows: rows.filter(condition))
    for row in reader.read_days([range(day, day + 1) for day in days]).to_pylist():
        rows_by_uri[row["uri"]].append(row)
    return rows_by_uri


def strip_modification_time(version: str) -> str:
    """Return the part of a file's version that survives a move: its size on a disk, or its ETag on S3."""
    return re.sub(r"-\d{13,}$", "", version)


class StoredFrames:
    """Finds stored counts by capture time. `version_1_days` are the days that have counts with no content hash."""

    def __init__(self, directory: str, version_1_days: Collection[int]) -> None:
        self._directory, self.version_1_days = directory, version_1_days
        self._read_day = lru_cache(_MAX_CACHED_DAYS)(self._read_uncached_day)

    def find_counts(self, captured_at: datetime, content_hash: str | None) -> list[Row]:
        """Return the counts of this time and content that no newer row of their own URI supersedes."""
        times, rows = self._read_day(to_day(captured_at))
        time = pa.scalar(captured_at, rows.field("captured_at").type).value
        start, stop = times.searchsorted(time, "left"), times.searchsorted(time, "right")
        if start == stop:
            return []
        hashes = rows["content_hash"][start:stop]
        mask = hashes.is_null() if content_hash is None else pc.equal(hashes, content_hash)
        return list(rows[start:stop].filter(mask).to_pylist())

    def find_version_1_copies(self, row: Row, file_identities: Collection[str]) -> list[Row]:
        """Return the version 1 counts under other URIs that are the frame of `row`, which may have no count yet.

        `file_identities` are the new file's size and MD5.
        """
        if to_day(row["captured_at"]) not in self.version_1_days:
            return []
        stored_rows = self.find_counts(row["captured_at"], None)
        return [stored for stored in stored_rows if _is_version_1_copy(stored, row, file_identities)]

    def revise_rows(
        self,
        row: Row,
        previous_rows: Sequence[Row],
        file_identities: Collection[str],
        is_renamed: Callable[[Row], bool],
    ) -> list[Row]:
        """Extend `count_revisions.revise_rows` with the tombstones for the frame's rows under other URIs.

        `is_renamed` returns True for a stored count whose camera has been replaced by the camera of `row`.
        """
        rows = revise_rows(row, previous_rows)
        if row["count"] is None:
            return rows
        row = rows[0]
        for tombstone in rows[1:]:
            if not tombstone["content_hash"] or not tombstone["captured_at"]:
                continue
            # The frame's time or camera has changed. Its moved or deleted copies would keep the old one.
            for copy in self.find_counts(tombstone["captured_at"], tombstone["content_hash"]):
                is_outdated = copy["camera"] == tombstone["camera"] and is_renamed(copy)
                # With the new settings, it is another frame of a frozen camera, which has just moved to this time.
                if copy["captured_at"] != row["captured_at"] and copy["settings_hash"] != row["settings_hash"]:
                    is_outdated |= copy["camera"] in (None, row["camera"])
                if is_outdated and copy["uri"] != row["uri"]:
                    # It must be older than a recount of the copy by another task.
                    rows.append(build_tombstone(copy, row) | {"scored_at": copy["scored_at"] + datetime.resolution})
        for copy in self.find_version_1_copies(row, file_identities):
            rows.append(build_tombstone(copy | {"content_hash": row["content_hash"]}, row))
        return rows

    @cached_property
    def _reader(self) -> RowReader:
        return RowReader(self._directory, REVISION_COLUMNS)

    def _read_uncached_day(self, day: int) -> tuple[NDArray[np.int64], pa.Table]:
        rows = select_current_rows(self._reader.read_days([range(day, day + 1)]), keep_copies=True)
        rows = rows.filter(rows["count"].is_valid()).sort_by("captured_at").combine_chunks()
        return rows["captured_at"].cast(pa.int64()).to_numpy(), rows


def _is_version_1_copy(stored: Row, row: Row, file_identities: Collection[str]) -> bool:
    """Apply the rule in docs/formats.md to two rows with the same capture time."""
    cameras = {stored["camera"], row["camera"]}
    if stored["uri"] == row["uri"] or len(cameras - {None}) > 1:
        return False
    identity = strip_modification_time(stored["version"])
    has_same_identity = identity in file_identities
    is_etag = identity == stored["version"]
    if "count" not in row or (has_same_identity and is_etag):
        return has_same_identity
    # Synchronized cameras write files of the same name, and in an uncompressed format also of the same size.
    has_same_name = stored["uri"].rpartition("/")[2] == row["uri"].rpartition("/")[2]
    has_same_count = False
    if stored["weights_hash"] == row["weights_hash"]:
        has_same_count = isclose(stored["count"], row["count"])
        is_close = isclose(stored["count"], row["count"], rel_tol=_MAX_COUNT_DRIFT, abs_tol=_MAX_COUNT_DRIFT)
        if None in cameras and not is_close and stored["settings_hash"] == row["settings_hash"]:
            return False
    return bool(has_same_identity + has_same_name + has_same_count + (None not in cameras) >= 2)
