"""In-place updates of a density table. The marker has `rows = null` from the first modification to the last."""

import json
import uuid
from collections.abc import Collection, Iterator
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from headcount import storage
from headcount.errors import OutputExistsError
from headcount.schemas.kernel import KernelConfig
from headcount.schemas.tables import DENSITY_TABLE
from headcount.storage.prefetch import prefetch_map
from headcount.tables.density_table import MARKER_NAME, read_marker
from headcount.tables.parquet import group_parts_for_merge, list_parts, read_part, write_part

_SMALL_PART_BYTES = 2**20
_MAX_PART_BYTES = 2**24
_MIN_PART_COUNT = 32


def validate_table_directory(directory: str, kernel: KernelConfig, *, overwrite: bool) -> dict[str, Any]:
    """Check that `directory` is empty or a density table for `kernel`.

    Return the table's marker, or {} if there is none or `overwrite` is set.
    """
    name_pattern = rf"density-[\w-]+\.parquet|{MARKER_NAME}|_runs/[\w-]+\.json|_tasks/.*"
    storage.validate_output_directory(directory, name_pattern, DENSITY_TABLE.name)
    if overwrite or not storage.stat(f"{directory}/{MARKER_NAME}"):
        return {}
    marker = read_marker(directory)
    for name, value in _serialize_kernel(kernel).items():
        if marker.get(name) != value:
            raise OutputExistsError(
                f"{directory} already contains a density table whose {name} is {marker.get(name)}, not {value}; "
                "pass --overwrite to replace it"
            )
    return marker


def write_marker(directory: str, kernel: KernelConfig, row_count: int | None, **extra_fields: Any) -> None:
    """Write the marker. `row_count=None` marks the table as incomplete."""
    marker = {"format_version": DENSITY_TABLE.version, **_serialize_kernel(kernel), "rows": row_count, **extra_fields}
    storage.write_bytes(f"{directory}/{MARKER_NAME}", json.dumps(marker, indent=1).encode())


def write_rows(directory: str, task_index: int, rows: list[dict[str, Any]], kernel: KernelConfig) -> None:
    """Write parts of about `_MAX_PART_BYTES`. Names derive from the rows' `inputs_hash`, so this is idempotent."""
    end_offsets = accumulate(row["density"].nbytes for row in rows)
    for _, group in groupby(zip(end_offsets, rows, strict=True), lambda pair: pair[0] // _MAX_PART_BYTES):
        part_rows = [row for _, row in group]
        digest = xxh3_64_hexdigest("".join(row["inputs_hash"] for row in part_rows).encode())
        uri = f"{directory}/density-{task_index:06d}-{digest}.parquet"
        write_part(uri, DENSITY_TABLE, part_rows, _serialize_kernel(kernel))


def scan_parts(directory: str, columns: list[str]) -> Iterator[tuple[str, pa.Table]]:
    """Yield each part's URI and `columns`. Merged parts come first, so `prune_rows` keeps their copy of a row."""
    part_uris = [part.uri for part in reversed(list_parts(directory))]
    tables = prefetch_map(partial(read_part, table_format=DENSITY_TABLE, columns=columns), part_uris)
    return zip(part_uris, tables, strict=True)


def prune_rows(directory: str, kernel: KernelConfig, expected_hashes: Collection[str]) -> None:
    """Delete duplicate rows, and rows whose `inputs_hash` is not in `expected_hashes`."""
    unseen_hashes = set(expected_hashes)
    for part_uri, table in scan_parts(directory, ["inputs_hash"]):
        keep_mask = []
        for inputs_hash in table["inputs_hash"].to_pylist():
            keep_mask.append(inputs_hash in unseen_hashes)
            unseen_hashes.discard(inputs_hash)
        if not any(keep_mask):
            storage.remove(part_uri)
        elif not all(keep_mask):
            rows = read_part(part_uri, DENSITY_TABLE).filter(keep_mask)
            write_part(part_uri, DENSITY_TABLE, rows, _serialize_kernel(kernel))


def compact_table(directory: str, kernel: KernelConfig) -> None:
    """Merge small parts. An interruption leaves duplicate rows in an incomplete table, which `prune_rows` deletes."""
    for batch in group_parts_for_merge(list_parts(directory), _SMALL_PART_BYTES, _MIN_PART_COUNT):
        part_uris = [part.uri for part in batch]
        tables = prefetch_map(partial(read_part, table_format=DENSITY_TABLE, single_request=True), part_uris)
        merged_uri = f"{directory}/density-merged-{uuid.uuid4().hex[:16]}.parquet"
        write_part(merged_uri, DENSITY_TABLE, pa.concat_tables(tables), _serialize_kernel(kernel))
        list(prefetch_map(storage.remove, part_uris))


def _serialize_kernel(kernel: KernelConfig) -> dict[str, Any]:
    """Return the kernel settings under their stored keys, which must not follow a renamed attribute."""
    return {"kernel": kernel.kernel, "sigma": kernel.sigma, "k": kernel.k, "beta": kernel.beta, "stride": kernel.stride}
