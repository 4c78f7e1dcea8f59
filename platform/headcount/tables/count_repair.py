"""Rewriting a count table's parts: to recover from corruption, and to correct densities."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from headcount import storage
from headcount.errors import FormatError, NotFoundError
from headcount.schemas.tables import COUNT_TABLE
from headcount.storage.prefetch import prefetch_map
from headcount.tables.container_state import CONTAINER_STATE_NAME
from headcount.tables.count_parts import CountPart, list_count_parts, read_count_part, write_count_part
from headcount.tables.parquet import CorruptPartError, open_parquet, read_row_groups


@dataclass
class RepairResult:
    """`quarantined_uris` are the corrupt parts' new locations. `recovered_row_count` of their rows were intact."""

    part_count: int
    quarantined_uris: list[str] = field(default_factory=list)
    recovered_row_count: int = 0


@dataclass(frozen=True)
class AreaCorrection:
    """The zones' areas for the rows of `camera` that have `geometry_hash` or one of `settings_hashes`."""

    camera: str
    geometry_hash: str
    settings_hashes: Collection[str]  # Version 1 rows have no `geometry_hash`.
    areas_m2: dict[str, float | None]


def repair_parts(directory: str) -> RepairResult:
    """Verify every part. Move the corrupt ones to `_corrupt/`, and keep their row groups that pass their checksums."""
    parts = list_count_parts(directory)
    result = RepairResult(len(parts))
    for part, is_corrupt in zip(parts, prefetch_map(_is_corrupt, parts, 4), strict=True):
        if is_corrupt:
            data = storage.read_bytes(part.file.uri)
            rows = _recover_rows(part, data)
            # The suffix keeps a recursive glob for Parquet files from matching it.
            result.quarantined_uris.append(f"{directory}/_corrupt/{part.file.uri.rpartition('/')[2]}.corrupt")
            result.recovered_row_count += len(rows)
            storage.write_bytes(result.quarantined_uris[-1], data)
            storage.remove(f"{directory}/{CONTAINER_STATE_NAME}")  # The next run reads the archives and videos again.
            storage.remove(f"{directory}/_archives")
            write_count_part(directory, rows)
            storage.remove(part.file.uri)
    return result


def correct_densities(directory: str, corrections: Collection[AreaCorrection]) -> None:
    """Recompute `per_m2` from the stored counts, also for frames whose files no longer exist."""
    cameras = {correction.camera for correction in corrections}
    visited_uris: set[str] = set()
    while parts := [part for part in list_count_parts(directory) if part.file.uri not in visited_uris]:
        visited_uris.update(part.file.uri for part in parts)
        for part in parts:
            with suppress(NotFoundError):  # A compaction has moved its rows to a part that the next listing shows.
                if len(read_count_part(part, ["camera"], cameras)):
                    rows = read_count_part(part)
                    if not (corrected_rows := _apply_corrections(rows, corrections)).equals(rows):
                        write_count_part(directory, corrected_rows, is_merged=True)
                        storage.remove(part.file.uri)


def _is_corrupt(part: CountPart) -> bool:
    try:
        read_count_part(part)
    except CorruptPartError:
        return True
    except NotFoundError:
        pass
    return False


def _recover_rows(part: CountPart, data: bytes) -> pa.Table:
    """Return the intact row groups. A corrupt `view_signature`, which is most of a part's bytes, becomes null."""
    schema = COUNT_TABLE.schema
    tables, essential_columns = [schema.empty_table()], [name for name in schema.names if name != "view_signature"]
    with suppress(FormatError), open_parquet(part.file.uri, pa.BufferReader(data), COUNT_TABLE) as parquet_file:
        # A column with a corrupt name would be read as nulls. A version 1 part has no checksums to verify.
        for index in range(parquet_file.num_row_groups if parquet_file.schema_arrow.equals(schema) else 0):
            for columns in (None, essential_columns):
                with suppress(pa.ArrowException, OSError, FormatError):
                    rows = read_row_groups(part.file.uri, parquet_file, COUNT_TABLE, columns, [index])
                    rows.validate(full=True)
                    tables.append(rows)
                    break
    return pa.concat_tables(tables, promote_options="default")


def _apply_corrections(rows: pa.Table, corrections: Collection[AreaCorrection]) -> pa.Table:
    zones = rows["zones"].combine_chunks()
    entries, row_indices = zones.flatten(), pc.list_parent_indices(zones)
    names, counts, densities = entries.flatten()
    stored_cameras = set(pc.unique(rows["camera"]).to_pylist())
    for correction in (item for item in corrections if item.camera in stored_cameras):
        has_geometry = pc.or_kleene(
            pc.equal(rows["geometry_hash"], correction.geometry_hash),
            pc.is_in(rows["settings_hash"], pa.array(correction.settings_hashes, pa.string())),
        )
        is_selected = pc.and_kleene(pc.equal(rows["camera"], correction.camera), has_geometry).fill_null(False)
        zone_indices = pc.index_in(names, pa.array(correction.areas_m2, pa.string()))
        areas = pa.array(correction.areas_m2.values(), pa.float64()).take(zone_indices)
        densities = pc.if_else(is_selected.take(row_indices).combine_chunks(), pc.divide(counts, areas), densities)
    entries = pa.StructArray.from_arrays([names, counts, densities], fields=list(entries.type))
    zones = pa.ListArray.from_arrays(zones.offsets, entries, zones.type, mask=zones.is_null())
    return rows.set_column(rows.column_names.index("zones"), rows.field("zones"), zones)
