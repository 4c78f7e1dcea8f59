"""The parts of a count table. A part's name gives its capture days and checksums, so a listing is the table's index.

Parts are immutable. A part is removed only after other parts contain its rows.
"""

import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime
from typing import BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh32_hexdigest

from headcount import storage
from headcount.schemas.tables import COUNT_TABLE
from headcount.storage import FileInfo
from headcount.tables.parquet import CorruptPartError, encode_part, open_parquet, read_row_groups

UNDATED = 2**31 - 1  # The day of the rows that have no capture time. Other days are counted from 1970-01-01, in UTC.
MICROSECONDS_PER_DAY = 86_400 * 10**6
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_NAME_PATTERN = re.compile(
    r"counts-(?:(?P<first>\d{8})-(?P<last>\d{8})-)?(?P<undated>undated-)?(?:merged-)?"
    r"\d{8}T\d{12}-[0-9a-f]{8}-(?P<file_checksum>[0-9a-f]{8})(?P<footer_checksum>[0-9a-f]{8})\.parquet"
)
_MAX_SINGLE_REQUEST_BYTES = 2**21


class CountPart(NamedTuple):
    file: FileInfo
    days: range = range(0)
    has_undated_rows: bool = False
    file_checksum: str | None = None  # None for a part of format version 1, whose name has no days either.
    footer_checksum: str | None = None

    @classmethod
    def from_file(cls, file: FileInfo) -> Self:
        if not (match := _NAME_PATTERN.fullmatch(file.uri.rpartition("/")[2])):
            return cls(file)
        days = range(0)
        if match["first"]:
            first_day, last_day = (to_day(date.fromisoformat(match[name])) for name in ("first", "last"))
            days = range(first_day, last_day + 1)
        return cls(file, days, bool(match["undated"]), match["file_checksum"], match["footer_checksum"])

    @property
    def is_version_1(self) -> bool:
        return self.file_checksum is None

    def overlaps_days(self, days: range) -> bool:
        has_dated_overlap = max(days.start, self.days.start) < min(days.stop, self.days.stop)
        return has_dated_overlap or (self.has_undated_rows and UNDATED in days)


def to_day(value: date | None) -> int:
    """Return the day of a date, of an aware datetime, or of a missing capture time."""
    if isinstance(value, datetime):
        value = value.astimezone(UTC)
    return UNDATED if value is None else value.toordinal() - _EPOCH_ORDINAL


def to_date(day: int) -> date:
    return date.fromordinal(day + _EPOCH_ORDINAL)


def compute_days(rows: pa.Table) -> NDArray[np.int32]:
    times = rows["captured_at"].cast(pa.int64())
    days = times.fill_null(0).to_numpy() // MICROSECONDS_PER_DAY
    return np.where(times.is_null().to_numpy(), UNDATED, days).astype(np.int32)


def list_count_parts(directory: str) -> list[CountPart]:
    files = storage.list_files(directory, "counts-")
    return [CountPart.from_file(file) for file in files if file.uri.endswith(".parquet")]


def write_count_part(directory: str, rows: pa.Table, *, is_merged: bool = False) -> None:
    """Commit `rows` atomically as one new part, sorted so that a camera's rows of a day are adjacent."""
    days = compute_days(rows)
    sort_keys = pa.table({"day": days, "camera": rows["camera"], "uri": rows["uri"]})
    data = encode_part(
        COUNT_TABLE, rows.take(pc.sort_indices(sort_keys, [(name, "ascending") for name in sort_keys.column_names]))
    )
    known_days = days[days != UNDATED]
    fields = []
    if len(known_days):
        fields = [to_date(int(day)).isoformat().replace("-", "") for day in (known_days.min(), known_days.max())]
    if len(known_days) < len(days) or not len(days):
        fields.append("undated")
    if is_merged:
        fields.append("merged")
    checksums = xxh32_hexdigest(data) + xxh32_hexdigest(_read_footer(pa.BufferReader(data), len(data)))
    fields += [f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}", uuid.uuid4().hex[:8], checksums]
    storage.write_bytes(f"{directory}/counts-{'-'.join(fields)}.parquet", data)


def split_by_day(rows: pa.Table) -> Iterator[pa.Table]:
    days = compute_days(rows)
    order = np.argsort(days, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(days[order])) + 1) if len(rows) else ():
        yield rows.take(indices)


def read_count_part(
    part: CountPart, columns: Sequence[str] | None = None, cameras: Collection[str] | None = None
) -> pa.Table:
    """Read and verify a part. With `cameras`, skip the row groups that have none of them; other rows may remain."""
    uri = part.file.uri
    is_partial = (columns is not None or cameras is not None) and part.file.size > _MAX_SINGLE_REQUEST_BYTES
    try:
        with _open_verified(part, is_partial) as stream, open_parquet(uri, stream, COUNT_TABLE) as parquet_file:
            metadata, indices = parquet_file.metadata, list(range(parquet_file.num_row_groups))
            if cameras is not None:
                column_index = parquet_file.schema.names.index("camera")
                statistics = [metadata.row_group(index).column(column_index).statistics for index in indices]
                indices = [
                    index
                    for index, bounds in enumerate(statistics)
                    if not (bounds and bounds.has_min_max) or any(bounds.min <= name <= bounds.max for name in cameras)
                ]
            return read_row_groups(uri, parquet_file, COUNT_TABLE, columns, indices)
    except CorruptPartError as error:
        raise CorruptPartError(f"{error}; run `headcount repair {uri.rpartition('/')[0]}`") from None


@contextmanager
def _open_verified(part: CountPart, is_partial: bool) -> Iterator[BinaryIO]:
    """Verify the entire file, or for a partial read its footer, which Parquet's page checksums do not cover."""
    uri = part.file.uri
    if not is_partial:
        data = storage.read_bytes(uri)
        _validate_checksum(uri, data, part.file_checksum)
        yield pa.BufferReader(data)
        return
    with storage.open_file(part.file) as stream:
        _validate_checksum(uri, _read_footer(stream, part.file.size), part.footer_checksum)
        yield stream


def _validate_checksum(uri: str, data: bytes, expected_checksum: str | None) -> None:
    if expected_checksum not in (None, xxh32_hexdigest(data)):
        raise CorruptPartError(f"{uri} is corrupt: it does not match the checksum in its name")


def _read_footer(stream: BinaryIO, size_bytes: int) -> bytes:
    stream.seek(size_bytes - 8)  # The footer's length, and the signature.
    stream.seek(max(0, size_bytes - 8 - int.from_bytes(stream.read(4), "little")))
    return stream.read()
