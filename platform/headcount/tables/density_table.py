"""Reader for the density table: one row for each labelled image, and a marker file that records completion."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise, repeat
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headcount import storage
from headcount.errors import FormatError
from headcount.schemas.kernel import KernelName
from headcount.schemas.tables import DENSITY_TABLE
from headcount.schemas.validation import validate_format_version
from headcount.storage.prefetch import prefetch_map
from headcount.tables.parquet import list_parts, read_part

MARKER_NAME = "_table.json"
_INDEX_COLUMNS = ["uri", "sha256", "dataset", "scene", "split", "width", "height", "count"]  # In field order.
_ANNOTATION_COLUMNS = [*_INDEX_COLUMNS, "roi", "roi_count", "points_xy", "sigmas"]


@dataclass(frozen=True, slots=True)
class DensityRowIndex:
    """The scalar columns of one row, and the row's location in the table."""

    part_uri: str
    row_index: int  # Within the part.
    uri: str
    sha256: str
    dataset: str
    scene: str | None
    split: str | None
    width: int
    height: int
    count: int


@dataclass(frozen=True, slots=True)
class ImageAnnotation:
    """The labels of one image, validated against that image."""

    uri: str
    sha256: str
    group: str  # "DATASET", or "DATASET SCENE" if the dataset has scenes.
    size_hw: tuple[int, int]
    count: int  # Ground truth: the number of labelled heads, limited to `roi` if there is one.
    heads_xy: NDArray[np.float64]  # (N, 2)
    sigmas: NDArray[np.float64]  # (N,)
    roi: bytes | None  # A 1-bit PNG of size `size_hw`.
    dataset: str = ""
    scene: str | None = None
    split: str | None = None
    kernel: KernelName = "adaptive"  # The method that produced `sigmas`.

    @classmethod
    def from_columns(cls, row: dict[str, Any]) -> Self:
        """Build the annotation from a row of the density table, given as values by column name."""
        return cls(
            uri=row["uri"],
            sha256=row["sha256"],
            group=" ".join(filter(None, (row["dataset"], row["scene"]))),
            size_hw=(row["height"], row["width"]),
            count=row["count"] if row["roi"] is None else row["roi_count"],
            heads_xy=np.array(row["points_xy"], dtype=np.float64).reshape(-1, 2),
            sigmas=np.array(row["sigmas"], dtype=np.float64),
            roi=row["roi"],
            dataset=row["dataset"],
            scene=row["scene"],
            split=row["split"],
            kernel=row.get("kernel", "adaptive"),
        )


def is_table(directory: str) -> bool:
    """Return True if `directory` contains a density table, complete or not."""
    if storage.stat(f"{directory}/{MARKER_NAME}"):
        return True
    return storage.is_directory(directory) and any(
        file.uri.endswith(".parquet") for file in storage.expand_location(directory, "density-")
    )


def read_marker(directory: str) -> dict[str, Any]:
    try:
        marker = dict(json.loads(storage.read_bytes(f"{directory}/{MARKER_NAME}")))
    except (ValueError, TypeError) as error:
        raise FormatError(f"{directory}/{MARKER_NAME} is corrupt: {error}") from None
    validate_format_version(directory, DENSITY_TABLE.name, marker.get("format_version"), DENSITY_TABLE.version)
    return marker


def read_index(directory: str) -> list[DensityRowIndex]:
    """List the rows of a complete table, sorted by `uri` so that the order is independent of the parts."""
    expected_row_count = read_marker(directory).get("rows") if storage.stat(f"{directory}/{MARKER_NAME}") else None
    if expected_row_count is None:
        raise FormatError(f"the density table {directory} is incomplete; run preprocess again")
    part_uris = [part.uri for part in list_parts(directory)]
    tables = prefetch_map(partial(read_part, table_format=DENSITY_TABLE, columns=_INDEX_COLUMNS), part_uris)
    rows: list[DensityRowIndex] = []
    for part_uri, table in zip(part_uris, tables, strict=True):
        rows += map(DensityRowIndex, repeat(part_uri), count(), *map(_convert_column, table.columns))
    if len(rows) != expected_row_count:
        raise FormatError(
            f"the density table {directory} is corrupt: expected {expected_row_count} rows, found {len(rows)}"
        )
    return sorted(rows, key=attrgetter("uri"))


def read_annotations(rows: Sequence[DensityRowIndex]) -> Iterator[ImageAnnotation]:
    """Yield the annotation of each of `rows`, in order. Each part is read once, without its density maps."""
    remaining_row_counts = Counter(row.part_uri for row in rows)  # Ordered by each part's first use.
    tables = prefetch_map(
        partial(read_part, table_format=DENSITY_TABLE, columns=_ANNOTATION_COLUMNS), list(remaining_row_counts)
    )
    kernel = read_marker(rows[0].part_uri.rpartition("/")[0])["kernel"] if rows else None
    values_by_part: dict[str, list[tuple[Any, ...]]] = {}
    for row in rows:
        if row.part_uri not in values_by_part:
            values_by_part[row.part_uri] = list(zip(*map(_convert_column, next(tables).columns), strict=True))
        part_values = values_by_part[row.part_uri]
        if row.row_index >= len(part_values) or part_values[row.row_index][0] != row.uri:
            raise FormatError(f"{row.part_uri} was modified while in use; retry after preprocess has finished")
        values = dict(zip(_ANNOTATION_COLUMNS, part_values[row.row_index], strict=True))
        yield ImageAnnotation.from_columns(values | {"kernel": kernel})
        remaining_row_counts[row.part_uri] -= 1
        if not remaining_row_counts[row.part_uri]:
            del values_by_part[row.part_uri]


def _convert_column(column: pa.ChunkedArray) -> list[Any]:
    """Convert a column to Python values in bulk, avoiding a pyarrow scalar for each cell. Lists become NumPy views."""
    array = column.combine_chunks()
    if pa.types.is_list(array.type):
        values = array.values.to_numpy()
        return [values[start:end] for start, end in pairwise(array.offsets.to_numpy().tolist())]
    if pa.types.is_integer(array.type) and array.null_count:  # NumPy would convert these to floats with NaN.
        is_null = array.is_null().to_numpy(zero_copy_only=False)
        return list(np.ma.masked_array(array.fill_null(0).to_numpy(), is_null).tolist())
    return list(array.to_numpy(zero_copy_only=False).tolist())
