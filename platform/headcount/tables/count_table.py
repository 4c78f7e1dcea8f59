"""Writing to a count table, which is an append-only log of counts, errors and tombstones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import pyarrow as pa

from headcount import storage
from headcount.schemas.tables import COUNT_TABLE
from headcount.storage.prefetch import prefetch_map
from headcount.tables.count_migration import migrate_table
from headcount.tables.count_parts import list_count_parts, to_day, write_count_part
from headcount.tables.count_revisions import Row

_MAX_CONCURRENT_WRITES = 16


def validate_table_directory(directory: str) -> bool:
    """Check that `directory` is empty or a count table. Return True if it has a part."""
    files = storage.validate_output_directory(directory, r"counts-[\w-]+\.parquet|_.*", COUNT_TABLE.name)
    return any(file.uri.startswith(f"{directory}/counts-") for file in files)


def prepare_table(directory: str) -> None:
    """Create the table, or migrate it from version 1."""
    if parts := list_count_parts(directory):
        migrate_table(directory, parts)
    else:  # An empty part makes the table readable before the first commit.
        write_count_part(directory, COUNT_TABLE.schema.empty_table())


def append_row_groups(directory: str, row_groups: Iterable[Sequence[Row]]) -> None:
    """Commit each group, such as a count and its tombstones, atomically in the part for its first row's day."""
    rows_by_day: dict[int, list[Row]] = defaultdict(list)
    for rows in filter(None, row_groups):
        rows_by_day[to_day(rows[0].get("captured_at"))] += rows
    tables = (pa.Table.from_pylist(rows, COUNT_TABLE.schema) for rows in rows_by_day.values())
    list(prefetch_map(partial(write_count_part, directory), tables, _MAX_CONCURRENT_WRITES))
