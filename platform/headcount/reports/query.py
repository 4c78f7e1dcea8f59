"""Selects the rows of a count table and of its crossings for a report, and builds their time series."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headcount.errors import SettingsError
from headcount.media.series import SeriesChecker, derive_camera_names
from headcount.reports.buckets import SECOND, to_microseconds
from headcount.reports.changes import HASH_COLUMNS
from headcount.reports.occupancy import CameraOccupancy, build_cameras, iter_groups
from headcount.reports.site import Site
from headcount.reports.timeseries import TimeSeries
from headcount.schemas.alerts import Area
from headcount.schemas.tables import COUNT_TABLE
from headcount.schemas.validation import format_unknown_name_error
from headcount.tables.count_reader import Selection, get_time_range

SERIES_COLUMNS = (
    "camera",
    "captured_at",
    "timezone",
    "video_seconds",
    "count",
    "flags",
    "zones",
    "model",
    *HASH_COLUMNS,
)
DETAIL_COLUMNS = ("uri", "low", "high", "error")
_DICTIONARY_COLUMNS = ("timezone", "model", *HASH_COLUMNS)
_MAX_CHECKED_URIS = 2000  # In each chunk.
_MAX_UTC_OFFSET = timedelta(hours=14)
_CAPTURE_TIME_HINT = "Count them with --timezone, and with --time-pattern if their names use another format."


@dataclass(frozen=True)
class CountQuery:
    """A naive `start` or `end` is in the report's time zone. `cameras` may have names derived from URIs."""

    timezone: ZoneInfo | None = None
    start: datetime | None = None
    end: datetime | None = None
    cameras: Collection[str] | None = None
    models: Collection[str] | None = None
    include_flagged: bool = False

    def widen(self, site: Site) -> Selection:
        """Return a filter on stored rows that selects a superset: time zones and camera names depend on the rows."""
        start, end = (
            bound and (bound.astimezone(UTC) if bound.tzinfo else bound.replace(tzinfo=UTC) + margin)
            for bound, margin in ((self.start, -_MAX_UTC_OFFSET), (self.end, _MAX_UTC_OFFSET))
        )
        is_stored = self.cameras is not None and set(self.cameras) <= site.stored_camera_names
        return Selection(self.cameras if is_stored else None, start, end, self.models)


class LoadedRows(NamedTuple):
    counts: pa.Table
    crossings: pa.Table | None  # None if none are selected.
    query: CountQuery  # With its time zone resolved.
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class CountSelection:
    """The selected rows, and their series over [`start`, `end`), in microseconds since the Unix epoch.

    `last_expected_time` is the requested end, or else the last frame's time. A camera that stops earlier has an outage.
    """

    rows: pa.Table
    crossing_rows: pa.Table | None
    timezone: ZoneInfo
    start: int
    end: int
    last_expected_time: int
    include_flagged: bool
    cameras: list[CameraOccupancy]
    groups: list[TimeSeries]
    members_by_group: dict[str, list[Area]]
    settings_by_hash: dict[str, dict[str, Any]]
    warnings: list[str]

    def list_series(self) -> list[TimeSeries]:
        return [*self.groups, *(series for camera in self.cameras for series in camera.series)]


def prepare_rows(chunks: Iterable[pa.Table], columns: Iterable[str], checker: SeriesChecker) -> pa.Table:
    """Concatenate `columns` of `chunks`, and compress repeated text.

    A row with no camera gets a name from its directory. A sample of those rows' URIs is added to `checker`.
    """
    tables, directories = [], []
    # `map` retains no chunk while the next one is read.
    for table, chunk_directories in map(partial(_prepare_chunk, columns, checker), chunks):
        tables.append(table)
        directories += chunk_directories
        pa.default_memory_pool().release_unused()  # The allocator would retain the reader's temporary buffers.
    rows = pa.concat_tables(tables)
    if not directories:
        return rows
    encoded, cameras = pa.chunked_array(directories).combine_chunks(), rows["camera"].combine_chunks()
    names = pa.array(derive_camera_names(encoded.dictionary.to_pylist()).values(), pa.string())
    cameras = pc.replace_with_mask(cameras, cameras.is_null(), names.take(encoded.indices))
    return rows.set_column(rows.column_names.index("camera"), "camera", cameras)


def resolve_query(query: CountQuery, tables: Iterable[pa.Table]) -> CountQuery:
    """Set the time zone of `query` and of its bounds. The default is the one that all of `tables` have, or UTC."""
    names = set()
    for rows in tables:
        timezones = rows["timezone"]
        if query.cameras is not None:
            timezones = timezones.filter(pc.is_in(rows["camera"], pa.array(query.cameras, pa.string())))
        names |= set(pc.unique(timezones).to_pylist()) - {None}
    timezone = query.timezone or ZoneInfo(names.pop() if len(names) == 1 else "UTC")
    start, end = (bound and bound.replace(tzinfo=bound.tzinfo or timezone) for bound in (query.start, query.end))
    if start and end and to_microseconds(start) >= to_microseconds(end):
        raise SettingsError(f"start={start.isoformat()} is not before end={end.isoformat()}")
    return replace(query, timezone=timezone, start=start, end=end)


def filter_rows(rows: pa.Table, query: CountQuery) -> pa.Table:
    """Apply the cameras and the bounds of the resolved `query`. A batch that is selected whole is not copied."""
    start, end = (bound and bound.astimezone(UTC) for bound in (query.start, query.end))
    selection, tables = Selection(query.cameras, start, end), [rows.slice(0, 0)]
    for batch in rows.to_batches():
        keys = pa.table({name: batch[name] for name in ("camera", "captured_at")} | {"index": np.arange(len(batch))})
        indices = selection.filter_rows(keys)["index"].to_numpy()
        tables.append(pa.Table.from_batches([batch if len(indices) == len(batch) else batch.take(indices)]))
    return pa.concat_tables(tables)


def validate_camera_names(query: CountQuery, site: Site, tables: Iterable[pa.Table]) -> None:
    if query.cameras is None:
        return
    names = site.stored_camera_names.union(*(pc.unique(rows["camera"]).to_pylist() for rows in tables))
    for name in query.cameras:
        if names and name not in names:
            raise SettingsError(f"{format_unknown_name_error('camera', name, sorted(names)):.400}")


def describe_empty_selection(directory: str | None, query: CountQuery) -> str:
    message = f"{directory or 'the table'} has no rows"
    if query.models is not None:
        message += f" of the model {min(query.models, key=len)}"
    if query.cameras is not None:
        message += f" of {', '.join(query.cameras):.100}"
    if not (query.start or query.end):
        return message
    message += " that were captured in that time range"
    if directory is None:
        return message
    if days := get_time_range(directory):
        return f"{message}; its frames are from {days[0]} to {days[1]}"
    return f"{message}; its frames have no capture times. {_CAPTURE_TIME_HINT}"


def describe_undated_images(image_count: int) -> str:
    return f"Images with no capture time, which are in no time series: {image_count:,}. {_CAPTURE_TIME_HINT}"


def build_selection(loaded: LoadedRows, site: Site, expected_cameras: Collection[str] = ()) -> CountSelection:
    """Build the series of the `loaded` rows. Each of `expected_cameras` gets one even if it has no frames."""
    rows, crossing_rows, query, warnings = loaded
    assert query.timezone is not None
    timed_names = pc.unique(rows["camera"].filter(rows["captured_at"].is_valid())).to_pylist()
    cameras = build_cameras(rows, sorted({*timed_names, *expected_cameras}), query.include_flagged)
    start, end, last_expected_time = _compute_time_range(cameras, crossing_rows, query)
    for camera in cameras:
        np.minimum(camera.timeline.ends, end, out=camera.timeline.ends)
    members_by_group = {
        name: members
        for name, members in site.members_by_group.items()
        if cameras and (query.cameras is None or all(member.camera in query.cameras for member in members))
    }
    return CountSelection(
        rows=rows,
        crossing_rows=crossing_rows,
        timezone=query.timezone,
        start=start,
        end=end,
        last_expected_time=last_expected_time,
        include_flagged=query.include_flagged,
        cameras=cameras,
        groups=list(iter_groups(members_by_group, cameras)),
        members_by_group=members_by_group,
        settings_by_hash=site.settings_by_hash,
        warnings=[*warnings, *_iter_warnings(rows, crossing_rows, query, {*site.camera_names, *expected_cameras})],
    )


def get_current_time() -> int:
    return to_microseconds(datetime.now(UTC))


def _compute_time_range(
    cameras: Iterable[CameraOccupancy], crossing_rows: pa.Table | None, query: CountQuery
) -> tuple[int, int, int]:
    """Return `start`, `end` and `last_expected_time` of a selection."""
    timelines = [camera.timeline for camera in cameras if len(camera.timeline.times)]
    bounds = [(int(times[0]), int(times[-1]), int(ends[-1])) for times, _, ends in timelines]
    if (
        not bounds
        and crossing_rows is not None
        and len(timed := crossing_rows.filter(pc.field("captured_at").is_valid()))
    ):
        times = timed["captured_at"].cast(pa.int64()).to_numpy()
        bounds = [
            (int(times.min()), int(times.max()), int((times + timed["duration_seconds"].to_numpy() * SECOND).max()))
        ]
    if not bounds:
        return 0, 0, 0
    first_times, last_times, ends = zip(*bounds, strict=True)
    start = to_microseconds(query.start) if query.start else min(first_times)
    if query.end is None:
        return start, max(ends), max(last_times)
    requested_end = to_microseconds(query.end)
    last_expected_time = max(min(requested_end, get_current_time()), *last_times)
    return start, min(requested_end, max(last_expected_time, *ends)), last_expected_time


def _iter_warnings(
    rows: pa.Table, crossing_rows: pa.Table | None, query: CountQuery, known_cameras: set[str]
) -> Iterator[str]:
    if untimed_count := pc.sum(pc.and_(rows["captured_at"].is_null(), rows["count"].is_valid())).as_py():
        yield describe_undated_images(untimed_count)
    if crossing_rows is not None and crossing_rows["captured_at"].null_count:
        yield f"Crossings in videos with no capture time are in no time bucket. {_CAPTURE_TIME_HINT}"
    if len(rows) and (query.start or query.end):
        selected_cameras = known_cameras if query.cameras is None else set(query.cameras)
        if missing_cameras := sorted(selected_cameras - set(pc.unique(rows["camera"]).to_pylist())):
            names = ", ".join(missing_cameras)
            yield f"Cameras with no frames in this time range: {len(missing_cameras):,} ({names:.300})."


def _prepare_chunk(columns: Iterable[str], checker: SeriesChecker, chunk: pa.Table) -> tuple[pa.Table, list[pa.Array]]:
    """Return `columns` of `chunk`, and the directory of each row that has no camera."""
    arrays = {}
    for name in columns:  # Copying lets the allocator release the reader threads' pages.
        column = _get_column(chunk, name)
        is_encoded = name in _DICTIONARY_COLUMNS
        arrays[name] = (
            column.dictionary_encode() if is_encoded else pa.concat_arrays([pa.nulls(0, column.type), *column.chunks])
        )
    if not chunk["camera"].null_count:
        return pa.table(arrays), []
    uris = _get_column(chunk, "original_uri" if "original_uri" in chunk.column_names else "uri")
    uris = uris.filter(chunk["camera"].is_null()).fill_null("")
    sample = np.random.default_rng(0).choice(len(uris), min(len(uris), _MAX_CHECKED_URIS), replace=False)
    for uri in uris.take(sample).to_pylist():
        checker.add(uri)
    directories = pc.replace_substring_regex(uris, "/?[^/]*$", "", max_replacements=1)
    return pa.table(arrays), directories.dictionary_encode().chunks


def _get_column(rows: pa.Table, name: str) -> pa.ChunkedArray:
    """Return a column with the count table's type, or nulls if `rows` lack it."""
    if name not in COUNT_TABLE.schema.names:
        return rows[name]
    data_type = COUNT_TABLE.schema.field(name).type
    return (
        rows[name].cast(data_type) if name in rows.column_names else pa.chunked_array([pa.nulls(len(rows), data_type)])
    )
