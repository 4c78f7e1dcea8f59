"""`count --out` in one process."""

import gzip
import json
from unittest.mock import patch

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from PIL import Image

from headcount import count_archive, read_counts, storage
from headcount.errors import ClusterError, ErrorCode
from headcount.inference.count_options import CountOptions
from headcount.inference.counter import Counter
from headcount.inference.counter_pool import CameraModels
from headcount.pipelines import count_planner, count_worker, executor, run_summary
from headcount.pipelines.count_targets import CountTargets
from headcount.pipelines.executor import TaskAttempt
from headcount.storage.local import LocalStore
from headcount.tables.count_parts import write_count_part
from headcount.tables.count_reader import scan_rows
from support.count_tables import assert_documented_sql_matches
from support.factories import (
    build_tar,
    build_zip,
    encode_image,
    write_file,
    write_video,
)

pytestmark = pytest.mark.usefixtures("share_counters")


def test_changed_region_of_interest_causes_a_recount(headcount, tmp_path, photo, counter):
    image, left_half = write_file(tmp_path / "a.jpg", encode_image(photo, "JPEG")), np.indices((240, 320))[1] < 160
    mask = write_file(tmp_path / "mask.png", encode_image(Image.fromarray(left_half), "PNG"))
    headcount("count", image, "--out", tmp_path / "out")
    headcount("count", image, "--out", tmp_path / "out", "--roi", mask)
    density = counter.count(image).density
    expected = pytest.approx(density[:, : density.shape[1] // 2].sum(), abs=0.01)
    assert read_counts(tmp_path / "out")["count"].to_pylist() == [expected]
    assert headcount("count", image, "--roi", mask, "--json").lines[0]["count"] == expected


def test_file_with_a_non_utf8_name_is_counted_once(tmp_path, jpegs):
    for name in ("caf\udce9.jpg", "café.jpg"):
        write_file(tmp_path / "in" / name, jpegs[0])
    assert [count_archive(tmp_path / "in", tmp_path / "out").succeeded for _ in range(2)] == [2, 0]


def test_unreadable_file_is_retried(headcount, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").symlink_to("missing")
    for _ in range(2):
        assert headcount("count", tmp_path / "in", "--out", tmp_path / "out").matches_error("1 of 1 image failed")


def test_exit_status_distinguishes_new_failures_from_stored_ones(headcount, tmp_path, photo):
    for index in range(60):
        write_file(tmp_path / f"in/{index}.jpg", encode_image(photo.resize((16, 16)), "JPEG"))
    (tmp_path / "in/link.jpg").symlink_to("missing")
    command = ("count", tmp_path / "in", "--out", tmp_path / "out")
    assert [headcount(*command).status for _ in range(2)] == [0, 0]
    write_file(tmp_path / "in/new/a.jpg", b"")
    assert [headcount(*command).status for _ in range(2)] == [1, 0]
    assert headcount("count", tmp_path / "in/new", "--out", tmp_path / "out").status == 1


def test_archive_members_are_counted_once_and_a_repair_clears_the_error(headcount, tmp_path, photo):
    images = [(f"{index}.jpg", encode_image(photo.crop((index, 0, 64, 48)), "JPEG")) for index in range(7)]
    tar_bytes, output = build_tar(images), tmp_path / "out"
    write_file(tmp_path / "in/a.tar", tar_bytes[: tar_bytes.index(b"5.jpg")])
    write_file(tmp_path / "in/logs.zip", build_zip([("a.txt", b"")]))
    command = ("count", tmp_path / "in", "--out", output, "--json")

    def list_names(rows):
        return sorted(row["uri"].rpartition("/")[2] for row in rows)

    assert list_names(headcount(*command).lines) == [*(name for name, _ in images[:5]), "a.tar"]
    assert headcount(*command, "--dry-run").lines[0].items() >= {"new_archives": 0, "unchanged": 6}.items()
    write_file(tmp_path / "in/a.tar", tar_bytes)
    assert len(headcount(*command).lines) == 7
    expected_names = [name for name, _ in images]
    assert list_names(read_counts(output).to_pylist()) == expected_names
    assert_documented_sql_matches(output)

    (output / "_containers.json").unlink()
    for part in output.glob("*.parquet"):  # Simulate a run that was killed before its last commit.
        rows = pq.read_table(part)
        write_count_part(str(output), rows.filter(pc.field("width").is_null() | (pc.field("width") > 59)))
        part.unlink()
    assert [list_names(headcount(*command).lines) for _ in range(2)] == [["5.jpg", "6.jpg"], []]
    assert len(read_counts(output)) == 7


def test_dry_run_writes_nothing_and_a_real_run_writes_its_summary(headcount, scenes, tmp_path):
    command, output = ("count", scenes, "--out", tmp_path / "out"), tmp_path / "out"
    assert "Would count 4 images" in headcount(*command, "--dry-run", "--prefix", "test").out
    assert "Would preprocess 16 images" in headcount("preprocess", scenes, output, "--dry-run").out
    assert not output.exists()
    assert (headcount(*command, "--until", "2020-01-01").status, len(read_counts(output))) == (0, 0)
    headcount(*command, "--since", "1d")
    summary = json.loads((output / "_runs/latest.json").read_text())
    assert summary.items() >= {"status": "finished", "succeeded": 16, "failed": 0}.items()
    assert summary["people"] == pytest.approx(sum(read_counts(output)["count"].to_pylist()))
    assert len(list(output.glob("_runs/2*.json"))) == 2


def test_small_run_does_not_start_ray_unless_the_previous_one_was_killed(tmp_path, jpegs, monkeypatch):
    def refuse_connection(address):
        raise ClusterError("Ray was started")

    monkeypatch.setattr(executor.ray_session, "connect_ray", refuse_connection)
    write_file(tmp_path / "in/a.jpg", jpegs[0])
    assert count_archive(tmp_path / "in", tmp_path / "out").succeeded == 1
    write_file(tmp_path / "in/b.jpg", jpegs[1])
    write_file(tmp_path / "out/_runs/latest.json", '{"command": "count", "status": "running"}')
    with pytest.raises(ClusterError, match="Ray was started"):
        count_archive(tmp_path / "in", tmp_path / "out")


def test_video_frames_are_counted_once_and_never_deleted(headcount, tmp_path, photo):
    frames = [np.roll(np.asarray(photo)[:64, :64], step, 1) for step in range(60)]
    path, output = tmp_path / "in/a.mkv", tmp_path / "out"
    video_bytes = write_video(path, frames, range(0, 60_000, 1000), g="5").read_bytes()

    def count_video(interval_seconds):
        """Return the number of new records, and the time of each current row."""
        records = headcount("count", path.parent, "--out", output, "--every", interval_seconds, "--json").lines
        return len(records), read_counts(output)["video_seconds"].to_pylist()

    write_file(path, video_bytes[: len(video_bytes) * 6 // 10])
    assert [count_video(25) for _ in range(2)] == [(3, [None, 0, 25]), (0, [None, 0, 25])]
    assert_documented_sql_matches(output)
    write_file(path, video_bytes)
    assert [count_video(25) for _ in range(2)] == [(1, [0, 25, 50]), (0, [0, 25, 50])]
    summary = count_archive(path, output, frame_interval_seconds=25, dry_run=True)
    assert (summary.new_archives, summary.unchanged) == (0, 3)
    assert count_video(20) == (3, [0, 20, 25, 40, 50])


def test_compressed_tar_that_fails_its_checksum_stores_no_count(tmp_path, jpegs, monkeypatch):
    monkeypatch.setattr(executor, "COMMIT_SECONDS", 0)
    data = bytearray(gzip.compress(build_tar([(f"{index}.jpg", jpeg) for index, jpeg in enumerate(jpegs)]), 0))
    data[len(data) // 3] ^= 1
    source = write_file(tmp_path / "a.tar.gz", bytes(data))
    summaries = [count_archive(source, tmp_path / "out", max_failed_fraction=1) for _ in range(2)]
    assert [(summary.succeeded, summary.failed, summary.new_archives) for summary in summaries] == [
        (0, 1, 1),
        (0, 0, 0),
    ]
    assert read_counts(tmp_path / "out", ["uri", "count"]).to_pylist() == [{"uri": str(source), "count": None}]


def test_only_a_zip_file_is_sharded_and_each_member_is_read_once(tmp_path, jpegs, monkeypatch):
    monkeypatch.setattr(count_planner, "_MIN_SHARD_BYTES", 1)
    monkeypatch.setattr(executor.LocalExecutor, "worker_count", 3)
    members = [(f"{index}.jpg", jpeg) for index, jpeg in enumerate(jpegs)]
    write_file(tmp_path / "in/a.zip", build_zip(members))
    write_file(tmp_path / "in/b.tar", build_tar(members))
    updates = []
    with patch.object(count_worker, "fetch_member", wraps=count_worker.fetch_member) as fetch_member:
        count_archive(tmp_path / "in", tmp_path / "out", progress=updates.append)
    assert fetch_member.call_count == len(read_counts(tmp_path / "out")) == 16
    assert sorted(len(rows) for rows in scan_rows(str(tmp_path / "out"))) == [0, 2, 3, 3, 8]
    assert count_archive(tmp_path / "in", tmp_path / "out").new_archives == 0


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Failed to allocate 9 bytes of memory")])
def test_image_that_exhausts_memory_gets_one_error_row(tmp_path, photo, jpegs, monkeypatch, error):
    def count_small_images(counter, images, *arguments, count_many=Counter.count_many, **keywords):
        if any(image.size_hw == (240, 320) for image in images):
            raise error
        return count_many(counter, images, *arguments, **keywords)

    monkeypatch.setattr(Counter, "count_many", count_small_images)
    monkeypatch.setattr(count_planner.CountPlan, "has_retries", lambda _: False)  # That would start Ray.
    for name, data in (("a", jpegs[0]), ("b", encode_image(photo, "JPEG")), ("c", jpegs[1])):
        write_file(tmp_path / f"in/{name}.jpg", data)
    assert [count_archive(tmp_path / "in", tmp_path / "out", max_failed_fraction=1).failed for _ in range(2)] == [1, 1]
    assert pq.read_table(tmp_path / "out").sort_by("uri")["error_code"].to_pylist() == [None, "worker-crashed", None]


@pytest.mark.parametrize("input_kind", ["files", "archive", "deleted archive"])
def test_restarted_task_resumes_and_reports_its_failed_item(tmp_path, jpegs, input_kind):
    images = [(f"{index}.jpg", jpegs[index]) for index in range(3)]
    *uris, archive = (str(write_file(tmp_path / name, data)) for name, data in [*images, ("a.tar", build_tar(images))])
    task_input = count_planner.Shard(storage.stat(archive), np.zeros(0, np.uint64))
    if input_kind == "files":
        task_input = count_planner.ImageChunk.from_columns(uris, ["1"] * 3, [1] * 3)
    options = CountOptions()
    job = count_worker.CountJob(
        f"{tmp_path}/out",
        CountTargets(CameraModels.load("mcnn-b", options.cameras), "auto", options),
        returns_records=True,
    )
    expected = [("1.jpg", ErrorCode.WORKER_CRASHED), ("2.jpg", None)]
    if input_kind == "deleted archive":
        storage.remove(archive)
        expected = [("a.tar", ErrorCode.NOT_FOUND)]
    report = job.commit(task_input, list(job.process(task_input, TaskAttempt(1, frozenset({1}), 3, 1))))
    assert [(record.uri[-5:], record.error_code) for record in report.records] == expected


def test_glacier_objects_are_totalled_and_counted_once_restored(tmp_path, jpegs, monkeypatch):
    def list_archived_files(*arguments, walk=LocalStore.walk):
        return (file._replace(is_archived="cold" in file.uri) for file in walk(*arguments))

    for name, data in (("a.jpg", jpegs[0]), ("cold.jpg", jpegs[1]), ("cold.zip", build_zip([("b.jpg", jpegs[2])]))):
        write_file(tmp_path / "in" / name, data)
    write_file(tmp_path / "in/notes.txt", "")
    with patch.object(LocalStore, "walk", list_archived_files):
        summary = count_archive(tmp_path / "in", tmp_path / "out")
    assert (summary.succeeded, summary.failed, summary.archived, summary.skipped_by_suffix) == (1, 0, 2, {".txt": 1})
    assert count_archive(tmp_path / "in", tmp_path / "out").succeeded == 2


def test_bookkeeping_files_are_bounded(tmp_path, jpegs, monkeypatch):
    monkeypatch.setattr(run_summary, "MAX_STORED_SUMMARIES", 2)
    for index in range(5):
        source = write_file(tmp_path / f"in/{index}.zip", build_zip([("a.jpg", jpegs[index])]))
        count_archive(source, tmp_path / "out", timezone="UTC")
    assert len([path for path in (tmp_path / "out").glob("_*/**") if path.is_file()]) == 2 + 1 + 1
    assert [path.name for path in (tmp_path / "out").glob("_*") if path.is_file()] == ["_containers.json"]


@pytest.mark.parametrize("corruption", ["flip", "truncate"])
def test_corrupt_part_is_named_and_repair_restores_its_rows(headcount, tmp_path, jpegs, corruption):
    write_file(tmp_path / "in/20270101_120000.jpg", jpegs[0])
    write_file(tmp_path / "in/a.zip", build_zip([("20270102_120000.jpg", jpegs[1])]))
    command, output = ("count", tmp_path / "in", "--out", tmp_path / "out", "--timezone", "UTC"), tmp_path / "out"
    headcount(*command)
    expected = read_counts(output, ["uri", "count"])
    (part,) = output.glob("counts-20270102-*")
    data = part.read_bytes()
    part.write_bytes(data[:-20] if corruption == "truncate" else data[:40] + bytes([data[40] ^ 1]) + data[41:])
    assert headcount(*command).matches_error(part.name, f"headcount repair {output}")
    assert len(read_counts(output, end="2027-01-02")) == 1
    assert "1 corrupt" in headcount("repair", output).out
    assert "in 1 image;" in headcount(*command).out
    assert read_counts(output, ["uri", "count"]) == expected
