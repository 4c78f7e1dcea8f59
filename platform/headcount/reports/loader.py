"""Loads the count rows and the crossings that a query selects, from a table's directory or from memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc

from headcount.errors import SettingsError
from headcount.media.series import SeriesChecker
from headcount.reports import query as queries
from headcount.reports.buckets import to_datetime, to_microseconds
from headcount.reports.query import SERIES_COLUMNS, CountQuery, CountSelection, LoadedRows
from headcount.reports.site import Site
from headcount.reports.summary import PreviousPeriod
from headcount.schemas.tables import COUNT_TABLE
from headcount.tables.count_parts import UNDATED, list_count_parts
from headcount.tables.count_reader import Selection, iter_counts
from headcount.tables.crossing_table import find_crossing_table, read_crossings

_CROSSING_COLUMNS = ("camera", "line", "captured_at", "timezone", "duration_seconds", "entries", "exits")


@dataclass(frozen=True)
class _UndatedSelection(Selection):
    def get_days(self) -> range:
        return range(UNDATED, UNDATED + 1)


def has_only_crossings(directory: str) -> bool:
    return not list_count_parts(directory) and find_crossing_table(directory) is not None


def load_rows(
    source: str | pa.Table,
    query: CountQuery,
    site: Site,
    columns: Sequence[str] | None,
    *,
    with_crossings: bool = False,
) -> LoadedRows:
    """Return `columns` of the count rows that `query` selects, or no count rows if `columns` is None.

    Raise `SettingsError` if neither a count row nor a crossing is selected.
    """
    directory = source if isinstance(source, str) else None
    checker = SeriesChecker()
    if columns is None or (directory and with_crossings and has_only_crossings(directory)):
        tables = [queries.prepare_rows([COUNT_TABLE.schema.empty_table()], columns or SERIES_COLUMNS, checker)]
    else:
        tables = [_read_counts(source, query, site, columns, checker)]
    if directory and with_crossings and find_crossing_table(directory):
        tables.append(_read_crossings(directory, query, checker))
    elif columns is None:
        raise SettingsError(f"{directory} has no crossings; `headcount crossings --out` writes them")
    query = queries.resolve_query(query, tables)
    queries.validate_camera_names(query, site, tables)
    counts, *crossings = (queries.filter_rows(rows, query) for rows in tables)
    if not any(map(len, (counts, *crossings))):
        raise SettingsError(queries.describe_empty_selection(directory if len(tables) == 1 else None, query))
    warnings = checker.list_warnings()
    if (query.start or query.end) and columns and (undated_count := _count_undated_images(source, query)):
        warnings.append(queries.describe_undated_images(undated_count))
    return LoadedRows(counts, crossings[0] if any(map(len, crossings)) else None, query, warnings)


def load_previous_period(directory: str, loaded: LoadedRows, site: Site) -> PreviousPeriod | None:
    """Summarize the period before the query's `start`, or return None if the query has none.

    A range of over 12 hours is shifted by whole days on the wall clock, so that the same hours are compared.
    """
    query, last_time = loaded.query, pc.max(loaded.counts["captured_at"]).as_py()
    if query.start is None or query.timezone is None or last_time is None:
        return None
    start = to_datetime(to_microseconds(query.start), query.timezone)
    end_time = to_microseconds(last_time) + 1
    if query.end:
        end_time = max(end_time, min(to_microseconds(query.end), queries.get_current_time()))
    length = to_datetime(end_time, query.timezone) - start  # In one time zone, this is a wall-clock difference.
    if length <= timedelta(0) or start.year - length.days // 365 < 1900:
        return None
    shift = timedelta(days=-(-length // timedelta(days=1))) if length > timedelta(hours=12) else length
    query = replace(query, start=start - shift, end=start - shift + length)

    def build_chunk_selection(chunk: pa.Table) -> CountSelection:
        rows = queries.filter_rows(queries.prepare_rows([chunk], SERIES_COLUMNS, SeriesChecker()), query)
        return queries.build_selection(LoadedRows(rows, None, query, []), site)

    previous = PreviousPeriod(to_microseconds(start - shift), {}, {})
    for chunk in iter_counts(directory, [*SERIES_COLUMNS, "original_uri"], query.widen(site)):
        previous.add_selection(build_chunk_selection(chunk))
        del chunk  # Otherwise it would stay in memory while the next one is read.
        pa.default_memory_pool().release_unused()
    return previous


def _read_counts(
    source: str | pa.Table, query: CountQuery, site: Site, columns: Sequence[str], checker: SeriesChecker
) -> pa.Table:
    if not isinstance(source, str):
        return queries.prepare_rows([source], columns, checker)
    return queries.prepare_rows(iter_counts(source, [*columns, "original_uri"], query.widen(site)), columns, checker)


def _count_undated_images(source: str | pa.Table, query: CountQuery) -> int:
    """Return the number of counted images that a time range excludes because they have no capture time."""
    columns = ("camera", "captured_at", "count")
    if isinstance(source, pa.Table):
        chunks: Iterable[pa.Table] = [source.filter(source["captured_at"].is_null())]
    elif any(part.has_undated_rows or part.is_version_1 for part in list_count_parts(source)):
        chunks = iter_counts(source, [*columns, "original_uri"], _UndatedSelection(models=query.models))
    else:
        return 0
    rows = Selection(query.cameras).filter_rows(queries.prepare_rows(chunks, columns, SeriesChecker()))
    return len(rows["count"].drop_null())


def _read_crossings(directory: str, query: CountQuery, checker: SeriesChecker) -> pa.Table:
    selection = query.widen(Site())
    rows = read_crossings(directory, start=selection.start, end=selection.end, models=query.models)
    return queries.prepare_rows([rows], _CROSSING_COLUMNS, checker)
