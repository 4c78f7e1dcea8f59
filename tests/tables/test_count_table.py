"""The count table under concurrent compaction, writes and kills; its filters, checksums, index and migration."""

import itertools
import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headcount import count_archive, read_counts, repair_table, storage
from headcount.cameras.config import load_cameras
from headcount.errors import FormatError, HeadcountError, NotFoundError, SettingsError
from headcount.inference import counter_pool
from headcount.inference.records import compute_content_hash
from headcount.inference.row_hashes import compute_geometry_hash
from headcount.media.discovery import MEMBER_PATTERN
from headcount.schemas.count_record import CountRecord
from headcount.schemas.summary import RowStatus
from headcount.schemas.tables import COUNT_TABLE
from headcount.tables import compaction, count_parts, count_reader, count_table
from headcount.tables.count_index import CountIndex, RowMatch
from headcount.tables.count_revisions import REVISION_COLUMNS, revise_rows
from support.count_tables import (
    append_rows,
    assert_documented_sql_matches,
    get_shared_counter,
    kill_after_writes,
    write_version_1_part,
)
from support.factories import HALVES, build_count_row, build_zip, encode_image, write_file

START_TIME, FUTURE_TIME = datetime(2027, 1, 30, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)


def write_parts(directory, part_count=8):
    """Each part adds one image, and supersedes the previous part's. Return the table's URI and current rows."""
    for index in range(part_count):
        rows = [build_count_row(f"{index}"), build_count_row(f"{index - 1}", count=2.0, scored_at=FUTURE_TIME)]
        append_rows(str(directory), rows)
    return str(directory), read_counts(directory)


@pytest.mark.parametrize("write_count", [1, 2, 5, 10])
def test_killed_compaction_changes_no_result_and_the_next_one_completes_it(tmp_path, write_count):
    directory, expected = write_parts(tmp_path)
    with kill_after_writes(write_count) as kills:
        compaction.compact_table(directory, 2)
    assert kills
    assert read_counts(directory) == expected
    compaction.compact_table(directory)
    assert read_counts(directory) == expected
    assert (len(pq.read_table(directory)), len(storage.list_files(directory))) == (16, 1)


def test_overlapping_merges_are_deduplicated(tmp_path):
    directory, expected = write_parts(tmp_path)
    files = storage.list_files(directory)
    with patch.object(storage, "remove_files"):
        compaction.merge_parts(directory, files[:6])
        compaction.merge_parts(directory, files[3:])
    assert read_counts(directory) == expected
    compaction.compact_table(directory, 2)
    assert (read_counts(directory), len(pq.read_table(directory))) == (expected, 16)


@pytest.mark.parametrize("is_listing_incomplete", [False, True])
def test_compaction_during_a_read_loses_no_rows(tmp_path, is_listing_incomplete):
    directory, expected = write_parts(tmp_path)
    old_parts = count_parts.list_count_parts(directory)
    compaction.compact_table(directory, 2)
    new_parts = count_parts.list_count_parts(directory)
    listings = [[], new_parts] if is_listing_incomplete else [old_parts, old_parts, new_parts, new_parts]
    with patch.object(count_reader, "list_count_parts", side_effect=listings * 2):
        assert read_counts(directory) == expected
        assert len(pa.concat_tables(count_reader.scan_rows(directory))) == 16


@pytest.mark.parametrize("is_compacting", [False, True])
def test_readers_see_every_committed_row_during_writes(tmp_path, is_compacting):
    directory, committed_count, stop_event = str(tmp_path), 0, threading.Event()
    count_table.prepare_table(directory)

    def append_until_stopped():
        nonlocal committed_count
        while not stop_event.wait(0.01):
            append_rows(directory, [build_count_row(f"{committed_count}")])
            committed_count += 1

    def compact_until_stopped():
        while is_compacting and not stop_event.wait(0.02):
            compaction.compact_table(directory, 3)

    def read_with_duckdb(path):
        return duckdb.sql(f"select uri from '{path}/*.parquet'").fetchall()

    readers = [read_counts] if is_compacting else [read_counts, pq.read_table, pd.read_parquet, read_with_duckdb]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(loop) for loop in (append_until_stopped, compact_until_stopped, compact_until_stopped)]
        try:
            while committed_count < 60 and not futures[0].done():
                for reader in readers:
                    count_before_read = committed_count
                    assert len(reader(directory)) >= count_before_read
        finally:
            stop_event.set()
    assert [future.result() for future in futures] == [None] * 3
    assert len(read_counts(directory)) == committed_count


@pytest.fixture(scope="module")
def dated_table(tmp_path_factory):
    """Three cameras with a frame every 6 hours for 4 days, and one row with no time."""
    directory = str(tmp_path_factory.mktemp("counts"))
    rows = [
        build_count_row(f"{camera}/{index}", camera=camera, captured_at=START_TIME + timedelta(hours=6 * index))
        for camera in "abc"
        for index in range(16)
    ]
    append_rows(directory, [*rows, build_count_row("undated", camera="a")])
    return directory


@given(st.none() | st.lists(st.sampled_from("abx")), *[st.none() | st.integers(-6, 102)] * 2)
def test_filters_select_the_same_rows_and_read_only_their_days(dated_table, cameras, start_hour, length_hours):
    start = None if start_hour is None else START_TIME + timedelta(hours=start_hour)
    end = None if length_hours is None else (start or START_TIME) + timedelta(hours=abs(length_hours) + 1)
    expected = [
        row
        for row in read_counts(dated_table).to_pylist()
        if (cameras is None or row["camera"] in cameras)
        and (not start or (row["captured_at"] and row["captured_at"] >= start))
        and (not end or (row["captured_at"] and row["captured_at"] < end))
    ]
    with (
        patch.object(count_reader, "_CHUNK_BYTES", 1),
        patch.object(count_reader, "read_count_part", wraps=count_parts.read_count_part) as read_part,
    ):
        assert (
            read_counts(dated_table, cameras=cameras, start=start, end=end and end.isoformat()).to_pylist() == expected
        )
    for call in read_part.call_args_list if start or end else ():
        (day,) = map(count_parts.to_date, call.args[0].days)
        assert (start or START_TIME).date() <= day <= ((end or FUTURE_TIME) - timedelta(seconds=1)).date()


def test_compaction_splits_a_part_that_spans_months(tmp_path):
    times = [None, START_TIME, START_TIME + timedelta(days=3)]
    count_table.append_row_groups(str(tmp_path), [[build_count_row(f"{time}", captured_at=time) for time in times]])
    expected = read_counts(tmp_path)
    compaction.compact_table(str(tmp_path), 1)
    assert (read_counts(tmp_path), len(expected)) == (expected, 3)
    assert sorted(path.name.split("-")[1] for path in tmp_path.iterdir()) == ["20270130", "20270202", "undated"]


def test_repeated_content_is_flagged_across_parts(tmp_path):
    for index, (camera, content_hash) in enumerate(["a1", "b1", "a1", "a2", "a1"]):
        time = START_TIME + timedelta(minutes=index)
        row = build_count_row(f"{index}", camera=camera, content_hash=content_hash, captured_at=time, flags=[])
        append_rows(str(tmp_path), [row])
    assert read_counts(tmp_path)["flags"].to_pylist() == [[], [], ["duplicate-frame"], [], []]


@pytest.mark.parametrize("is_read_by_ranges", [False, True])
def test_no_flipped_bit_changes_a_count_in_silence(tmp_path, monkeypatch, is_read_by_ranges):
    monkeypatch.setattr(count_parts, "_MAX_SINGLE_REQUEST_BYTES", 0 if is_read_by_ranges else 2**21)
    append_rows(str(tmp_path), [build_count_row(f"{index}", count=index / 7) for index in range(500)])
    (path,), expected, rng = tmp_path.iterdir(), read_counts(tmp_path, ["count"]), random.Random(0)
    data, messages = path.read_bytes(), []
    for offset in rng.sample(range(len(data)), 60):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :])
        try:
            assert read_counts(tmp_path, ["count"]) == expected
        except FormatError as error:
            messages.append(str(error))
    assert len(messages) >= (30 if is_read_by_ranges else 60)
    assert all(path.name in message and "headcount repair" in message for message in messages)


@pytest.mark.parametrize("target", [b"captured_at", b"count", b"signature-0"])
def test_repair_recovers_exact_rows_unless_a_column_is_lost(tmp_path, target):
    row = build_count_row("a", captured_at=START_TIME, view_signature=b"signature-0")
    append_rows(str(tmp_path), [row])
    (path,), columns = tmp_path.iterdir(), ["uri", "count", "captured_at"]
    expected, data = read_counts(tmp_path, columns), bytearray(path.read_bytes())
    data[data.index(target)] ^= 1  # In the footer's schema, or in the signature's page.
    path.write_bytes(data)
    row_count = int(target.startswith(b"signature"))
    assert repair_table(tmp_path).recovered_row_count == row_count
    assert read_counts(tmp_path, columns) == expected[:row_count]


STATUS_BY_ERROR_CODE = {
    None: RowStatus.COMPLETE,
    "invalid-image": RowStatus.PERMANENT_ERROR,
    "not-found": RowStatus.RETRYABLE_ERROR,
    "worker-crashed": RowStatus.RETRYABLE_ERROR,
}
URIS = ["/a.jpg", "/b.jpg", "/é.jpg"]
ROWS = st.builds(
    lambda row, code: row | {"error": code, "error_code": code, "count": None if code else 1.0},
    st.fixed_dictionaries(
        {"uri": st.sampled_from(URIS), "version": st.sampled_from("112"), "weights_hash": st.sampled_from("wwx")}
    ),
    st.sampled_from(list(STATUS_BY_ERROR_CODE)),
)


@given(st.lists(ROWS, max_size=12), st.randoms())
def test_status_is_that_of_the_newest_row_with_the_same_weights(tmp_path_factory, rows, random):
    def compare_rows(stored):
        return pc.equal(stored["weights_hash"], "w").to_numpy().astype(np.uint8) | RowMatch.SAME_SETTINGS

    directory = str(tmp_path_factory.mktemp("counts"))
    log = [build_count_row(**row, scored_at=FUTURE_TIME + timedelta(index)) for index, row in enumerate(rows)]
    append_rows(directory, random.sample(log, len(log)))
    expected = dict.fromkeys(URIS, RowStatus.NEW) | {
        row["uri"]: STATUS_BY_ERROR_CODE[row["error_code"]] if row["version"] == "1" else RowStatus.NEW
        for row in rows
        if row["weights_hash"] == "w"
    }
    statuses = CountIndex(directory, compare_rows, MEMBER_PATTERN).get_statuses(URIS, ["1"] * 3)
    assert statuses.tolist() == list(expected.values())


def test_new_row_supersedes_a_row_with_a_future_timestamp(tmp_path):
    previous = dict.fromkeys(REVISION_COLUMNS) | build_count_row("a", scored_at=FUTURE_TIME)
    row = CountRecord("a", "m", count=5.0, captured_at=START_TIME, version="1").to_row("w", "s")
    count_table.append_row_groups(str(tmp_path), [[previous], revise_rows(row, [previous])])
    assert read_counts(tmp_path)["count"].to_pylist() == [5]


def test_stored_hashes_are_pinned(tmp_path):
    camera = load_cameras(write_file(tmp_path / "z.json", json.dumps({"cameras": {"a": HALVES}})))["a"]
    assert (compute_content_hash(b"frame"), compute_geometry_hash(camera)) == ("b09e8f1262c87736", "a174684bc21b869f")


def write_version_1_history(directory):
    """Return the (uri, count, error_code) of the current rows."""
    noon, error = START_TIME + timedelta(hours=12), {"count": None, "error": "the file is empty"}
    rows = [
        build_count_row("snapshot", captured_at=START_TIME),
        build_count_row("snapshot", captured_at=noon, version="2", count=2.0),
        build_count_row("new time zone", captured_at=START_TIME - timedelta(days=5)),
        build_count_row("new time zone", captured_at=noon, count=3.0),
        build_count_row("two models", captured_at=noon),
        build_count_row("two models", captured_at=noon, model="other", weights_hash="x", count=4.0),
        build_count_row("outage", captured_at=noon, count=5.0),
        build_count_row("outage", count=None, error="cannot read it"),
        build_count_row("shortened.mp4#t=1", captured_at=noon, count=6.0),
        build_count_row("shortened.mp4#t=1", count=None),
        build_count_row("repaired.zip", **error),
        build_count_row("repaired.zip", count=None),
        build_count_row("corrupt", **error),
        build_count_row("crashed", count=None, error="cannot count it"),
        build_count_row("denied", count=None, error="cannot read it"),
    ]
    rows = [row | {"scored_at": START_TIME + timedelta(index)} for index, row in enumerate(rows)]
    for index in range(3):
        write_version_1_part(directory / f"counts-2027{index}-0.parquet", rows[index::3])
    return [
        ("corrupt", None, "invalid-image"),
        ("crashed", None, "worker-crashed"),
        ("denied", None, "storage-error"),
        ("new time zone", 3, None),
        ("outage", 5, None),
        ("shortened.mp4#t=1", 6, None),
        ("snapshot", 1, None),
        ("snapshot", 2, None),
        ("two models", 4, None),
    ]


def test_migration_survives_a_kill_at_every_write(tmp_path):
    expected, raw_row_counts = write_version_1_history(tmp_path / "original"), set()

    def read_rows(directory):
        return [tuple(row.values()) for row in read_counts(directory, ["uri", "count", "error_code"]).to_pylist()]

    for write_count in itertools.count():
        directory = shutil.copytree(tmp_path / "original", tmp_path / str(write_count))
        with kill_after_writes(write_count) as kills:
            count_table.prepare_table(str(directory))
        assert read_rows(directory) == expected
        count_table.prepare_table(str(directory))
        compaction.compact_table(str(directory))
        assert read_rows(directory) == expected
        raw_row_counts.add(len(pq.read_table(directory)))
        if not kills:
            break
    assert (write_count > 6, len(raw_row_counts)) == (True, 1)
    assert len(pd.read_parquet(directory)) == len(duckdb.sql(f"FROM '{directory}/*.parquet'").df()) in raw_row_counts
    assert_documented_sql_matches(directory)


@pytest.mark.parametrize("has_cameras", [False, True])
def test_version_1_frame_is_not_doubled_by_a_copy_or_stripped_of_its_settings(
    tmp_path, photo, monkeypatch, has_cameras
):
    monkeypatch.setattr(counter_pool, "Counter", get_shared_counter)
    name, jpegs = "20270101_120000.jpg", [encode_image(photo.resize((size, 48)), "JPEG") for size in (64, 80)]
    original, output = write_file(tmp_path / "in/north" / name, jpegs[0]), tmp_path / "out"
    zones = write_file(tmp_path / "z.toml", "[cameras.north]\n[cameras.south]") if has_cameras else None
    count_archive(tmp_path / "in", tmp_path / "new", model="mcnn-a", zones=zones, timezone="UTC")
    write_version_1_part(output / "counts-1-0.parquet", read_counts(tmp_path / "new").to_pylist())
    with pytest.raises(SettingsError, match="pass their --zones, --camera or --timezone once"):
        count_archive(tmp_path / "in", output, model="mcnn-b")
    assert count_archive(tmp_path / "in", output, model="mcnn-a", zones=zones, timezone="UTC").succeeded == 0

    original.unlink()
    write_file(tmp_path / "in/day.zip", build_zip([(name, jpegs[0])]))
    write_file(tmp_path / "in/south" / name, jpegs[1])
    assert count_archive(tmp_path / "in", output, model="mcnn-b").succeeded == 2
    rows = read_counts(output, ["original_uri", "camera", "model"]).to_pydict()
    assert rows["original_uri"] == [str(original), str(tmp_path / "in/south" / name)]
    assert (rows["camera"], rows["model"]) == (["north", "south"] if has_cameras else [None] * 2, ["mcnn-b"] * 2)


@pytest.mark.parametrize(("model", "name"), [("mcnn-a", "20270101_120000.bmp"), ("mcnn-b", "s_20270101_120000.bmp")])
def test_version_1_count_survives_another_frame_of_the_same_time_and_size(tmp_path, photo, monkeypatch, model, name):
    monkeypatch.setattr(counter_pool, "Counter", get_shared_counter)
    data = [encode_image(image.resize((160, 120)), "BMP") for image in (photo, photo.crop((0, 0, 2, 2)))]
    original = write_file(tmp_path / "north/20270101_120000.bmp", data[0])
    count_archive(original, tmp_path / "new", model="mcnn-a", timezone="UTC")
    write_version_1_part(tmp_path / "out/counts-1-0.parquet", read_counts(tmp_path / "new").to_pylist())
    other = write_file(tmp_path / "south" / name, data[1])
    count_archive(other, tmp_path / "out", model=model, timezone="UTC")
    assert read_counts(tmp_path / "out")["uri"].to_pylist() == [str(original), str(other)]


@pytest.mark.parametrize("listing_count", [1, 2])
def test_migration_during_a_read_loses_no_rows(tmp_path, listing_count):
    expected, listings = write_version_1_history(tmp_path), itertools.count(1)

    def list_then_migrate(directory):
        parts = count_parts.list_count_parts(directory)
        if next(listings) == listing_count:
            count_table.prepare_table(directory)
        return parts

    with patch.object(count_reader, "list_count_parts", list_then_migrate):
        assert len(read_counts(tmp_path)) == len(expected)


def test_count_record_provides_every_column():
    assert set(CountRecord("a", "m").to_row("w", "s")) == set(COUNT_TABLE.schema.names)


def test_each_error_class_has_its_own_code():
    error_classes = [HeadcountError]
    for error_class in error_classes:
        error_classes += (cls for cls in error_class.__subclasses__() if cls.__module__ == "headcount.errors")
    assert len({error_class.code for error_class in error_classes}) == len(error_classes) > 10


def test_read_counts_rejects_newer_foreign_and_missing_tables(table, tmp_path):
    metadata = {"headcount": '{"format": "count table", "format_version": 3}'}
    pq.write_table(pq.read_table(table).replace_schema_metadata(metadata), tmp_path / "counts-1.parquet")
    for location, error_class, message in (
        (tmp_path, FormatError, "format version 3"),
        (table, FormatError, "not part of a count table"),
        (tmp_path / "missing", NotFoundError, "no such"),
    ):
        with pytest.raises(error_class, match=message):
            read_counts(location)
