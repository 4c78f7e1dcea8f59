"""Renders counts and their aggregates as CSV, with local times and with no text that a spreadsheet would run."""

import codecs
import io
from collections.abc import Iterable, Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headcount.reports.buckets import MINUTE, compute_utc_offsets
from headcount.reports.occupancy import compute_cause_codes, encode_column

_BATCH_ROWS = 25_000


def render_csv(tables: Iterable[pa.Table], timezone: ZoneInfo, level: str | None = None) -> Iterator[bytes]:
    """Yield the CSV text of `tables`, which share a schema. `level` selects rows by their `level` column."""
    yield codecs.BOM_UTF8  # Without a BOM, Excel decodes the file with the local code page.
    include_header = True
    for table in tables:
        selected = table if level is None else table.filter(pc.field("level") == level)
        for start in range(0, len(selected) or include_header, _BATCH_ROWS):
            batch, stream = selected.slice(start, _BATCH_ROWS).combine_chunks(), io.BytesIO()
            formatted = pa.table([_format_column(column, timezone) for column in batch.columns], batch.column_names)
            pyarrow.csv.write_csv(formatted, stream, pyarrow.csv.WriteOptions(include_header=include_header))
            include_header = False
            yield stream.getvalue()


def iter_frame_tables(rows: pa.Table, include_flagged: bool) -> Iterator[pa.Table]:
    """Yield a row for each frame, sorted by camera and capture time, each followed by a row for each of its zones."""
    names, codes = encode_column(rows["camera"])
    sort_keys = pa.table({"camera": np.argsort(np.argsort(names))[codes], "time": rows["captured_at"]})
    order = pc.sort_indices(sort_keys, [(name, "ascending") for name in sort_keys.column_names])
    order = order.to_numpy().astype(np.int64)
    batches = rows.to_batches()
    offsets = np.cumsum([0, *map(len, batches[:-1])])
    for start in range(0, len(rows), _BATCH_ROWS):
        # Table.take would concatenate all chunks on each call, so each chunk's rows are taken separately.
        indices = order[start : start + _BATCH_ROWS]
        sorted_indices = np.sort(indices)
        parts = zip(batches, offsets, np.split(sorted_indices, sorted_indices.searchsorted(offsets[1:])), strict=True)
        taken = pa.Table.from_batches([batch.take(part - offset) for batch, offset, part in parts if len(part)])
        yield _flatten_zones(taken.take(sorted_indices.searchsorted(indices)), include_flagged)


def _flatten_zones(rows: pa.Table, include_flagged: bool) -> pa.Table:
    """Convert `rows` to the CSV's columns, and insert a row for each element of the `zones` column."""
    is_usable = compute_cause_codes(rows, include_flagged) < 0
    no_count = pa.nulls(len(rows), pa.float64())
    frame_rows = pa.table(
        {
            "row_index": np.arange(len(rows)),
            "captured_at": rows["captured_at"],
            "camera": rows["camera"].cast(pa.string()),
            "zone": pa.nulls(len(rows), pa.string()),
            **{column: rows[column] for column in ("count", "low", "high")},
            "per_m2": no_count,
            "flags": pc.binary_join(rows["flags"], " "),
            **{column: rows[column].cast(pa.string()) for column in ("error", "model", "uri")},
            "video_seconds": rows["video_seconds"],
            "level": pa.repeat("camera", len(rows)),
            "camera_count": pc.if_else(is_usable, rows["count"], no_count),
            "zone_count": no_count,
        }
    )
    zones, parent_indices = pc.list_flatten(rows["zones"]), pc.list_parent_indices(rows["zones"]).to_numpy()
    zone_counts = pc.struct_field(zones, "count")
    zone_columns = {
        "zone": pc.struct_field(zones, "name"),
        "count": zone_counts,
        "per_m2": pc.struct_field(zones, "per_m2"),
        "level": pa.repeat("zone", len(zones)),
        "zone_count": pc.if_else(is_usable[parent_indices], zone_counts, None),
    }
    inherited = frame_rows.drop_columns([*zone_columns, "low", "high", "camera_count"]).take(parent_indices)
    zone_rows = pa.table(dict(zip(inherited.column_names, inherited.columns, strict=True)) | zone_columns)
    all_rows = pa.concat_tables([frame_rows, zone_rows], promote_options="default")
    return all_rows.sort_by("row_index").drop_columns("row_index")


def _format_column(column: pa.ChunkedArray, timezone: ZoneInfo) -> pa.ChunkedArray:
    """Format times and text. Each distinct value is formatted once."""
    is_time = pa.types.is_timestamp(column.type)
    if not len(column) or not (is_time or pa.types.is_string(column.type)):
        return column
    encoded = column.combine_chunks().dictionary_encode()
    texts = _format_local_times(encoded.dictionary, timezone) if is_time else _escape_formulas(encoded.dictionary)
    return texts.take(encoded.indices)


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Prevent CSV injection: insert an apostrophe wherever a spreadsheet could start a formula.

    That includes after a semicolon, which is the field delimiter in some locales.
    """
    return pc.replace_substring_regex(texts, r"(^|[;\r\n\t])(\s*[=+\-@])", r"\1'\2")


def _format_local_times(timestamps: pa.Array, timezone: ZoneInfo) -> pa.Array:
    """Format `timestamps` as ISO 8601. Offsets come from zoneinfo, as in the HTML report, and not from Arrow."""
    times = timestamps.cast(pa.int64()).to_numpy()
    offsets = compute_utc_offsets(times, timezone)
    wall_times = pa.array(times + offsets, pa.timestamp("us")).cast(pa.string())
    texts = pc.replace_substring_regex(wall_times, r" (.{8})(?:\.0{6}|(\.\d{3})\d{3})", r"T\1\2")
    unique_offsets, inverse_indices = np.unique(offsets, return_inverse=True)
    suffixes = pa.array([_format_utc_offset(offset) for offset in unique_offsets.tolist()], pa.string())
    return pc.binary_join_element_wise(texts, suffixes.take(inverse_indices), "")


def _format_utc_offset(offset: int) -> str:
    hours, minutes = divmod(abs(offset) // MINUTE, 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}"
