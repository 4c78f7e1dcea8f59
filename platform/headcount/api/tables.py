"""Reading and repairing a count table."""

from collections.abc import Sequence
from datetime import datetime

import pyarrow as pa

from headcount import storage
from headcount.api.validation import parse_time
from headcount.errors import SettingsError
from headcount.storage import Location
from headcount.tables import count_reader, count_repair
from headcount.tables.count_parts import list_count_parts
from headcount.tables.count_repair import RepairResult


def read_counts(
    location: Location,
    columns: Sequence[str] | None = None,
    *,
    cameras: str | Sequence[str] | None = None,
    start: datetime | str | None = None,
    end: datetime | str | None = None,
    model: Location | None = None,
) -> pa.Table:
    """Read one row for each frame of a count table, sorted by `uri` and `captured_at`.

    The row is the frame's newest count. A file that has never been counted has its error instead.

    Parameters
    ----------
    location
        The table's directory or s3:// URI.
    columns
        The columns to read. By default all of them.
    cameras
        Select these values of the `camera` column.
    start
        Select frames captured at or after this time: a datetime, ISO 8601 text, or an age such as "36h" or "7d".
        A time without an offset is UTC.
    end
        Select frames captured before this time.
    model
        Select this model's rows instead of the newest: a bundled name, a model directory or a weights hash.
    """
    start_time, end_time = parse_time("start", start), parse_time("end", end)
    if start_time and end_time and start_time > end_time:
        raise SettingsError(f"start={start} is after end={end}")
    models = None
    if model is not None:
        from headcount.models.identity import identify_model  # Slow to import.

        models = identify_model(model)
    camera_names = None if cameras is None else [cameras] if isinstance(cameras, str) else list(cameras)
    selection = count_reader.Selection(camera_names, start_time, end_time, models)
    read_columns = list(dict.fromkeys([*columns, "uri", "captured_at"])) if columns else None
    rows = count_reader.read_current_rows(storage.resolve_uri(location), read_columns, selection)
    return rows.sort_by([("uri", "ascending"), ("captured_at", "ascending")]).select(columns or rows.column_names)


def repair_table(location: Location) -> RepairResult:
    """Verify every part of a count table, and move the corrupt ones to its `_corrupt/` directory.

    Their intact rows are kept. The next `count_archive` counts the other frames again, if their files still exist.
    """
    directory = storage.resolve_uri(location)
    if not list_count_parts(directory):
        count_reader.raise_missing_table(directory)
    return count_repair.repair_parts(directory)
