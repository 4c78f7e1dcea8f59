from datetime import UTC, datetime, timedelta

import duckdb
import pyarrow.parquet as pq
import pytest

from headcount.errors import FormatError, NotFoundError, OutputExistsError, StorageError
from headcount.schemas.crossings import Crossing
from headcount.tables import count_table, crossing_table
from headcount.tables.crossing_recorder import CrossingRecorder
from headcount.tables.crossing_table import append_crossing_rows, compact_crossing_table, read_crossings

START = datetime(2027, 1, 31, tzinfo=UTC)
ROW = {
    "uri": "a.mp4",
    "version": "1",
    "camera": "north",
    "line": "door",
    "captured_at": START,
    "video_seconds": 0,
    "duration_seconds": 10,
    "entries": 1,
    "exits": 0,
    "content_hash": "a",
    "weights_hash": "old",
    "model": "old-model",
    "scored_at": START,
}
LATER_ROW = ROW | {"entries": 2, "scored_at": START + timedelta(days=1)}
LIVE = {"uri": "live://north", "version": None, "content_hash": None, "video_seconds": None}
OTHER_FILE = {"uri": "b.mp4", "content_hash": "b"}
UNDATED = {"captured_at": None}


def observe_span(start_seconds, duration_seconds):
    return {"captured_at": START + timedelta(seconds=start_seconds), "duration_seconds": duration_seconds}


def read_entries(directory, **selection):
    return sorted(read_crossings(str(directory), **selection)["entries"].to_pylist())


@pytest.mark.parametrize(
    ("first_changes", "later_changes", "expected"),
    [
        pytest.param({}, {"line": "renamed", "captured_at": START + timedelta(hours=1)}, [2], id="recount"),
        pytest.param({}, {"entries": None, "line": None, "error": "unreadable"}, [1], id="error"),
        pytest.param({}, {"uri": "copy.mp4"}, [2], id="copy"),
        pytest.param({}, {"uri": "copy.mp4", "camera": "south"}, [1, 2], id="copy-of-another-camera"),
        pytest.param({}, OTHER_FILE, [1, 2], id="other-content-on-a-whole-minute"),
        pytest.param({"video_seconds": 40}, OTHER_FILE | {"video_seconds": 15}, [2], id="overlap"),
        pytest.param({}, OTHER_FILE | observe_span(2, 8), [1], id="overlap-in-the-first-interval"),
        pytest.param({}, OTHER_FILE | observe_span(2, 8) | {"camera": "south"}, [1, 2], id="overlap-of-two-cameras"),
        pytest.param(observe_span(0, 4), OTHER_FILE | observe_span(4, 6), [1, 2], id="consecutive"),
        pytest.param(observe_span(0, 4), OTHER_FILE | observe_span(1, 9), [1, 2], id="consecutive-with-clock-error"),
        pytest.param({}, {"version": "2", "duration_seconds": 4}, [1], id="shortened"),
        pytest.param({"duration_seconds": 4}, {"version": "2"}, [2], id="grown"),
        pytest.param({}, {"version": "2", "captured_at": START + timedelta(days=1)}, [1, 2], id="overwritten"),
        pytest.param(UNDATED, UNDATED | {"uri": "copy.mp4"}, [1, 2], id="undated-copy"),
        pytest.param(UNDATED, UNDATED | {"version": "2", "content_hash": "b"}, [2], id="undated-overwritten"),
        pytest.param({}, {"version": "2", "content_hash": "b"}, [2], id="transcoded"),
        pytest.param({}, LIVE, [1], id="live-and-recorded"),
        pytest.param({"duration_seconds": 2}, LIVE, [2], id="live-and-partly-recorded"),
        pytest.param(LIVE, LIVE | {"captured_at": START + timedelta(seconds=3), "duration_seconds": 7}, [1], id="two"),
        pytest.param(LIVE, LIVE | {"captured_at": START + timedelta(seconds=10)}, [1, 2], id="live"),
    ],
)
def test_current_rows_survive_repeated_commits_and_compaction(tmp_path, first_changes, later_changes, expected):
    for row in (LATER_ROW | later_changes, ROW | first_changes) * 2:
        append_crossing_rows(str(tmp_path), [row])
    assert read_entries(tmp_path) == expected
    compact_crossing_table(str(tmp_path), min_part_count=2)
    assert read_entries(tmp_path) == expected
    assert len(list(tmp_path.iterdir())) == 1
    assert len(pq.read_table(tmp_path)) == 2


def test_selection_never_returns_a_superseded_row(tmp_path):
    changes = {"camera": "south", "captured_at": START + timedelta(hours=1), "weights_hash": "new", "model": "new"}
    append_crossing_rows(str(tmp_path), [ROW, LATER_ROW | changes])
    assert read_entries(tmp_path, cameras=["north"]) == read_entries(tmp_path, end=changes["captured_at"]) == []
    assert read_entries(tmp_path, cameras=["south"], start=changes["captured_at"]) == [2]
    assert read_entries(tmp_path, models={"old"}) == read_entries(tmp_path, models={"old-model"}) == [1]


def test_a_reader_sees_every_row_during_a_compaction(tmp_path, monkeypatch):
    for index in range(3):
        append_crossing_rows(str(tmp_path), [ROW | UNDATED | {"uri": f"{index}.mp4", "entries": index}])
    prefetch_map = crossing_table.prefetch_map

    def compact_before_reading(*arguments, **options):
        monkeypatch.undo()
        compact_crossing_table(str(tmp_path), min_part_count=2)
        return prefetch_map(*arguments, **options)

    monkeypatch.setattr(crossing_table, "prefetch_map", compact_before_reading)
    assert read_entries(tmp_path) == [0, 1, 2]


def test_other_directories_are_refused(tmp_path):
    with pytest.raises(NotFoundError):
        read_entries(tmp_path / "missing")
    (tmp_path / "notes.txt").write_text("")
    with pytest.raises(FormatError, match="not a crossings table"):
        read_entries(tmp_path)
    with pytest.raises(OutputExistsError, match=r"notes\.txt"):
        crossing_table.resolve_output_directory(str(tmp_path))


def test_the_live_recorder_commits_complete_intervals_inside_the_count_table(tmp_path, monkeypatch):
    count_table.prepare_table(str(tmp_path))
    recorder = CrossingRecorder(
        str(tmp_path), "north", ["door"], source_uri="live://north", model="m", weights_hash="w"
    )
    start_seconds = START.timestamp()
    for offset in (*range(4, 16), *range(25, 33)):
        recorder.add_frame(
            start_seconds + offset, [Crossing("door", "in", start_seconds + 9, "track")] * (offset == 15)
        )

    def fail_write(*arguments):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(crossing_table, "write_part", fail_write)
        with pytest.raises(StorageError):
            recorder.commit_rows()
    recorder.commit_rows()
    assert read_crossings(str(tmp_path))["duration_seconds"].to_pylist() == [6, 5]
    recorder.add_crossings([Crossing("door", "out", start_seconds + 12, "flux")])  # Its interval is already committed.
    recorder.commit_rows(final=True)
    directory = crossing_table.resolve_output_directory(str(tmp_path))
    query = f"SELECT duration_seconds, entries, exits FROM '{directory}/*.parquet' ORDER BY captured_at"
    assert duckdb.sql(query).fetchall() == [(6, 1, 0), (5, 0, 0), (5, 0, 1), (2, 0, 0)]
    assert count_table.validate_table_directory(str(tmp_path))
