"""The crossings table: an append-only log of Parquet parts, in which each video's rows are committed together."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headcount import storage
from headcount.errors import FormatError, NotFoundError
from headcount.schemas.crossing_table import CROSSING_TABLE, INTERVAL_SECONDS
from headcount.storage import FileInfo
from headcount.storage.prefetch import prefetch_map
from headcount.tables.compaction import MIN_PART_COUNT, SMALL_PART_BYTES
from headcount.tables.count_identity import Codes, Mask, encode_column, find_group_argmin, mask_group_minima
from headcount.tables.parquet import group_parts_for_merge, read_part, write_part

Row = dict[str, Any]
SUBDIRECTORY = "_crossings"  # The crossings table's directory inside a count table.
_PART_PREFIX = "crossings-"
# A merged part sorts after the parts that it replaces, so a concurrent S3 listing cannot miss both it and them.
_MERGED_PART_PREFIX = "crossings-merged-"
_COVERAGE_TOLERANCE_SECONDS = 1  # File names give capture times to the second.
_MAX_CLOCK_ERROR_SECONDS = 3  # Consecutive recordings may appear to overlap by this much.
_MAX_CONCURRENT_REQUESTS = 16
_MAX_PREFETCH_BYTES = 2**23


def find_crossing_table(uri: str) -> str | None:
    """Return `uri` if it is a crossings table, or the crossings table inside the count table `uri`, or None."""
    return next((directory for directory in (uri, f"{uri}/{SUBDIRECTORY}") if _list_parts(directory)), None)


def resolve_output_directory(uri: str) -> str:
    """Return the directory to append to: `uri`, or its subdirectory if it is a count table. Refuse other content."""
    is_count_table = storage.list_files(uri, "counts-") or storage.list_files(uri, f"{SUBDIRECTORY}/")
    directory = f"{uri}/{SUBDIRECTORY}" if is_count_table else uri
    storage.validate_output_directory(directory, rf"{_PART_PREFIX}[\w-]+\.parquet|_.*", CROSSING_TABLE.name)
    return directory


def append_crossing_rows(directory: str, rows: list[Row] | pa.Table, prefix: str = _PART_PREFIX) -> None:
    """Commit `rows` atomically as a new part. Repeating a commit changes no current row."""
    name = f"{prefix}{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:12]}.parquet"
    write_part(f"{directory}/{name}", CROSSING_TABLE, rows)


def iter_stored_rows(directory: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """Yield every row at least once, even during a concurrent compaction.

    A part is removed only after a merged part contains its rows. The read is therefore complete once a further
    listing shows no unread merged part.
    """
    parts, visited_uris = _list_parts(directory), set[str]()
    while parts:
        visited_uris.update(part.uri for part in parts)
        tables = prefetch_map(
            partial(_read_existing_part, columns),
            parts,
            _MAX_CONCURRENT_REQUESTS,
            max_bytes=_MAX_PREFETCH_BYTES,
            get_size=attrgetter("size"),
        )
        yield from (table for table in tables if table is not None)
        parts = [part for part in _list_parts(directory, _MERGED_PART_PREFIX) if part.uri not in visited_uris]


def compact_crossing_table(directory: str, min_part_count: int = MIN_PART_COUNT) -> None:
    """Merge the small parts without a lock. A kill or a race can duplicate rows, which changes no current row."""
    with suppress(NotFoundError):  # A concurrent compaction removed a part, and will complete the work.
        for batch in group_parts_for_merge(_list_parts(directory), SMALL_PART_BYTES, min_part_count):
            uris = [part.uri for part in batch]
            read_rows = partial(read_part, table_format=CROSSING_TABLE, single_request=True)
            rows = pa.concat_tables(prefetch_map(read_rows, uris, _MAX_CONCURRENT_REQUESTS))
            keys = _encode_columns(rows, "uri", "line", "captured_at", "video_seconds", "scored_at")
            is_unique = mask_group_minima(np.ones(len(rows), bool), np.zeros(len(rows), np.int64), *keys)
            append_crossing_rows(directory, rows.filter(is_unique), _MERGED_PART_PREFIX)
            storage.remove_files(uris)


def read_crossings(
    uri: str,
    cameras: Collection[str] | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    models: Collection[str] | None = None,
) -> pa.Table:
    """Return the current rows of the crossings table at `uri`, or inside the count table at `uri`, without errors.

    Rows are sorted by camera, time and line. `start` and `end` select by `captured_at`, and omit rows without one.
    `models` has values of `model` or of `weights_hash`.
    """
    if (directory := find_crossing_table(uri)) is None:
        if not storage.is_directory(uri) and not storage.stat(uri):
            raise NotFoundError(f"cannot read {uri}: no such file or directory")
        raise FormatError(f"{uri} is not a crossings table, and does not contain one")
    is_candidate, is_selected = pc.field("entries").is_valid(), pc.scalar(True)
    if models is not None:
        values = pa.array(models, pa.string())
        is_candidate &= pc.field("model").isin(values) | pc.field("weights_hash").isin(values)
    if cameras is not None:
        is_selected &= pc.field("camera").isin(pa.array(cameras, pa.string()))
    if start is not None:
        is_selected &= pc.field("captured_at") >= start.astimezone(UTC)
    if end is not None:
        is_selected &= pc.field("captured_at") < end.astimezone(UTC)
    tables, runs = [], []
    for table in iter_stored_rows(directory):
        table = table.filter(is_candidate)
        runs.append(table.group_by(["uri", "version", "scored_at"]).aggregate([]))
        tables.append(table.filter(is_selected))
    rows = _select_current_rows(pa.concat_tables(tables), pa.concat_tables(runs))
    return rows.sort_by([(name, "ascending") for name in ("camera", "captured_at", "uri", "video_seconds", "line")])


def _select_current_rows(rows: pa.Table, runs: pa.Table) -> pa.Table:
    """Apply the rules of docs/crossings.md. `runs` lists every count of a file, including the unselected ones."""
    # A recount replaces all of a file's rows, even if its camera, lines or capture time have changed.
    counts = pa.concat_tables([runs, rows.select(runs.column_names)])
    ranks = -counts["scored_at"].cast(pa.int64()).to_numpy()
    first_indices = find_group_argmin(np.ones(len(counts), bool), ranks, *_encode_columns(counts, "uri", "version"))
    is_live = rows["version"].is_null().to_numpy()
    is_current, ranks = is_live | (ranks[first_indices] == ranks)[len(runs) :], ranks[len(runs) :]

    # An interval that a copied, grown or shortened file repeats: the longest observation, then the newest.
    is_dated = rows["captured_at"].is_valid().to_numpy()
    times = rows["captured_at"].cast(pa.int64()).fill_null(0).to_numpy()
    interval_indices = times // (INTERVAL_SECONDS * 10**6)
    lines, cameras, contents, uris, offsets = _encode_columns(
        rows, "line", "camera", "content_hash", "uri", "video_seconds"
    )
    order = np.lexsort((ranks, -rows["duration_seconds"].to_numpy().round(3)))
    starts = np.where(is_live, interval_indices, np.where(is_dated, times, offsets))
    is_current = mask_group_minima(
        is_current, np.argsort(order), lines, cameras, contents, starts, np.where(is_dated, -1, uris)
    )
    # An interval of a file that was overwritten with other content, as by transcoding: the newest.
    is_current = mask_group_minima(is_current, ranks, uris, lines, np.where(is_dated, cameras, -1), is_dated, starts)
    is_current &= ~_find_overlapped(rows, is_current & is_dated & ~is_live, order, lines, cameras, interval_indices)
    # An interval that was both recorded and counted live: the recordings, unless they cover less of it.
    is_compared = is_current & is_dated
    groups = find_group_argmin(is_compared, is_live, lines, cameras, interval_indices)[is_compared]
    durations, is_live = rows["duration_seconds"].to_numpy()[is_compared], is_live[is_compared]
    live_seconds, recorded_seconds = (np.bincount(groups, durations * mask)[groups] for mask in (is_live, ~is_live))
    is_recorded = (recorded_seconds > 0) & (recorded_seconds >= live_seconds - _COVERAGE_TOLERANCE_SECONDS)
    is_current[is_compared] = np.where(is_live, ~is_recorded, is_recorded | (live_seconds == 0))
    return rows.filter(is_current)


def _find_overlapped(rows: pa.Table, mask: Mask, order: Codes, *keys: Codes) -> Mask:
    """Find the rows of `mask` whose time is mostly covered by another recording's row with the same `keys`.

    The first row in `order` is kept. A recording that starts on a whole minute may have a truncated time, which makes
    it appear to overlap the previous recording, so that overlap is ignored.
    """
    first_indices = find_group_argmin(mask, np.argsort(order), *keys)
    starts = rows["captured_at"].cast(pa.int64()).fill_null(0).to_numpy() / 10**6
    durations = rows["duration_seconds"].to_numpy()
    ends, file_starts = starts + durations, starts - rows["video_seconds"].fill_null(0).to_numpy()
    overlaps = np.minimum(ends, ends[first_indices]) - np.maximum(starts, starts[first_indices])
    has_exact_time = np.maximum(file_starts, file_starts[first_indices]).round(2) % 60 > 0
    is_overlapped = (overlaps > np.maximum(durations / 2, _MAX_CLOCK_ERROR_SECONDS)) & has_exact_time
    return np.asarray(mask & is_overlapped & (first_indices != np.arange(len(mask))))


def _encode_columns(rows: pa.Table, *names: str) -> list[Codes]:
    return [encode_column(rows[name]) for name in names]


def _list_parts(directory: str, prefix: str = _PART_PREFIX) -> list[FileInfo]:
    return [file for file in storage.list_files(directory, prefix) if file.uri.endswith(".parquet")]


def _read_existing_part(columns: Sequence[str] | None, part: FileInfo) -> pa.Table | None:
    try:
        return read_part(part.uri, CROSSING_TABLE, columns, single_request=True)
    except NotFoundError:
        return None
