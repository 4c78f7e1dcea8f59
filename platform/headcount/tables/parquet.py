"""Reading and writing one Parquet part, whose metadata records the table's format and version."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from headcount import storage
from headcount.errors import FormatError
from headcount.schemas.tables import TableFormat
from headcount.schemas.validation import validate_format_version
from headcount.storage import FileInfo

_MAX_PARTS_PER_MERGE = 1000
_ROW_GROUP_SIZE = 8192  # The unit that a filter on a sorted column skips.


class CorruptPartError(FormatError):
    """A part is truncated, or fails a checksum."""


def encode_part(
    table_format: TableFormat, rows: list[dict[str, Any]] | pa.Table, extra_metadata: dict[str, Any] | None = None
) -> bytes:
    """Serialize `rows`. `extra_metadata` is added to the JSON under the Parquet metadata key "headcount"."""
    metadata = {"format": table_format.name, "format_version": table_format.version, **(extra_metadata or {})}
    table = pa.Table.from_pylist(rows, table_format.schema) if isinstance(rows, list) else rows
    # On long float lists, dictionary encoding and statistics cost much CPU time and save no space.
    scalar_columns = [field.name for field in table_format.schema if not pa.types.is_list(field.type)]
    buffer = io.BytesIO()
    pq.write_table(
        table.replace_schema_metadata({"headcount": json.dumps(metadata)}),
        buffer,
        row_group_size=_ROW_GROUP_SIZE,
        compression="lz4",
        use_dictionary=[*scalar_columns, "zones.list.element.name", "flags.list.element"],
        write_statistics=scalar_columns,
        write_page_checksum=True,
    )
    return buffer.getvalue()


def write_part(
    uri: str,
    table_format: TableFormat,
    rows: list[dict[str, Any]] | pa.Table,
    extra_metadata: dict[str, Any] | None = None,
) -> None:
    """Write `rows` atomically."""
    storage.write_bytes(uri, encode_part(table_format, rows, extra_metadata))


def read_part(
    uri: str, table_format: TableFormat, columns: Sequence[str] | None = None, *, single_request: bool = False
) -> pa.Table:
    """Read `columns` of a part. A nullable column that the part lacks is filled with nulls.

    `single_request` fetches the entire file at once instead of by ranges, which is faster for small parts.
    """
    with (
        nullcontext(pa.BufferReader(storage.read_bytes(uri))) if single_request else storage.open_file(uri) as stream,
        open_parquet(uri, stream, table_format) as parquet_file,
    ):
        return read_row_groups(uri, parquet_file, table_format, columns, range(parquet_file.num_row_groups))


def read_row_groups(
    uri: str,
    parquet_file: pq.ParquetFile,
    table_format: TableFormat,
    columns: Sequence[str] | None,
    indices: Sequence[int],
) -> pa.Table:
    """Read `columns` of the row groups at `indices`, with the types of `table_format`."""
    schema = pa.schema([table_format.schema.field(name) for name in columns or table_format.schema.names])
    table = parquet_file.read_row_groups(indices, schema.names, use_threads=False)
    arrays, stored_names = [], set(table.column_names)
    for field in schema:
        if field.name in stored_names:
            arrays.append(table[field.name])
        elif field.nullable:
            arrays.append(pa.nulls(len(table), field.type))
        else:
            raise CorruptPartError(f"{uri} is corrupt: the required column {field.name} is missing")
    return pa.Table.from_arrays(arrays, schema=schema)


@contextmanager
def open_parquet(uri: str, stream: BinaryIO, table_format: TableFormat) -> Iterator[pq.ParquetFile]:
    """Validate the part's format and version. Arrow's errors inside the block are raised as `CorruptPartError`."""
    try:
        with pq.ParquetFile(stream, pre_buffer=uri.startswith("s3://"), page_checksum_verification=True) as file:
            metadata = json.loads((file.metadata.metadata or {}).get(b"headcount", b"{}"))
            if metadata.get("format") != table_format.name:
                raise FormatError(f"{uri} is not part of a {table_format.name}")
            validate_format_version(uri, table_format.name, metadata.get("format_version"), table_format.version)
            yield file
    except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        # Arrow raises OSError without errno for invalid content.
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise CorruptPartError(f"{uri} is corrupt: {' '.join(str(error).split()):.150}") from None


def list_parts(directory: str) -> list[FileInfo]:
    """List the Parquet files in `directory`, and none in its subdirectories."""
    files = storage.list_files(directory)
    return [file for file in files if file.uri.endswith(".parquet") and "/" not in file.uri[len(directory) + 1 :]]


def group_parts_for_merge(parts: list[FileInfo], small_part_bytes: int, min_part_count: int) -> list[list[FileInfo]]:
    """Group the parts below `small_part_bytes` into batches of at least two.

    Return no batches if there are fewer than `min_part_count` such parts.
    """
    small_parts = [part for part in parts if part.size < small_part_bytes]
    if len(small_parts) < min_part_count:
        return []
    return [batch for batch in batch_parts(small_parts, 4 * small_part_bytes) if len(batch) > 1]


def batch_parts(parts: Sequence[FileInfo], batch_bytes: int) -> Iterator[list[FileInfo]]:
    """Yield consecutive `parts` in batches of about `batch_bytes`."""
    batch, size_bytes = [], 0
    for part in parts:
        batch.append(part)
        size_bytes += part.size
        if size_bytes >= batch_bytes or len(batch) >= _MAX_PARTS_PER_MERGE:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
