"""`preprocess` and `count --out` on an embedded Ray cluster."""

import json
import logging
import os
import shutil
import time

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from headcount import density_map, read_counts
from headcount.devices import has_cuda
from headcount.errors import ClusterError, DeviceError
from headcount.pipelines import count, executor
from headcount.pipelines.executor import RayExecutor
from headcount.progress import Progress
from headcount.runtime import capacity
from headcount.runtime.resources import TaskResources
from support.count_tables import assert_documented_sql_matches
from support.factories import (
    encode_image,
    write_file,
    write_shanghaitech,
)

pytestmark = pytest.mark.usefixtures("embedded_ray")


def test_preprocess_writes_exact_maps_and_reports_issues(headcount, scenes, tmp_path):
    dataset, output = shutil.copytree(scenes, tmp_path / "part_A"), tmp_path / "out"
    images = dataset / "train_data/images"
    write_file(dataset / "train_data/ground_truth/GT_IMG_1.mat", "text")
    write_file(images / "IMG_2.jpg", (images / "IMG_2.jpg").read_bytes()[:1500])
    (dataset / "train_data/ground_truth/GT_IMG_3.mat").unlink()
    shutil.copy(dataset / "test_data/images/IMG_1.jpg", images / "IMG_4.jpg")
    write_shanghaitech(dataset, [(1, 1), (7, 7), (900, 900)], number=13)

    result = headcount("preprocess", dataset, output, "--k", 2, "--beta", 0.5, "--stride", 8)
    assert result.matches_error("2 of 16 images failed", "GT_IMG_1.mat: not a readable", "IMG_2.jpg: the image is")
    assert result.matches_error("IMG_3.jpg has no labels", "IMG_4.jpg is the same file as", "1 of 3 points are outside")
    failures = json.loads((output / "_runs/latest.json").read_text())["failures"]
    assert sorted(failure["error_code"] for failure in failures) == ["invalid-image", "invalid-labels"]
    table = pq.read_table(output)
    duckdb_rows = duckdb.sql(f"select uri from '{output}/*.parquet'").fetchall()
    assert len(table) == len(pd.read_parquet(output)) == len(duckdb_rows) == 14
    assert ["total", "14", str(sum(table["count"].to_pylist()))] in map(str.split, result.out.splitlines())
    assert json.loads(table.schema.metadata[b"headcount"]).items() >= {"k": 2, "beta": 0.5, "stride": 8}.items()
    for row in table.to_pylist():
        points_xy = np.reshape(row["points_xy"], (-1, 2))
        expected = density_map(points_xy, (row["height"], row["width"]), stride=8, k=2, beta=0.5)
        np.testing.assert_allclose(np.reshape(row["density"], (row["density_height"], -1)), expected, atol=1e-4)
        assert sum(row["density"]) == pytest.approx(row["count"] - row["points_outside"], rel=1e-4)

    assert headcount("preprocess", scenes, output, "--overwrite").status == 0
    assert len(pq.read_table(output)) == 16


def test_only_new_or_changed_images_are_counted(headcount, tmp_path, photo, counter):
    source, output, jpeg = tmp_path / "in", tmp_path / "counts", encode_image(photo, "JPEG")
    for index in range(100):
        write_file(
            source / f"{index % 2}/{index // 2}.jpg", encode_image(photo.crop((index, 0, index + 64, 48)), "JPEG")
        )
    for name, data in (("empty", b""), ("truncated", jpeg[:2000]), ("html", b"<html>")):
        write_file(source / f"{name}.jpg", data)

    def count_new_records(*options):
        return len(headcount("count", source, "--out", output, "--json", *options).lines)

    first_run = headcount("count", source, "--out", output)
    assert (first_run.status, "in 100 images; 3 failed" in first_run.out) == (0, True)
    rows = read_counts(output).to_pylist()
    assert len(rows) == 103
    assert [(row["count"], bool(row["error"]), row["error_code"]) for row in rows[100:]] == [
        (None, True, "invalid-image")
    ] * 3
    for row in rows[:100]:
        expected = counter.count(row["uri"])
        assert row["count"] == pytest.approx(expected.count, abs=0.01)
        assert (row["low"], row["high"]) == pytest.approx(expected.interval, abs=0.05)
        assert tuple(row["flags"]) == expected.flags
    assert count_new_records() == 0

    write_file(source / "0/0.jpg", jpeg)
    write_file(source / "caf\udce9.jpg", jpeg)
    assert count_new_records() == 2
    assert read_counts(output)["width"][0].as_py() == 320
    assert [count_new_records("--precision", "float32") for _ in range(2)] == [104, 0]
    assert len(read_counts(output)) == 104
    assert len(pq.read_table(output)) == len(pd.read_parquet(output)) == 103 + 2 + 104
    assert_documented_sql_matches(output)


def test_callbacks_receive_each_record_and_the_progress(scenes, tmp_path, capsys):
    records, updates = [], []
    count.run_counting([scenes / "test_data/images"], tmp_path, progress=updates.append, on_record=records.append)
    stored_counts = {row["uri"]: row["count"] for row in read_counts(tmp_path).to_pylist()}
    assert sorted((record.uri, record.count) for record in records) == sorted(stored_counts.items())
    assert updates[-1] == Progress(4, 4, "images")
    assert capsys.readouterr().out == ""


def test_embedded_ray_does_not_silence_the_callers_log_handlers(caplog):
    logging.getLogger("headcount.example").warning("visible")
    assert caplog.messages == ["visible"]


def test_crashes_lose_and_duplicate_nothing_and_fail_only_their_item(tmp_path, monkeypatch):
    class CrashingJob:
        """Item 5 always crashes its worker. Item 1 crashes it once, after item 0 was committed."""

        def process(self, items, attempt):
            for index, item in list(enumerate(items))[attempt.start_index :]:
                if item == 1 and not attempt.is_retry:
                    time.sleep(0.5)
                    os._exit(1)
                if item == 5 and index not in attempt.failed_indices:
                    os._exit(1)
                yield item, index in attempt.failed_indices

        def commit(self, items, outputs):
            return outputs

        def is_atomic(self, items):
            return 5 in items

    monkeypatch.setattr(executor, "COMMIT_SECONDS", 0)
    reports = RayExecutor(TaskResources(2), str(tmp_path)).run_tasks(CrashingJob(), [range(3), range(3, 8)])
    assert sorted(output for outputs in reports for output in outputs) == [(item, item == 5) for item in range(8)]


def test_worker_that_cannot_see_the_output_directory_fails_before_any_work(tmp_path):
    ray_executor = RayExecutor(TaskResources(1), str(tmp_path), [f"{tmp_path}/marker"])
    with pytest.raises(ClusterError, match="marker; use S3 or a shared disk"):
        executor.map_inputs(ray_executor, os.mkdir, [tmp_path / "output"])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(has_cuda(), reason="requires a host without a usable GPU")
def test_reserved_but_unusable_gpu_is_an_error(scenes, tmp_path, monkeypatch):
    # The planner sees a GPU, as on a node with a broken driver. The tasks then run on the cluster's CPUs.
    run_round = RayExecutor._run_round
    monkeypatch.setattr(capacity, "request_task_resources", lambda *_: TaskResources(1, 1, 0.5))
    monkeypatch.setattr(
        RayExecutor, "_run_round", lambda _, *arguments: run_round(RayExecutor(TaskResources(1), ""), *arguments)
    )
    with pytest.raises(DeviceError):
        count.run_counting([scenes / "test_data/images"], tmp_path, device="auto")
    assert not read_counts(tmp_path)
