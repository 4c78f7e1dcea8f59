"""Which rows of a count table are one frame, and which settings and models cause a recount."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from headcount import count_archive, read_counts
from headcount.inference import counter_pool
from headcount.inference.count_options import CameraArguments
from headcount.models.model_directory import load_model, save_model
from headcount.pipelines import count, count_planner
from headcount.tables.count_settings import read_settings_history
from support.count_tables import assert_documented_sql_matches, write_zones
from support.factories import (
    HALVES,
    build_tar,
    build_zip,
    encode_image,
    write_file,
    write_video,
)

TESTS_DIRECTORY = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("share_counters")


def test_new_default_weights_keep_one_row_for_each_frame_and_one_series(headcount, tmp_path, photo, monkeypatch):
    source, output, jpeg = tmp_path / "in/north", tmp_path / "out", encode_image(photo, "JPEG")
    for day in ("20270101", "20270102"):
        write_file(source / f"{day}_100000.jpg", jpeg)
        write_file(source / f"{day}.zip", build_zip([(f"{day}_110000.jpg", jpeg)]))
        write_video(source / f"{day}_120000.mkv", [np.asarray(photo)] * 2, [0, 1000])
    arguments = CameraArguments(recording={"timezone": "UTC"})
    old_default = replace(
        load_model(TESTS_DIRECTORY / "fixtures/v1/bucket/models/mobilenet"), name=load_model("default").name
    )
    with monkeypatch.context() as scoped_patch:
        scoped_patch.setattr(counter_pool, "load_model", lambda name: old_default)
        assert count.run_counting([source], output, camera_arguments=arguments).succeeded == 8
    old_rows = read_counts(output).to_pylist()
    for path in source.glob("20270101*"):
        path.unlink()

    assert [count.run_counting([source], output, camera_arguments=arguments).succeeded for _ in range(2)] == [4, 0]
    rows = read_counts(output).to_pylist()
    assert [row["uri"] for row in rows] == [row["uri"] for row in old_rows]
    assert rows[:4] == old_rows[:4]
    assert {row["weights_hash"] for row in rows[4:]} == {load_model("default").manifest.weights_hash}
    assert_documented_sql_matches(output)
    assert headcount("report", output, tmp_path / "report.csv").status == 0
    report = pd.read_csv(tmp_path / "report.csv")
    assert report.groupby("camera").size().to_dict() == {"north": 8}


def test_editing_a_zone_recounts_only_that_camera(headcount, tmp_path, photo):
    jpeg = encode_image(photo, "JPEG")
    for name, data in (
        ("north/1.jpg", jpeg),
        ("south/1.jpg", jpeg),
        ("a.tar", build_tar([("north/2.jpg", jpeg), ("south/2.jpg", jpeg)])),
    ):
        write_file(tmp_path / "in" / name, data)

    def list_counted_cameras(north_settings):
        zones = write_file(tmp_path / "z.json", json.dumps({"cameras": {"north": north_settings, "south": HALVES}}))
        records = headcount("count", tmp_path / "in", "--out", tmp_path / "out", "--zones", zones, "--json").lines
        return [record["camera"] for record in records]

    edited_settings = HALVES | {"ignore_xy": [[[0, 0], [99, 0], [0, 99]]]}
    assert len(list_counted_cameras(HALVES)) == 4
    assert [list_counted_cameras(edited_settings) for _ in range(2)] == [["north"] * 2, []]
    for row in read_counts(tmp_path / "out").to_pylist():
        assert sum(zone["count"] for zone in row["zones"]) == pytest.approx(row["count"])


def test_a_model_is_its_weights_and_each_frame_has_one_row(tmp_path, jpegs):
    source, output = write_file(tmp_path / "in/a.jpg", jpegs[0]), tmp_path / "out"
    save_model(str(tmp_path / "first"), load_model("mcnn-a"))
    assert [count_archive(source, output, model=model).succeeded for model in (tmp_path / "first", "mcnn-b")] == [1, 1]
    (tmp_path / "first").rename(tmp_path / "renamed")
    assert [count_archive(source, output, model=model).succeeded for model in (tmp_path / "renamed", "mcnn-a")] == [
        0,
        0,
    ]
    assert read_counts(output)["model"].to_pylist() == ["mcnn-b"]
    for model in ("mcnn-a", tmp_path / "first", tmp_path / "renamed", load_model("mcnn-a").manifest.weights_hash):
        assert read_counts(output, model=model)["model"].to_pylist() == [str(tmp_path / "first")]


def test_camera_model_overrides_the_run_model(headcount, tmp_path, jpegs):
    for name in ("north", "south"):
        write_file(tmp_path / f"in/{name}/a.jpg", jpegs[0])
    command = ("count", tmp_path / "in", "--model", "mcnn-b", "--json")
    zones, output = ("--zones", write_zones(tmp_path, north={"model": "mcnn-a"}, south={})), ("--out", tmp_path / "out")
    for options in (zones, (*zones, *output)):
        assert [line["model"] for line in headcount(*command, *options).lines] == ["mcnn-a", "mcnn-b"]
    assert headcount(*command, *output).lines == []
    write_zones(tmp_path, north={"model": "mcnn-a"}, south={"model": "mcnn-a"})
    assert [line["camera"] for line in headcount(*command, *zones, *output).lines] == ["south"]
    write_zones(tmp_path, north={"model": "missing"})
    assert headcount(*command, *zones, *output).matches_error("the camera 'north'", "no model")


def test_each_source_keeps_its_own_stored_settings(tmp_path, jpegs):
    for index, name in enumerate(("a", "b")):
        write_file(tmp_path / f"in/{name}/20270101_120000.jpg", jpegs[index])
    count_archive(tmp_path / "in/a", tmp_path / "out", camera="gate", timezone="Asia/Tokyo")
    count_archive(tmp_path / "in/b", tmp_path / "out", timezone="UTC")
    write_file(tmp_path / "in/a/20270102_120000.jpg", jpegs[2])
    assert [count_archive(tmp_path / name, tmp_path / "out").succeeded for name in ("in", "in/a", "in/b")] == [1, 0, 0]
    rows = read_counts(tmp_path / "out").to_pylist()
    assert [(row["camera"], row["captured_at"].hour) for row in rows] == [("gate", 3), ("gate", 3), (None, 12)]


def test_stored_settings_have_a_history_and_no_secret(tmp_path, jpegs):
    source, output = write_file(tmp_path / "north/20270101_120000.jpg", jpegs[0]), tmp_path / "out"
    for index, polygon_xy in enumerate(([[0, 0], [99, 0], [0, 99]], [[0, 0], [200, 0], [0, 99]])):
        north = HALVES | {"ignore_xy": [polygon_xy], "stream_url": "rtsp://user:secret@camera.example/stream"}
        count_archive(source, output, zones=write_zones(tmp_path, north=north))
        version = read_settings_history(str(output)).camera_versions[index]
        assert read_counts(output)["geometry_hash"].to_pylist() == [version.geometry_hash]
    assert len(set(pq.read_table(output)["geometry_hash"].to_pylist())) == 2
    assert not any(b"secret" in path.read_bytes() for path in output.rglob("*") if path.is_file())


def test_copies_are_one_frame_unless_they_have_different_cameras(tmp_path, jpegs):
    original = write_file(tmp_path / "in/north/20270101_120000.jpg", jpegs[0])
    count_archive(tmp_path / "in", tmp_path / "out", timezone="UTC")
    write_file(tmp_path / "in/south" / original.name, jpegs[0])
    (tmp_path / "in/latest").symlink_to("north")
    count_archive(tmp_path / "in", tmp_path / "out")
    assert read_counts(tmp_path / "out", ["original_uri"]).to_pylist() == [{"original_uri": str(original)}]
    count_archive(tmp_path / "in", tmp_path / "out", zones=write_zones(tmp_path, north={}, south={}))
    assert sorted(read_counts(tmp_path / "out")["camera"].to_pylist()) == ["north", "south"]
    assert_documented_sql_matches(tmp_path / "out")


def test_renamed_camera_leaves_no_row_under_its_old_name(tmp_path, jpegs):
    source = write_file(tmp_path / "in/20270101_120000.jpg", jpegs[0])
    for camera in ("old", "new"):
        count_archive(source, tmp_path / "out", camera=camera, timezone="UTC")
    assert [len(read_counts(tmp_path / "out", cameras=cameras)) for cameras in ("old", ["new"], None)] == [0, 1, 1]


def test_renamed_camera_retracts_the_rows_of_deleted_copies(tmp_path, jpegs):
    name, source, output = "20270101_120000.jpg", tmp_path / "in", tmp_path / "out"
    original = write_file(source / "north" / name, jpegs[0])
    write_file(source / "south" / name, jpegs[0])
    count_archive(source, output, zones=write_zones(tmp_path, north={}, south={}))
    write_file(source / "north/day.zip", build_zip([(name, jpegs[0])]))
    original.unlink()
    count_archive(source, output)
    count_archive(source, output, zones=write_zones(tmp_path, gate={"match": "north/*"}, south={}))
    assert read_counts(output)["camera"].to_pylist() == ["gate", "south"]
    assert_documented_sql_matches(output)


def test_copy_that_gets_another_camera_keeps_the_row_of_its_original(tmp_path, jpegs):
    source, output = tmp_path / "in", tmp_path / "out"
    for directory in ("north", "south"):
        write_file(source / directory / "20270101_120000.jpg", jpegs[0])
        count_archive(source, output, zones=write_zones(tmp_path, north={}))
    count_archive(source, output, zones=write_zones(tmp_path, north={}, south={}))
    assert read_counts(output)["camera"].to_pylist() == ["north", "south"]


@pytest.mark.parametrize(("timezone", "first_hour"), [("Etc/GMT+1", 11), ("Etc/GMT-1", 9)])
def test_time_zone_change_keeps_every_frame_of_a_frozen_camera(tmp_path, jpegs, monkeypatch, timezone, first_hour):
    monkeypatch.setattr(count_planner, "MAX_IMAGES_PER_TASK", 1)
    for hour in (10, 11, 12):
        write_file(tmp_path / f"in/20270101_{hour}0000.jpg", jpegs[0])
    for name in ("UTC", timezone):
        count_archive(tmp_path / "in", tmp_path / "out", timezone=name)
    hours = [time.hour for time in read_counts(tmp_path / "out")["captured_at"].to_pylist()]
    assert hours == list(range(first_hour, first_hour + 3))


@pytest.mark.parametrize("fault", ["dead link", "frame size"])
def test_failed_recount_keeps_the_count(tmp_path, jpegs, fault):
    image, output = write_file(tmp_path / "north/20270101_120000.jpg", jpegs[0]), tmp_path / "out"
    count_archive(image.parent, output, zones=write_zones(tmp_path, north=HALVES))
    expected = read_counts(output)
    if fault == "dead link":
        image.unlink()
        image.symlink_to("missing")
    zones = write_zones(tmp_path, north=HALVES | {"frame_wh": [320, 320]})
    assert count_archive(image.parent, output, zones=zones, max_failed_fraction=1).failed == 1
    assert read_counts(output) == expected
    assert_documented_sql_matches(output)
