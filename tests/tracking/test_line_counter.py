import gc
import tracemalloc

import numpy as np
import pytest

from headcount import Counter
from headcount.cameras.config import Camera
from headcount.errors import FrameRateError, ImageError, SettingsError
from headcount.tracking.line_counter import LineCounter
from support.walkers import CAMERA_SETTINGS, build_crowd, draw_frame, draw_frames, locate_walkers, write_head_model


@pytest.fixture(scope="module")
def head_counter(tmp_path_factory):
    return Counter(write_head_model(tmp_path_factory.mktemp("model")), precision="float32", threads=1)


def list_crossings(counter, frames, fps=6, **settings):
    line_counter = LineCounter(counter, Camera("north", **CAMERA_SETTINGS | settings))
    crossings = [item for index, rgb in enumerate(frames) for item in line_counter.add_frame(index / fps, rgb.view)]
    return sorted(crossings + line_counter.flush(), key=lambda crossing: crossing.seconds)


def count_totals(counter, frames, fps=6, **settings):
    directions = [crossing.direction for crossing in list_crossings(counter, frames, fps, **settings)]
    return directions.count("in"), directions.count("out")


@pytest.mark.parametrize("fps", [2, 6, 25])
def test_each_walker_is_counted_with_its_direction_and_time(head_counter, fps):
    crossings = list_crossings(head_counter, draw_frames(locate_walkers, 6, fps), fps)
    assert [(item.line, item.direction, item.method) for item in crossings] == [
        ("door", direction, "track") for direction in ("in", "out", "in")
    ]
    assert [item.seconds for item in crossings] == pytest.approx([2, 3, 4], abs=0.15)


def test_reversing_the_video_or_the_line_swaps_the_directions(head_counter):
    frames = draw_frames(locate_walkers, 6)
    assert count_totals(head_counter, frames[::-1]) == (1, 2)
    assert count_totals(head_counter, frames, lines={"door": {"line_xy": [[96, -50], [96, 500]]}}) == (1, 2)


def test_only_the_segment_outside_ignored_regions_counts(head_counter):
    frames = draw_frames(locate_walkers, 6)
    assert count_totals(head_counter, frames, lines={"door": {"line_xy": [[106, 75], [86, 40]]}}) == (1, 0)
    assert count_totals(head_counter, frames, ignore_xy=[[[0, 0], [192, 0], [192, 40], [0, 40]]]) == (1, 1)


@pytest.mark.parametrize(("stride", "zoom"), [(8, 1), (2, 1), (4, 3)])
def test_other_strides_and_larger_people(tmp_path, stride, zoom):
    counter = Counter(write_head_model(tmp_path, stride, zoom), precision="float32", threads=1)
    assert count_totals(counter, draw_frames(locate_walkers, 6, zoom=zoom)) == (2, 1)


@pytest.mark.parametrize(
    ("get_heads_xy", "expected"),
    [
        pytest.param(lambda t: [(96 + 35 * (t - 3), 50), (96 - 35 * (t - 3), 50)], (1, 1), id="head-on"),
        pytest.param(lambda t: [(96 + 35 * (t - 3), 50), (89 + 35 * (t - 3), 52)], (2, 0), id="touching-pair"),
        pytest.param(lambda t: [(96 + 30 * (t - 3), 50)] * (abs(t - 3) > 0.6), (1, 0), id="occluded-on-the-line"),
        pytest.param(lambda t: [(104 - 12 * (t - 3) ** 2, 50)], (1, 1), id="turns-back-after-the-line"),
        pytest.param(lambda t: [(92 - 12 * (t - 3) ** 2, 50)], (0, 0), id="turns-back-before-the-line"),
    ],
)
def test_ambiguous_tracks(head_counter, get_heads_xy, expected):
    assert count_totals(head_counter, draw_frames(get_heads_xy, 6)) == expected


@pytest.mark.parametrize(("final_speed", "expected"), [(0, (0, 0)), (-30, (0, 0)), (30, (1, 0))])
def test_a_person_who_lingers_on_the_line_counts_only_by_leaving_on_the_other_side(head_counter, final_speed, expected):
    def get_heads_xy(seconds):
        offset = 30 * min(seconds - 2, 0) + final_speed * max(seconds - 12, 0)
        return [(96 + offset + 12 * np.sin(np.pi * np.clip(seconds, 2, 12)), 50)]

    assert count_totals(head_counter, draw_frames(get_heads_xy, 14)) == expected


def test_a_wide_sway_is_not_counted_repeatedly(head_counter):
    assert count_totals(head_counter, draw_frames(lambda t: [(96 - 26 * np.cos(t), 50)], 6 * np.pi)) == (1, 1)


@pytest.mark.parametrize("speed", [20, 120])
def test_a_dense_crowd_is_counted_by_flux(head_counter, speed):
    crowd_xy = build_crowd(speed, -100, 50)
    frames = draw_frames(lambda seconds: crowd_xy + np.array([speed * seconds, 0]), 240 / speed)
    crossings = list_crossings(head_counter, frames)
    assert len(crossings) == pytest.approx(len(crowd_xy), rel=0.06)
    assert {item.direction for item in crossings} == {"in"}
    assert sum(item.method == "flux" for item in crossings) > 0.9 * len(crowd_xy)
    assert count_totals(head_counter, frames[::-1]) == (0, pytest.approx(len(crossings), rel=0.05))


def test_opposite_dense_lanes_do_not_cancel(head_counter):
    entering_xy, exiting_xy = build_crowd(0, -100, 50, 8, 45), build_crowd(1, 140, 290, 75, 120)
    frames = draw_frames(lambda t: np.vstack([entering_xy + np.array([40 * t, 0]), exiting_xy - (40 * t, 0)]), 6)
    assert count_totals(head_counter, frames) == pytest.approx((len(entering_xy), len(exiting_xy)), rel=0.1)


def test_a_swaying_crowd_under_changing_light_has_no_crossings(head_counter):
    crowd_xy = build_crowd(0, 0, 192)
    frames = draw_frames(lambda seconds: crowd_xy + np.array([8 * np.sin(2 * seconds), 0]), 8)
    frames = [np.uint8(rgb * (0.6 if index % 12 > 6 else 1)) for index, rgb in enumerate(frames)]
    assert count_totals(head_counter, frames) == (0, 0)


def test_the_model_runs_only_on_the_changed_part_of_the_band(head_counter, monkeypatch):
    shapes, predict_density = [], head_counter.predict_density
    monkeypatch.setattr(head_counter, "predict_density", lambda rgb: shapes.append(rgb.shape) or predict_density(rgb))
    frames = draw_frames(lambda t: [(96 + 35 * (t - 1), 200), (400 + 35 * t, 50)], 2, 30, size_hw=(512, 768))
    settings = {"frame_wh": [768, 512], "lines": {"door": {"line_xy": [[96, 512], [96, 0]]}}}
    assert count_totals(head_counter, frames, 30, **settings) == (1, 0)
    assert shapes[0] == (512, 160, 3)
    assert set(shapes[1:]) == {(128, 128, 3)}
    assert len(shapes) < len(frames) / 4


def test_tracks_do_not_continue_across_a_gap_or_a_new_frame_size(head_counter):
    line_counter, crossings = LineCounter(head_counter, Camera("north", **CAMERA_SETTINGS)), []
    for start_seconds, x, zoom in ((0, 70, 1), (10, 120, 1), (11, 70, 2), (5, 120, 2)):
        for index in range(6):
            crossings += line_counter.add_frame(start_seconds + index / 6, draw_frame([(x, 50)], zoom=zoom).view)
    assert crossings + line_counter.flush() == []


def test_memory_is_constant_while_a_head_stays_in_the_band(head_counter):
    line_counter, frame = LineCounter(head_counter, Camera("north", **CAMERA_SETTINGS)), draw_frame([(90, 50)])
    sizes = []
    tracemalloc.start()
    for index in range(240):
        line_counter.add_frame(index / 3, frame.view)
        if index in (39, 239):
            gc.collect()
            snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/headcount/tracking/*")])
            sizes.append(sum(trace.size for trace in snapshot.traces))
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 5000


def test_a_low_frame_rate_is_an_error_only_while_the_band_changes(head_counter):
    assert count_totals(head_counter, draw_frames(lambda seconds: [(90, 50)], 20, fps=1), fps=1) == (0, 0)
    for fps in (1, 0.2):
        with pytest.raises(FrameRateError, match=f"{fps} frames per second; expected at least 2"):
            count_totals(head_counter, draw_frames(lambda t: [(70 + 23 * t % 60, 50)], 20 / fps, fps), fps)


def repeat_frames(frames, repeat_count):
    return [rgb for rgb in frames for _ in range(repeat_count)]


@pytest.mark.parametrize("heads_xy", [np.array([(0, 50)]), build_crowd(0, -70, 60)], ids=["walker", "crowd"])
def test_duplicate_frames_do_not_hide_a_low_frame_rate(head_counter, heads_xy):
    frames = draw_frames(lambda t: heads_xy + np.array([70 + 23 * t % 60, 0]), 12, fps=1)
    with pytest.raises(FrameRateError, match="expected at least 2, not counting duplicate frames"):
        count_totals(head_counter, repeat_frames(frames, 25), 25)


@pytest.mark.parametrize("fps", [2, 3, 5])
def test_duplicate_frames_at_a_sufficient_frame_rate_are_counted(head_counter, fps):
    assert count_totals(head_counter, repeat_frames(draw_frames(locate_walkers, 6, fps), 30 // fps), 30) == (2, 1)


def test_a_flashing_light_and_a_clock_are_not_a_low_frame_rate(head_counter):
    frames = [np.uint8(draw_frame([(90, 50)]) * (0.7 if index % 2 else 1)) for index in range(12)]
    for index, rgb in enumerate(frames):
        rgb[:12, 80:112] = index % 3 * 100
    assert count_totals(head_counter, repeat_frames(frames, 6)) == (0, 0)


def test_invalid_cameras(head_counter):
    with pytest.raises(SettingsError, match="'north' has no lines"):
        LineCounter(head_counter, Camera("north"))
    with pytest.raises(ImageError, match="192×128"):
        count_totals(head_counter, [draw_frame([], (128, 128))])
