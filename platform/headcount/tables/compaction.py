"""Lock-free compaction of a count table, safe with concurrent readers, writers and compactions, and under SIGKILL.

Merged parts have unique names, and are committed before their inputs are removed, so every row is always in at least
one part. A kill or a race can duplicate a row. That changes no current row, and a later merge removes the duplicate.
"""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from headcount import storage
from headcount.errors import NotFoundError
from headcount.storage import FileInfo
from headcount.storage.prefetch import prefetch_map
from headcount.tables.count_identity import encode_column, mask_group_minima
from headcount.tables.count_parts import (
    CountPart,
    list_count_parts,
    read_count_part,
    split_by_day,
    to_date,
    write_count_part,
)
from headcount.tables.parquet import batch_parts

SMALL_PART_BYTES = 2**22
MIN_PART_COUNT = 32
_MIN_DAY_BYTES = 2**18  # Days below this size share a part with the rest of their month.
_MAX_CONCURRENT_REQUESTS = 16
_REQUEST_PREFIX = "_compaction-"
_MIXED = "mixed"
_DUPLICATE_KEY_COLUMNS = (
    "uri",
    "version",
    "weights_hash",
    "settings_hash",
    "captured_at",
    "camera",
    "content_hash",
    "count",
    "error",
    "error_code",
)


def compact_table(
    directory: str,
    min_part_count: int | None = None,
    merge_batches: Callable[[list[list[FileInfo]]], object] | None = None,
) -> None:
    """Merge the small parts of each day or month, if there are `min_part_count` of them or a request is pending.

    `merge_batches` must call `merge_parts` on each batch. By default that happens in this process.
    """
    with ThreadPoolExecutor(1) as pool:
        requests = pool.submit(storage.list_files, directory, _REQUEST_PREFIX)
        batches = _plan_batches(list_count_parts(directory))
    request_uris = [file.uri for file in requests.result()]
    if batches and (request_uris or sum(map(len, batches)) >= (min_part_count or MIN_PART_COUNT)):
        request_uris.append(request_compaction(directory))  # If this process is killed, the next one resumes.
        if merge_batches:
            merge_batches(batches)
        else:
            for batch in batches:
                merge_parts(directory, batch)
    storage.remove_files(request_uris)


def request_compaction(directory: str) -> str:
    """Make the next compaction run for any number of parts. Return the URI of the request's marker."""
    storage.write_bytes(uri := f"{directory}/{_REQUEST_PREFIX}{uuid.uuid4().hex[:12]}", b"")
    return uri


def merge_parts(directory: str, files: Sequence[FileInfo]) -> None:
    parts = [CountPart.from_file(file) for file in files]
    try:
        rows = _drop_duplicates(pa.concat_tables(prefetch_map(read_count_part, parts, _MAX_CONCURRENT_REQUESTS)))
    except NotFoundError:  # A concurrent compaction is merging these parts.
        return
    tables = split_by_day(rows) if len(rows) and _get_partition(parts[0]) == _MIXED else [rows]
    list(prefetch_map(partial(write_count_part, directory, is_merged=True), tables))
    storage.remove_files(file.uri for file in files)


def _plan_batches(parts: Sequence[CountPart]) -> list[list[FileInfo]]:
    parts = [part for part in parts if not part.is_version_1]
    day_bytes: Counter[range] = Counter()
    for part in parts:
        day_bytes[part.days] += part.file.size
    files_by_partition = defaultdict(list)
    for part in parts:
        partition = _get_partition(part)
        if partition != _MIXED and len(part.days) == 1 and day_bytes[part.days] >= _MIN_DAY_BYTES:
            partition = part.days
        if partition == _MIXED or part.file.size < SMALL_PART_BYTES:
            files_by_partition[partition].append(part.file)
    return [
        batch
        for partition, files in files_by_partition.items()
        for batch in batch_parts(files, 4 * SMALL_PART_BYTES)
        if len(batch) > 1 or partition == _MIXED
    ]


def _get_partition(part: CountPart) -> Hashable:
    """Return the part's year and month, None if no row has a capture time, or `_MIXED` if it must be split."""
    if not part.days:
        return None
    first_month, last_month = (to_date(day).timetuple()[:2] for day in (part.days[0], part.days[-1]))
    return _MIXED if part.has_undated_rows or first_month != last_month else first_month


def _drop_duplicates(rows: pa.Table) -> pa.Table:
    """Keep the newest of the rows that record the same result, as after a retried task or a killed compaction."""
    keys = [encode_column(rows[name]) for name in _DUPLICATE_KEY_COLUMNS]
    ranks = -rows["scored_at"].cast(pa.int64()).to_numpy()
    return rows.filter(mask_group_minima(np.ones(len(rows), bool), ranks, *keys))
