"""Reading a count table, of either format version, while other processes write and compact it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headcount import storage
from headcount.errors import FormatError, NotFoundError, SettingsError
from headcount.schemas.tables import COUNT_TABLE
from headcount.schemas.validation import format_unknown_name_error
from headcount.storage.prefetch import prefetch_map
from headcount.tables import count_migration
from headcount.tables.count_identity import IDENTITY_COLUMNS, select_current_rows
from headcount.tables.count_parts import (
    UNDATED,
    CountPart,
    compute_days,
    list_count_parts,
    read_count_part,
    split_by_day,
    to_date,
    to_day,
)
from headcount.tables.parquet import list_parts, read_part

ALL_DAYS = range(-UNDATED, UNDATED + 1)
_CHUNK_BYTES = 2**23
_MAX_PREFETCH_PARTS = 16
_MAX_PREFETCH_BYTES = 2**24
_MAX_READ_ATTEMPTS = 20
_ORIGINAL_URI = "original_uri"


@dataclass(frozen=True)
class Selection:
    """A filter on rows. `start` is inclusive and `end` is exclusive; either excludes rows with no capture time."""

    cameras: Collection[str] | None = None
    start: datetime | None = None
    end: datetime | None = None
    models: Collection[str] | None = None  # Values of `model` or of `weights_hash`.

    def get_days(self) -> range:
        if self.start is None and self.end is None:
            return ALL_DAYS
        first_day = to_day(self.start) if self.start else ALL_DAYS.start
        return range(first_day, to_day(self.end - timedelta(microseconds=1)) + 1 if self.end else UNDATED)

    def filter_rows(self, rows: pa.Table) -> pa.Table:
        time_type = COUNT_TABLE.schema.field("captured_at").type
        if self.cameras is not None:
            rows = rows.filter(pc.is_in(rows["camera"], pa.array(self.cameras, pa.string())))
        if self.start:
            rows = rows.filter(pc.greater_equal(rows["captured_at"], pa.scalar(self.start, time_type)))
        if self.end:
            rows = rows.filter(pc.less(rows["captured_at"], pa.scalar(self.end, time_type)))
        if self.models is not None:
            models = pa.array(self.models, pa.string())
            rows = rows.filter(pc.or_(pc.is_in(rows["model"], models), pc.is_in(rows["weights_hash"], models)))
        return rows


ALL_ROWS = Selection()


def iter_counts(
    directory: str, columns: Sequence[str] | None = None, selection: Selection = ALL_ROWS
) -> Iterator[pa.Table]:
    """Yield the current rows in chunks of whole UTC days, in ascending order, and then those with no capture time.

    There is at least one chunk. `columns` may include `original_uri`, the URI under which a frame was first counted.
    """
    columns = list(columns or COUNT_TABLE.schema.names)
    if unknown_columns := set(columns) - {*COUNT_TABLE.schema.names, _ORIGINAL_URI}:
        raise SettingsError(format_unknown_name_error("column", min(unknown_columns), COUNT_TABLE.schema.names))
    required_columns = {*columns, *IDENTITY_COLUMNS, *(() if selection.models is None else ("model", "weights_hash"))}
    stored_columns = [name for name in COUNT_TABLE.schema.names if name in required_columns]
    reader = RowReader(directory, stored_columns, selection.filter_rows, selection.cameras)
    if not reader.parts:
        raise_missing_table(directory)
    select_rows = partial(select_current_rows, with_original_uri=_ORIGINAL_URI in columns)
    for days in _split_days(reader.list_day_sizes(), selection.get_days()):
        yield select_rows(reader.read_days([days])).select(columns)  # No variable keeps the chunk alive.
        reader.release_days(days)


def read_current_rows(
    directory: str, columns: Sequence[str] | None = None, selection: Selection = ALL_ROWS
) -> pa.Table:
    """Return the chunks of `iter_counts` as one table."""
    return pa.concat_tables(iter_counts(directory, columns, selection))


def get_time_range(directory: str) -> tuple[date, date] | None:
    """Return the first and the last UTC day that have rows, or None if no row has a capture time."""
    reader = RowReader(directory, ["captured_at"])
    days = {day for part in reader.parts for day in (*part.days[:1], *part.days[-1:])}
    days |= {day for day, _ in reader.list_day_sizes()} - {UNDATED}
    return (to_date(min(days)), to_date(max(days))) if days else None


def scan_rows(directory: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """Yield every stored row at least once, including superseded rows and tombstones, a part at a time."""
    visited_uris: set[str] = set()
    is_complete = False
    while not is_complete:
        is_complete = True
        parts = [part for part in _list_all_parts(directory) if part.file.uri not in visited_uris]
        new_parts = [part for part in parts if not part.is_version_1]
        for rows in _map_parts(partial(_read_part_if_exists, columns), new_parts):
            if rows is None:
                is_complete = False  # A compaction has moved its rows to a part that the next listing shows.
            else:
                yield rows
        try:
            for rows in _convert_old_parts(parts):
                yield rows.select(columns or rows.column_names)
        except NotFoundError:
            is_complete = False
        visited_uris.update(part.file.uri for part in parts)


class RowReader:
    """Reads the stored rows of ranges of days. `filter_rows` is applied to each part, which bounds memory."""

    def __init__(
        self,
        directory: str,
        columns: Sequence[str],
        filter_rows: Callable[[pa.Table], pa.Table] = lambda rows: rows,
        cameras: Collection[str] | None = None,
    ) -> None:
        self._directory, self._columns, self._filter_rows, self._cameras = directory, columns, filter_rows, cameras
        self.parts = _list_all_parts(directory)
        self._converted_days: list[tuple[int, pa.Buffer]] | None = None  # Version 1 rows by day, as compressed IPC.

    def list_day_sizes(self) -> list[tuple[int, int]]:
        """Return the first day and the size in bytes of each dated part, and of each day's version 1 rows."""
        old_sizes = [(day, buffer.size) for day, buffer in self._call_with_retries(self._get_converted_days)]
        return old_sizes + [(part.days.start, part.file.size) for part in self.parts if part.days]

    def read_days(self, day_ranges: Sequence[range]) -> pa.Table:
        return self._call_with_retries(partial(self._read_listed_parts, day_ranges))

    def release_days(self, days: range) -> None:
        """Free the converted version 1 rows of `days`, which must not be read again."""
        if self._converted_days:
            self._converted_days = [(day, buffer) for day, buffer in self._converted_days if day not in days]

    def _call_with_retries[Result](self, function: Callable[[], Result]) -> Result:
        for _ in range(_MAX_READ_ATTEMPTS):
            try:
                return function()
            except NotFoundError:  # A compaction or a migration has replaced a part.
                self.parts, self._converted_days = _list_all_parts(self._directory), None
        return function()

    def _get_converted_days(self) -> list[tuple[int, pa.Buffer]]:
        if self._converted_days is None:
            self._converted_days = [
                (int(compute_days(rows[:1])[0]), _compress_rows(rows))
                for table in _convert_old_parts(self.parts)
                for rows in split_by_day(self._filter_rows(table.select(self._columns)))
            ]
        return self._converted_days

    def _read_listed_parts(self, day_ranges: Sequence[range]) -> pa.Table:
        def filter_days(rows: pa.Table) -> pa.Table:
            days = compute_days(rows)
            mask = np.any([(days >= span.start) & (days <= span.stop - 1) for span in day_ranges], axis=0)
            return rows if mask.all() else rows.filter(mask)

        def read_filtered(part: CountPart) -> pa.Table:
            return filter_days(self._filter_rows(read_count_part(part, self._columns, self._cameras)))

        tables = [COUNT_TABLE.schema.empty_table().select(self._columns)]
        for day, buffer in self._get_converted_days():
            if any(day in days for days in day_ranges):
                tables.append(pa.ipc.open_stream(buffer).read_all())
        tables += _map_parts(read_filtered, [part for part in self.parts if any(map(part.overlaps_days, day_ranges))])
        return pa.concat_tables(tables)


def _compress_rows(rows: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def _list_all_parts(directory: str) -> list[CountPart]:
    """List the parts, except those of version 1 that have been migrated.

    One listing can pass a merged part before it is written, and its inputs after their removal, so there are two.
    The second one follows the read of the migration's marker, and therefore has the rows of the omitted parts.
    """
    parts = list_count_parts(directory)
    migrated_uris = count_migration.find_migrated_uris(directory, parts)
    parts_by_uri = {part.file.uri: part for part in (*parts, *list_count_parts(directory))}
    return [part for uri, part in parts_by_uri.items() if uri not in migrated_uris]


def _convert_old_parts(parts: Sequence[CountPart]) -> Iterator[pa.Table]:
    if old_parts := [part for part in parts if part.is_version_1]:
        yield from count_migration.convert_parts(old_parts)


def _map_parts[Result](function: Callable[[CountPart], Result], parts: Sequence[CountPart]) -> Iterator[Result]:
    return prefetch_map(
        function, parts, _MAX_PREFETCH_PARTS, max_bytes=_MAX_PREFETCH_BYTES, get_size=lambda part: part.file.size
    )


def _read_part_if_exists(columns: Sequence[str] | None, part: CountPart) -> pa.Table | None:
    try:
        return read_count_part(part, columns)
    except NotFoundError:
        return None


def _split_days(day_sizes: Sequence[tuple[int, int]], days: range) -> list[range]:
    """Split `days` into consecutive ranges whose parts have about `_CHUNK_BYTES`."""
    boundaries, size_bytes, previous_day = [days.start], 0, days.start
    for day, part_bytes in sorted(day_sizes):
        if day in days and day != UNDATED:
            if size_bytes >= _CHUNK_BYTES and day > previous_day:
                boundaries.append(day)
                size_bytes = 0
            size_bytes, previous_day = size_bytes + part_bytes, day
    if UNDATED in days:
        boundaries.append(UNDATED)
    return [range(start, stop) for start, stop in pairwise([*boundaries, days.stop])]


def raise_missing_table(directory: str) -> None:
    if not storage.is_directory(directory) and not storage.stat(directory):
        raise NotFoundError(f"cannot read {directory}: no such file or directory")
    for file in list_parts(directory)[:1]:
        read_part(file.uri, COUNT_TABLE, ["uri"])  # Its error names the part of another kind of table.
    raise FormatError(f"{directory} is not a count table: expected a directory of files named counts-*.parquet")
