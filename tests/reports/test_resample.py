"""The aggregation behind every report, through `resample_counts` and `--periods`."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise
from statistics import median_low
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from headcount import read_counts, resample_counts, write_report
from headcount.errors import SettingsError
from headcount.schemas.tables import COUNT_TABLE
from support.factories import write_file
from support.occupancy import MONDAY, build_frame, read_csv, write_counts

# Berlin's two transitions, Havana's at midnight, and Lord Howe Island's of half an hour.
TRANSITIONS = [
    ("Europe/Berlin", datetime(2025, 3, 30, 1, tzinfo=UTC)),
    ("Europe/Berlin", datetime(2025, 10, 26, 1, tzinfo=UTC)),
    ("America/Havana", datetime(2025, 3, 9, 5, tzinfo=UTC)),
    ("America/Havana", datetime(2025, 11, 2, 5, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2025, 4, 5, 15, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2025, 10, 4, 15, 30, tzinfo=UTC)),
]
SIMULATED_SECONDS = 5 * 86_400


def resample_rows(rows, width="1h", **arguments):
    return resample_counts(pa.Table.from_pylist(rows, COUNT_TABLE.schema), width, **arguments).to_pylist()


def draw_frames(rng):
    """Return {second: count or None} with irregular intervals, bursts, outages and unusable frames."""
    frames, second = {}, 86_400 + int(rng.integers(3600))
    while second < 3 * 86_400:
        is_burst = rng.random() < 0.02
        for interval in (
            [2] * 8 if is_burst else [rng.integers(4000, 20_000) if rng.random() < 0.02 else rng.integers(100, 900)]
        ):
            frames[second] = None if rng.random() < 0.08 else round(rng.uniform(0, 100), 3)
            second += int(interval)
    return frames


def simulate_seconds(frames):
    """Return the count in each second, or NaN, by the rule in docs/reports.md."""
    seconds, values = list(frames), np.full(SIMULATED_SECONDS, np.nan)
    intervals = [later - earlier for earlier, later in pairwise(seconds)]
    median, mirrored = median_low(intervals), intervals[3::-1] + intervals + intervals[:-5:-1]
    for index, second in enumerate(seconds):
        position = min(index, len(intervals) - 1)
        local_medians = [median_low(mirrored[first : first + 5]) for first in range(position, position + 5)]
        frame_interval = max([median, *(value for value in local_medians if value <= 3660)])
        is_continued = index < len(intervals) and intervals[index] <= 3 * frame_interval
        values[second : second + (intervals[index] if is_continued else frame_interval)] = (
            np.nan if frames[second] is None else frames[second]
        )
    return values


def list_buckets(origin, timezone, width_minutes):
    """Return the (start, end) second of each bucket, by reading the wall clock every quarter of an hour."""
    starts, previous_number = [], -1
    for second in range(0, SIMULATED_SECONDS, 900):
        wall_time = (origin + timedelta(seconds=second)).astimezone(timezone)
        number, remainder = divmod(wall_time.toordinal() * 1440 + wall_time.hour * 60 + wall_time.minute, width_minutes)
        if number > previous_number or (width_minutes <= 60 and remainder == 0):
            starts.append(second)
        previous_number = number if width_minutes <= 60 else max(number, previous_number)
    return list(pairwise(starts))


@pytest.mark.parametrize(("timezone", "transition"), TRANSITIONS)
def test_means_peaks_and_periods_equal_a_simulation_of_every_second(tmp_path, timezone, transition):
    rng, origin = np.random.default_rng(transition.toordinal()), transition - timedelta(days=2)
    frames_by_camera = {camera: draw_frames(rng) for camera in ("north", "south")}
    rows = [
        build_frame(second / 60, count or 0, camera, origin, timezone=timezone, flags=["dark"] * (count is None))
        | {"zones": [{"name": "queue", "count": (count or 0) / 2, "per_m2": None}]}
        for camera, frames in frames_by_camera.items()
        for second, count in frames.items()
    ]
    table = write_counts(tmp_path / "counts", rows)
    zones = write_file(
        tmp_path / "z.toml", '[cameras.north]\n[cameras.south]\n[groups.all]\nmembers = ["north", "south"]'
    )
    values = {(camera, None): simulate_seconds(frames) for camera, frames in frames_by_camera.items()}
    values["all", None] = values["north", None] + values["south", None]
    values |= {(camera, "queue"): values[camera, None] / 2 for camera in frames_by_camera}
    frame_seconds = frames_by_camera | {"all": frames_by_camera["north"] | frames_by_camera["south"]}

    def to_second(time):
        return time.timestamp() - origin.timestamp()

    for width_minutes in (15, 60, 120, 1440):
        actual = defaultdict(list)
        for row in resample_counts(table, f"{width_minutes}min", zones=zones).to_pylist():
            figures = [to_second(row["start"]), to_second(row["end"]), row["mean"], row["peak"], row["coverage"]]
            actual[row["camera"] or row["group"], row["zone"]].append(figures)
        assert actual.keys() == values.keys()
        buckets = list_buckets(origin, ZoneInfo(timezone), width_minutes)
        for (name, zone), counts in values.items():
            expected, seconds = [], np.array([second for second in frame_seconds[name] if counts[second] >= 0])
            for start, end in buckets:
                if len(captured := counts[seconds[(start <= seconds) & (seconds < end)]]):
                    mean, coverage = np.nanmean(counts[start:end]), np.isfinite(counts[start:end]).mean()
                    peak = captured.max() if captured.max() > mean - 1e-6 else counts[start]
                    expected.append([start, end, mean, peak, coverage])
            np.testing.assert_allclose(actual[name, zone], expected, rtol=0, atol=1e-5)

    write_report(table, tmp_path / "p.csv", periods=True, thresholds=["40", "all=90"], zones=zones)
    actual = defaultdict(list)
    for row in read_csv(tmp_path / "p.csv"):
        figures = [to_second(datetime.fromisoformat(row[name])) for name in ("start", "end", "peak_at")]
        actual[row["camera"] or row["group"], row["zone"] or None].append([*figures, float(row["peak"])])
    for key, counts in values.items():
        boundaries = np.flatnonzero(np.diff(counts > (90 if key[0] == "all" else 40))) + 1
        expected = [
            [start, end, start + counts[start:end].argmax(), counts[start:end].max()]
            for start, end in boundaries.reshape(-1, 2)
        ]
        np.testing.assert_allclose(actual[key], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("is_video", [False, True])
@pytest.mark.parametrize("clip_minute", [0, 20, 50])
def test_a_clip_weighs_no_more_than_the_time_that_it_covers(clip_minute, is_video):
    stills = [build_frame(minute, 25) for minute in range(0, 60, 10) if minute != clip_minute]
    clip = [build_frame(clip_minute + step / 60, 5, video_seconds=step if is_video else None) for step in range(120)]
    (row,) = resample_rows(stills + clip)
    clip_minutes = 2 if clip_minute == 50 else 10  # Its last count holds until the next still.
    assert row["mean"] == pytest.approx((50 * 25 + clip_minutes * 5) / (50 + clip_minutes))
    assert (row["coverage"], row["frames"]) == (pytest.approx((50 + clip_minutes) / 60), 125)


@pytest.mark.parametrize(
    "unusable",
    [{"flags": [flag]} for flag in ("dark", "blank", "corrupt", "frozen", "duplicate-frame")]
    + [{"count": None, "error": "truncated"}, None],
)
def test_unusable_frames_and_outages_are_missing_data(unusable):
    rows = [build_frame(minute, 25, flags=["blurred"]) for minute in range(20)] + [build_frame(120, 7)]
    rows += [build_frame(minute, 0) | unusable for minute in range(20, 120) if unusable]
    first, last = resample_rows(rows)
    assert (first["mean"], first["coverage"], first["frames"]) == (25, pytest.approx(1 / 3), 20)
    assert last["start"] == MONDAY + timedelta(hours=2)


def test_include_flagged_uses_dark_frames():
    rows = [build_frame(0, 30), build_frame(30, 10, flags=["dark"])]
    assert resample_rows(rows, include_flagged=True)[0]["mean"] == 20


def test_isolated_frames_between_long_outages_do_not_fill_them():
    minutes = [*range(30), 200, 400, 600, 800, *range(1000, 1030)]
    (row,) = resample_rows([build_frame(minute, 10) for minute in minutes], "1d")
    assert row["coverage"] == pytest.approx(len(minutes) / 1440)


def test_frames_with_the_same_time_share_its_interval():
    (row,) = resample_rows([build_frame(0, 10), build_frame(0, 30), build_frame(30, 40)])
    assert (row["mean"], row["coverage"], row["frames"]) == (30, 1, 3)


def test_a_group_peaks_when_its_sum_does_and_has_no_data_without_a_member(tmp_path):
    zones = write_file(tmp_path / "z.toml", '[cameras.a]\n[cameras.b]\n[groups.hall]\nmembers = ["a", "b"]')
    rows = [build_frame(20 * step, count, "a") for step, count in enumerate([50, 10, 10, 99, 99, 99])]
    rows += [build_frame(20 * step, count, "b") for step, count in enumerate([10, 40, 10])]
    (row,) = (row for row in resample_rows(rows, zones=zones, camera="hall") if row["level"] == "group")
    assert (row["group"], row["peak"], row["mean"]) == ("hall", 60, pytest.approx(130 / 3))
    assert {row["level"] for row in resample_rows(rows, zones=zones, camera="a")} == {"camera"}


@pytest.mark.parametrize(
    ("width", "expected_starts"),
    [
        ("1w", ["05-26", "06-02", "06-30"]),
        ("1mo", ["06-01", "07-01"]),
        (timedelta(days=1), ["06-01", "06-02", "07-01"]),
    ],
)
def test_calendar_buckets_start_at_local_midnight(width, expected_starts):
    rows = [build_frame(minute, 1, timezone="Asia/Kathmandu") for minute in (-346, -345, 29 * 1440)]
    assert [f"{row['start']:%m-%d %H:%M%z}" for row in resample_rows(rows, width)] == [
        f"{start} 00:00+0545" for start in expected_starts
    ]


def test_an_unset_clock_costs_no_more_than_its_frames():
    rows = [build_frame(minute, 1) for minute in (0, 1, 2)] + [
        build_frame(0, 1, start=datetime(1970, 1, 1, tzinfo=UTC))
    ]
    assert len(resample_rows(rows, "1s")) == 4


@pytest.mark.parametrize("width", ["", "0h", "-1h", "1M", "5ms", "0.5s", "1.5mo", "60", "1y", "99999d", timedelta(0)])
def test_an_invalid_width_is_rejected(width):
    with pytest.raises(SettingsError, match="expected a bucket width"):
        resample_rows([build_frame(0, 1)], width)


def test_python_and_csv_have_the_same_rows(headcount, tmp_path):
    zone = {"name": "queue", "count": 4.0, "per_m2": 0.5}
    table = write_counts(tmp_path / "t", [build_frame(7 * step, step, zones=[zone]) for step in range(20)])
    expected = resample_counts(table, "1h")
    assert resample_counts(read_counts(table), "1H").equals(expected)
    assert headcount("report", table, tmp_path / "r.csv", "--resample", "1h").status == 0
    rows = read_csv(tmp_path / "r.csv")
    assert list(rows[0]) == expected.column_names
    assert [(level, len(list(group))) for level, group in groupby(row["level"] for row in rows)] == [
        ("camera", 3),
        ("zone", 3),
    ]
    for name in ("mean", "peak", "coverage"):
        assert [float(row[name]) for row in rows] == expected[name].to_pylist()
    assert (rows[-1]["start"], rows[-1]["mean_per_m2"]) == ("2025-06-02T02:00:00+00:00", "0.5")
