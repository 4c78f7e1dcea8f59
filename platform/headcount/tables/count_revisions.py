"""The rows that accompany a recount, so that a frame whose capture time or camera changed stays one frame.

A reader sees only the days and cameras that it selects. A tombstone therefore retracts a row where that row is stored.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from headcount import storage

Row = dict[str, Any]  # Values by column name.
REVISION_COLUMNS = (
    "uri",
    "version",
    "weights_hash",
    "settings_hash",
    "count",
    "error",
    "error_code",
    "captured_at",
    "timezone",
    "camera",
    "content_hash",
    "scored_at",
)
_TICK = timedelta(microseconds=1)


def revise_rows(row: Row, previous_rows: Sequence[Row]) -> list[Row]:
    """Return `row` adjusted to follow `previous_rows`, which have its `uri`, and then the tombstones for those.

    If `row` has neither a count nor an error, it only clears the previous errors, and is not returned.
    """
    counts = [previous for previous in previous_rows if previous["count"] is not None]
    if previous_rows:  # Clocks may differ between runs and nodes.
        latest_time = max(previous["scored_at"] for previous in previous_rows)
        row = row | {"scored_at": max(row["scored_at"], latest_time + 2 * _TICK)}
    if row["error"] is not None and counts:  # At the count's location, the error is recorded but is not current.
        newest_count = max(counts, key=lambda previous: previous["scored_at"])
        row = row | {"captured_at": newest_count["captured_at"], "camera": newest_count["camera"]}
    is_stored = row["count"] is not None or row["error"] is not None
    superseded_rows = [previous for previous in previous_rows if previous["error"] is not None]
    if row["count"] is not None:
        superseded_rows += (previous for previous in counts if _is_same_frame(row, previous))
    tombstones = {
        (
            previous["captured_at"],
            previous["camera"],
            previous["content_hash"],
            previous["error_code"],
        ): build_tombstone(previous, row)
        for previous in superseded_rows
        if not is_stored or _has_moved(row, previous)
    }
    return [row] * is_stored + list(tombstones.values())


def build_tombstone(superseded_row: Row, row: Row) -> Row:
    """Return the tombstone for `superseded_row`. It has the model of `row`, and is just older than `row`."""
    return {
        **{name: superseded_row[name] for name in ("uri", "captured_at", "camera", "content_hash", "error_code")},
        **{name: row[name] for name in ("version", "model", "weights_hash", "settings_hash")},
        "count": None,
        "error": None,
        "scored_at": max(row["scored_at"] - _TICK, superseded_row["scored_at"] + _TICK),
    }


def _has_moved(row: Row, previous: Row) -> bool:
    """Return True if a reader could see `previous` without the newer `row`, or take them for different frames."""
    if (row["captured_at"], row["camera"]) != (previous["captured_at"], previous["camera"]):
        return True
    is_hash_compared = row["captured_at"] is not None and None not in (row["count"], previous["content_hash"])
    return is_hash_compared and row["content_hash"] != previous["content_hash"]  # Another decoder, other pixels.


def _is_same_frame(row: Row, previous: Row) -> bool:
    if row["version"] == previous["version"]:
        return True
    if previous["content_hash"] is None:  # Format version 1.
        return previous["captured_at"] in (None, row["captured_at"])
    if row["content_hash"] != previous["content_hash"]:
        return row["captured_at"] is None and previous["captured_at"] is None
    if storage.strip_frame_time(row["uri"]) == row["uri"] or previous["captured_at"] in (None, row["captured_at"]):
        return True
    # Two recordings under one name may have a frame in common, such as a black one. Their clocks differ, though.
    return row["captured_at"] is None or _get_clock_time(row) == _get_clock_time(previous)


def _get_clock_time(row: Row) -> datetime:
    captured_at: datetime = row["captured_at"]
    return captured_at.astimezone(ZoneInfo(row["timezone"] or "UTC")).replace(tzinfo=None)
