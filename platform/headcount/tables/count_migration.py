"""Converting the parts of a version 1 count table: in memory for a reader, and in storage for a writer.

The migration writes the version 2 parts, then a marker that lists the version 1 parts, and then removes those. A kill
at any point changes no current row, and the next writer completes the migration.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from headcount import storage
from headcount.errors import ErrorCode, NotFoundError
from headcount.schemas.tables import COUNT_TABLE
from headcount.storage.prefetch import prefetch_map
from headcount.tables import compaction
from headcount.tables.count_parts import CountPart, list_count_parts, read_count_part, split_by_day, write_count_part
from headcount.tables.count_revisions import Row, revise_rows
from headcount.tables.parquet import batch_parts

logger = logging.getLogger(__name__)

_MARKER_NAME = "_migration.json"
_BATCH_BYTES = 2**23
# Version 1 has no `error_code`, and its messages can no longer change.
_CODES_BY_PREFIX = {"cannot read ": ErrorCode.STORAGE_ERROR, "cannot count ": ErrorCode.WORKER_CRASHED}


def hash_strings(texts: Sequence[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64, len(texts))


def find_migrated_uris(directory: str, parts: Sequence[CountPart]) -> set[str]:
    """Return the URIs of the version 1 parts whose rows are in version 2 parts, if `parts` has any of version 1."""
    if any(part.is_version_1 for part in parts):
        with suppress(NotFoundError):
            return {f"{directory}/{name}" for name in json.loads(storage.read_bytes(f"{directory}/{_MARKER_NAME}"))}
    return set()


def convert_parts(parts: Sequence[CountPart]) -> Iterator[pa.Table]:
    """Yield the version 2 rows of all of a table's version 1 `parts`."""
    revised_hashes = _find_revised_uris(parts)
    rows_by_uri: dict[str, list[Row]] = defaultdict(list)
    for batch in batch_parts([part.file for part in parts], _BATCH_BYTES):
        rows = pa.concat_tables(prefetch_map(read_count_part, map(CountPart, batch)))
        is_revised = np.isin(hash_strings(rows["uri"].to_pylist()), revised_hashes)
        for row in rows.filter(is_revised).to_pylist():
            rows_by_uri[row["uri"]].append(row)
        yield rows.filter(~is_revised)
    converted_rows = [row for rows in rows_by_uri.values() for row in _replay_history(rows)]
    yield pa.Table.from_pylist(converted_rows, COUNT_TABLE.schema)


def migrate_table(directory: str, parts: Sequence[CountPart]) -> None:
    """Replace the version 1 parts among `parts`, which are all of the table's."""
    if not (old_uris := [part.file.uri for part in parts if part.is_version_1]):
        return
    logger.info("Migrating %s to format version %d", directory, COUNT_TABLE.version)
    compaction.request_compaction(directory)  # It removes the rows that a killed migration wrote twice.
    pending_uris = set(old_uris) - find_migrated_uris(directory, parts)
    try:
        for rows in convert_parts([part for part in parts if part.file.uri in pending_uris]):
            list(prefetch_map(partial(write_count_part, directory), split_by_day(rows)))
    except NotFoundError:
        if not storage.stat(f"{directory}/{_MARKER_NAME}"):
            raise
        return  # A concurrent migration has written every row, and is removing the parts.
    if all(part.is_version_1 for part in list_count_parts(directory)):
        write_count_part(directory, COUNT_TABLE.schema.empty_table())
    storage.write_bytes(
        f"{directory}/{_MARKER_NAME}", json.dumps([uri.rpartition("/")[2] for uri in old_uris]).encode()
    )
    storage.remove_files(old_uris)


def _find_revised_uris(parts: Sequence[CountPart]) -> NDArray[np.uint64]:
    """Return the hashes of the URIs that have a row with no count, or rows with different times or cameras."""
    read_keys = partial(read_count_part, columns=["uri", "captured_at", "camera", "count"])
    uri_arrays, location_arrays, revised_arrays = ([np.zeros(0, np.uint64)] for _ in range(3))
    for rows in prefetch_map(read_keys, parts, 4):
        uri_arrays.append(hash_strings(rows["uri"].to_pylist()))
        times = rows["captured_at"].cast(pa.int64()).fill_null(-1).to_numpy().view(np.uint64)
        location_arrays.append(hash_strings(rows["camera"].fill_null("").to_pylist()) ^ times)
        revised_arrays.append(uri_arrays[-1][pc.is_null(rows["count"]).to_numpy()])
    uri_hashes = np.concatenate(uri_arrays)
    order = np.argsort(uri_hashes)
    uri_hashes, locations = uri_hashes[order], np.concatenate(location_arrays)[order]
    has_moved = (uri_hashes[1:] == uri_hashes[:-1]) & (locations[1:] != locations[:-1])
    return np.unique(np.concatenate([uri_hashes[1:][has_moved], *revised_arrays]))


def _replay_history(rows: list[Row]) -> Iterator[Row]:
    """Yield what version 2 would have written for one URI's rows. A version 1 tombstone clears only errors."""
    recent_rows: dict[tuple[str, bool], Row] = {}  # By weights: the newest count, and the newest error.
    for row in sorted(rows, key=itemgetter("scored_at")):
        if row["error"] is not None and row["error_code"] is None:
            codes = (code for prefix, code in _CODES_BY_PREFIX.items() if row["error"].startswith(prefix))
            row["error_code"] = next(codes, ErrorCode.INVALID_IMAGE).value
        revised_rows = revise_rows(row, list(recent_rows.values()))
        yield from revised_rows
        if row["count"] is not None or row["error"] is not None:
            recent_rows[row["weights_hash"], row["count"] is None] = revised_rows[0]
