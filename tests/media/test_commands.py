"""The recording settings, flags and warnings, through the `count` command."""

import zipfile

import numpy as np
from PIL import Image

from headcount import count_archive, count_files, read_counts
from support.factories import encode_image, write_file, write_video
from support.videos import generate_frames


def test_recording_flags_reach_the_frames(headcount, tmp_path):
    jpegs = [encode_image(Image.fromarray(frame), "JPEG") for frame in generate_frames(6)]
    write_file(tmp_path / "20270131_180000.mjpeg", b"".join(jpegs))
    write_file(tmp_path / "index.XML", "<index/>")
    result = headcount("count", tmp_path, "--json")
    assert (result.status, "--frame-rate" in result.lines[0]["error"]) == (1, True)
    flags = ("--frame-rate", 5, "--capture-interval", 10, "--timezone", "UTC", "--time-pattern", "%Y%m%d_%H")
    result = headcount("count", tmp_path, "--json", *flags)
    assert [line["captured_at"] for line in result.lines] == ["2027-01-31T18:00:00+00:00", "2027-01-31T18:00:50+00:00"]
    assert "1 .xml" in result.err


def test_named_video_with_an_unknown_suffix_is_counted(headcount, tmp_path):
    path = write_video(tmp_path / "a.mkv", generate_frames(11), range(0, 1100, 100)).rename(tmp_path / "a.rec")
    assert [line["video_seconds"] for line in headcount("count", path, "--json").lines] == [0, 1]


def test_repeated_frames_are_flagged(headcount, tmp_path, photo, counter):
    for hour, image in enumerate([photo, photo, photo.rotate(180)]):
        write_file(tmp_path / f"stills/{hour}.jpg", encode_image(image, "JPEG", comment=str(hour)))
    lines = headcount("count", tmp_path / "stills", "--json").lines
    assert ["duplicate-frame" in line["flags"] for line in lines] == [False, True, False]
    video = write_video(tmp_path / "a.avi", [np.asarray(photo)] * 11, range(0, 1100, 100), "ffv1")
    assert ["duplicate-frame" in result.flags for result in counter.count_video(video)] == [False, True]


def test_ambiguous_names_and_several_series_get_warnings(headcount, tmp_path, photo):
    for name in ("cam1_2027-01-31_03_18_04_05", "cam2_2027-01-31_18-04-05"):
        write_file(tmp_path / f"{name}.jpg", encode_image(photo.resize((16, 16)), "JPEG"))
    result = headcount("count", tmp_path, "--json", "--timezone", "UTC")
    assert [line["captured_at"] for line in result.lines] == [None, "2027-01-31T18:04:05+00:00"]
    assert "two groups of digits" in result.err
    assert "several series (cam1*, cam2*)" in result.err


def test_table_has_the_same_results_as_printed_output(tmp_path, photo):
    directory, table, photo = tmp_path / "in", tmp_path / "counts", photo.resize((64, 48))
    for hour in range(2):
        write_file(directory / f"20270131_1{hour}0000.jpg", encode_image(photo, "JPEG", comment=str(hour)))
    write_file(directory / "index.xml", "<index/>")
    with zipfile.ZipFile(directory / "day.zip", "w") as archive:
        archive.writestr("20270131_120000.jpg", encode_image(photo.rotate(180), "JPEG"))
        archive.writestr("notes.txt", "text")
    video = write_video(tmp_path / "a.mkv", generate_frames(11), range(0, 1100, 100))
    sources = [directory, video.rename(tmp_path / "20270131_180000.rec")]
    arguments = {"timezone": "UTC", "capture_interval_seconds": 10}
    printed, summary = count_files(sources, **arguments), count_archive(sources, table, **arguments)
    rows = sorted(read_counts(table).to_pylist(), key=lambda row: row["captured_at"])
    assert [(f"{row['captured_at']:%T}", "duplicate-frame" in row["flags"]) for row in rows] == [
        ("10:00:00", False),
        ("11:00:00", True),
        ("12:00:00", False),
        ("18:00:00", False),
        ("18:01:40", False),
    ]
    assert {row["uri"]: (row["captured_at"], tuple(row["flags"]), row["count"]) for row in rows} == {
        record.uri: (record.captured_at, record.flags, record.count) for record in printed.records
    }
    assert summary.skipped_by_suffix == printed.summary.skipped_by_suffix == {".xml": 1, ".txt": 1}
    assert summary.new_archives == printed.summary.new_archives == 2
    repeated = count_archive(sources, table, **arguments)
    assert (repeated.new_archives, repeated.succeeded, repeated.unchanged) == (0, 0, 5)
    assert count_archive(sources, table, frame_interval_seconds=0.5, **arguments).succeeded == 3
