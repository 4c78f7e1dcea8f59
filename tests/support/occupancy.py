"""Count rows and tables for the tests of reports."""

import csv
from datetime import UTC, datetime, timedelta

from support.count_tables import append_rows
from support.factories import build_count_row

MONDAY = datetime(2025, 6, 2, tzinfo=UTC)


def build_frame(minute, count, camera="north", start=MONDAY, **overrides):
    """Return the row of a frame captured `minute` minutes after `start`."""
    time = start + timedelta(minutes=minute)
    uri = f"/in/{camera}/{time:%Y%m%d_%H%M%S%f}.jpg"
    return build_count_row(uri, camera=camera, captured_at=time, count=count, flags=[]) | overrides


def write_counts(directory, rows):
    append_rows(str(directory), rows)
    return directory


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def build_crossing_rows():
    """Return ten-second intervals of two cameras in two hours, with 14 entries and 7 exits."""
    intervals = [
        ("north", "door", 0, 4, 1),
        ("north", "door", 3590, 2, 1),
        ("north", "gate", 0, 0, 1),
        ("north", "door", 3600, 1, 4),
        ("south", "door", 0, 7, 0),
    ]
    return [
        build_count_row(f"/in/{camera}/video.mp4", camera=camera, line=line, entries=entries, exits=exits)
        | {"captured_at": MONDAY + timedelta(seconds=second), "video_seconds": second, "duration_seconds": 10}
        for camera, line, second, entries, exits in intervals
    ]
