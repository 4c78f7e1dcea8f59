import json
import shutil
from datetime import UTC, datetime
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest
from PIL import Image

from headcount import storage
from headcount.api.crossings import count_crossings, read_crossings
from headcount.cameras.config import load_cameras
from headcount.inference.counter_pool import CameraModels
from headcount.models.model_directory import load_model
from headcount.pipelines.crossings_worker import CrossingJob, CrossingTask, compute_settings_hash
from headcount.pipelines.executor import TaskAttempt
from support.walkers import build_crowd, draw_frames, locate_walkers, write_cameras, write_head_model, write_video


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_head_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def frames():
    return draw_frames(locate_walkers, 6)


@pytest.fixture
def options(tmp_path, model):
    return {"zones": write_cameras(tmp_path / "cameras.json"), "model": model, "precision": "float32"}


@pytest.fixture
def run_crossings(headcount, options):
    flags = [text for name, value in options.items() for text in (f"--{name}", value)]
    return lambda *arguments: headcount("crossings", *arguments, *flags)


def sum_totals(rows):
    return sum(rows["entries"].to_pylist()), sum(rows["exits"].to_pylist())


def test_json_has_a_line_for_each_video_and_line(tmp_path, frames, run_crossings):
    paths = write_video(tmp_path / "a.mp4", frames), write_video(tmp_path / "b.mkv", frames[::-1])
    result = run_crossings(*paths, "--json")
    assert result.status == 0
    assert [[line[key] for key in ("uri", "line", "in", "out")] for line in result.lines] == [
        [str(paths[0]), "door", 2, 1],
        [str(paths[1]), "door", 1, 2],
    ]
    assert run_crossings(paths[0]).out.split() == ["2", "in", "1", "out", "door", str(paths[0])]


@pytest.mark.parametrize("cuts", [[1], [12], [13], [18, 19, 25], [35], list(range(3, 36, 3))], ids=str)
def test_splitting_a_video_changes_no_total(tmp_path, frames, options, cuts):
    for start, stop in pairwise([0, *cuts, None]):
        write_video(tmp_path / f"north/part{start}.mp4", frames[start:stop])
    records = count_crossings(tmp_path / "north", **options).records
    assert len(records) == len(cuts) + 1
    assert (sum(record.entries for record in records), sum(record.exits for record in records)) == (2, 1)


def count_in_separate_runs(directory, frames, cuts, options):
    """Count each part in its own run, and delete it before the next one."""
    for start, stop in pairwise([0, *cuts, None]):
        path = write_video(directory / f"part{start}.mp4", frames[start:stop])
        count_crossings(path, directory / "table", **options)
        path.unlink()
    return sum_totals(read_crossings(directory / "table"))


@pytest.mark.parametrize("cuts", [[12], [13, 19], [17, 24, 35]], ids=str)
def test_tracks_continue_from_one_run_into_the_next(tmp_path, frames, options, cuts):
    assert count_in_separate_runs(tmp_path, frames, cuts, options) == (2, 1)


def test_a_dense_crowd_continues_from_one_run_into_the_next(tmp_path, options):
    crowd_xy = build_crowd(0, -100, 50)
    frames = draw_frames(lambda seconds: crowd_xy + np.array([60 * seconds, 0]), 4)
    (expected,) = count_crossings(write_video(tmp_path / "whole.mp4", frames), **options).records
    assert expected.entries > 80
    assert count_in_separate_runs(tmp_path, frames, [9, 14], options) == (pytest.approx(expected.entries, abs=1), 0)
    paths = [write_video(tmp_path / f"part{a}.mp4", frames[a:b]) for a, b in pairwise([0, 9, 14, None])]
    assert sum(record.entries for record in count_crossings(paths, **options).records) == expected.entries


def test_a_grown_video_continues_its_predecessor_again(tmp_path, frames, options):
    write_video(tmp_path / "north/20270131_180000.mp4", frames[:12])
    for stop in (15, None):
        write_video(tmp_path / "north/20270131_180002.mp4", frames[12:stop])
        count_crossings(tmp_path / "north", tmp_path / "table", timezone="UTC", **options)
    (state_path,) = (tmp_path / "table/_tracks").iterdir()
    assert [state["thumbnails"] for state in json.loads(state_path.read_text())] == [[], []]
    assert sum_totals(read_crossings(tmp_path / "table")) == (2, 1)


def test_tracks_continue_in_a_retry_and_a_corrupt_state_is_replaced(tmp_path, frames, options, caplog):
    paths = [write_video(tmp_path / f"{a}.mp4", frames[a:b]) for a, b in pairwise([0, 12, 24, None])]
    cameras = load_cameras(options["zones"])
    job = CrossingJob(str(tmp_path / "table"), CameraModels.load(options["model"], cameras), "cpu", "float32", 1)
    task = CrossingTask(cameras["north"], [storage.stat(str(path)) for path in paths])
    job.commit(task, [next(job.process(task, TaskAttempt()))])
    job.commit(task, videos := list(job.process(task, TaskAttempt(1, crash_count=1))))
    assert sum_totals(read_crossings(tmp_path / "table")) == (2, 1)
    (state_path,) = (tmp_path / "table/_tracks").iterdir()
    state_path.write_text("[{")
    job.commit(task, videos)
    assert "Ignored the corrupt file" in caplog.text
    assert len(json.loads(state_path.read_text())) == 2


def test_tracks_do_not_continue_into_an_unrelated_video(tmp_path, options):
    paths = [
        write_video(tmp_path / "a.mp4", draw_frames(lambda t: [(20 + 35 * t, 50), (60, 20 + 35 * t)], 2)),
        write_video(tmp_path / "b.mp4", draw_frames(lambda t: [(115 + 35 * t, 50), (160, 20 + 35 * t)], 2)),
    ]
    assert [record.entries for record in count_crossings(paths, **options).records] == [0, 0]
    assert [count_crossings(path, tmp_path / "table", **options).records[0].entries for path in paths] == [0, 0]


@pytest.mark.parametrize("frame_count", [7, 8, 9])
def test_slow_video_does_not_fail_the_next_one(tmp_path, frames, run_crossings, frame_count):
    slow_video = write_video(tmp_path / "slow.mp4", frames[len(frames) // 3 :: 2][:frame_count], 1)
    video = write_video(tmp_path / "valid.mp4", frames)
    slow_line, *lines = run_crossings(slow_video, video, "--json").lines
    assert slow_line["error_code"] == "frame-rate-too-low"
    assert [(line["in"], line["out"], line["error"]) for line in lines] == [(2, 1, None)]


def test_invalid_input_gets_a_clear_error(tmp_path, frames, run_crossings, options):
    (tmp_path / "north").mkdir()
    Image.fromarray(frames[0]).save(photo := tmp_path / "north/photo.jpg")
    assert run_crossings(photo).matches_error("photo.jpg is a still image")
    assert run_crossings(photo.parent).matches_error("no videos found")
    assert run_crossings(write_video(tmp_path / "one.mp4", frames[:1])).matches_error("only one frame")
    for fps, text in ((1, "1"), (Fraction(1, 5), "0.2")):
        slow_video = write_video(tmp_path / "slow.mp4", frames[::6], fps)
        assert run_crossings(slow_video).matches_error(f"frame rate is too low to track people: {text} frames per")
    padded_video = write_video(tmp_path / "padded.mp4", [rgb for rgb in frames[::6] for _ in range(25)], 25)
    assert run_crossings(padded_video).matches_error("frame rate is too low", "duplicate frames")
    video = write_video(tmp_path / "south/a.mp4", frames)
    assert run_crossings(video.parent).matches_error("no video matches a camera that has lines (north)")
    write_cameras(options["zones"], north={"frame_wh": [128, 128]})
    assert run_crossings(video).matches_error("192×128", "128×128")
    write_cameras(options["zones"], north={"lines": {"gate": {"line_xy": [[300, 0], [300, 100]]}}})
    assert run_crossings(video).matches_error("the line 'gate' is outside the 192×128 frame")
    write_cameras(options["zones"], north={"lines": {}})
    assert run_crossings(video).matches_error("'north' has no lines")


def test_the_check_video_shows_the_line_and_changing_totals(tmp_path, frames, run_crossings):
    video, output = write_video(tmp_path / "a.mp4", frames), tmp_path / "check.mp4"
    assert run_crossings(video, "--check-video", output).status == 0
    with av.open(output) as container:
        decoded = [(frame.time, frame.to_ndarray(format="rgb24").astype(int)) for frame in container.decode(video=0)]
    times, images = zip(*decoded, strict=True)
    assert times == pytest.approx(np.arange(36) / 6, abs=0.002)
    assert images[0][115, 95:98, 2].min() < 100  # Yellow, on a gray background.
    assert np.abs(images[9] - frames[9])[15:25, 50:70].max() > 60  # The first walker's trail.
    assert np.abs(images[35] - images[0])[6:20, :90].max() > 100
    assert run_crossings(video, "--check-video", output).matches_error("--overwrite")
    assert run_crossings(video, "--check-video", video, "--overwrite").matches_error("also a source")


def test_a_table_has_timed_rows_and_counts_each_video_once(tmp_path, frames, options):
    video, table = write_video(tmp_path / "in/north/20270131_180007.mp4", frames), tmp_path / "table"
    write_video(tmp_path / "in/south/20270131_180007.mp4", frames)
    (tmp_path / "in/north/broken.mp4").write_bytes(b"broken")

    def update_table(**changes):
        return count_crossings(tmp_path / "in", table, **options | {"max_failed_fraction": 1} | changes).summary

    assert update_table(dry_run=True).new_archives == 2
    assert not table.exists()
    summary = update_table(timezone="Europe/Berlin")
    assert (summary.succeeded, summary.failed, summary.without_camera, summary.people) == (1, 1, 1, 3)
    rows = read_crossings(table)
    assert rows["captured_at"].to_pylist() == [datetime(2027, 1, 31, 17, 0, second, tzinfo=UTC) for second in (7, 10)]
    assert rows["duration_seconds"].to_pylist() == pytest.approx([3, 3])
    assert rows["entries"].to_pylist() == [1, 1]
    assert json.loads((table / "_runs/latest.json").read_text())["command"] == "crossings"

    summary = update_table(zones=None)  # The table has stored the cameras and the time zone.
    assert (summary.new_archives, summary.unchanged, summary.unchanged_errors) == (0, 2, 1)

    shutil.copytree(video.parent, tmp_path / "in/backup/north")
    write_video(video, frames[:15])
    assert update_table().succeeded == 2
    assert sum_totals(read_crossings(table)) == (2, 1)

    write_cameras(options["zones"], north={"lines": {"gate": {"line_xy": [[96, 0], [96, 128]]}}})
    video.unlink()
    assert update_table().succeeded == 1
    rows = read_crossings(table).to_pylist()
    assert sum(row["exits"] for row in rows if row["line"] == "gate") == 2


def test_a_truncated_video_keeps_its_readable_part(tmp_path, frames, run_crossings):
    video = write_video(tmp_path / "a.mkv", frames + frames[-1:] * 2 + frames[::-1])
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    result = run_crossings(video, "--out", tmp_path / "table", "--json")
    assert result.matches_error("truncated", "1 of 1 video")
    assert [(line["in"], line["error_code"]) for line in result.lines] == [(2, None), (None, "invalid-image")]
    assert sum_totals(read_crossings(tmp_path / "table")) == (2, 1)


def test_cameras_are_counted_on_ray_with_their_own_models(tmp_path, frames, options, monkeypatch):
    south_model = write_head_model(tmp_path / "model", stride=8)
    write_cameras(options["zones"], north={}, south={"model": str(south_model)})
    write_video(tmp_path / "in/north/a.mp4", frames)
    write_video(tmp_path / "in/south/a.mp4", frames[::-1])
    monkeypatch.setattr("headcount.pipelines.executor.MAX_LOCAL_BYTES", 0)
    assert count_crossings(tmp_path / "in", tmp_path / "table", **options).summary.succeeded == 2
    assert sum_totals(read_crossings(tmp_path / "table", cameras="north")) == (2, 1)
    assert sum_totals(read_crossings(tmp_path / "table", model=south_model)) == (1, 2)


def test_a_retry_resumes_and_records_the_video_that_crashed(tmp_path, frames, options):
    paths = [write_video(tmp_path / f"{name}.mp4", frames) for name in "abc"]
    cameras = load_cameras(options["zones"])
    job = CrossingJob(str(tmp_path / "table"), CameraModels.load(options["model"], cameras), "cpu", "float32", 1)
    task = CrossingTask(cameras["north"], [storage.stat(str(path)) for path in paths])
    report = job.commit(task, list(job.process(task, TaskAttempt(1, frozenset({1}), 3, 1))))
    assert [(record.entries, record.error_code) for record in report.records] == [(None, "worker-crashed"), (2, None)]
    summary = count_crossings(paths, tmp_path / "table", dry_run=True, **options).summary
    assert (summary.new_archives, summary.unchanged) == (2, 1)


def test_the_settings_hash_is_stable(tmp_path, model):
    camera = load_cameras(write_cameras(tmp_path / "cameras.json"))["north"]
    assert compute_settings_hash(camera, load_model(model), "auto")[:16] == "837495c3c5f3b94e"
