"""The `report` command: its CSV files, its selection of rows, and the text of its HTML summary."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest

from headcount import resample_crossings
from headcount.reports import count_report
from headcount.tables.count_settings import CameraVersion, RunSettings, SettingsHistory, write_settings_history
from headcount.tables.crossing_table import append_crossing_rows
from support.factories import build_count_row
from support.occupancy import MONDAY, build_crossing_rows, build_frame, read_csv, write_counts

SPECIAL_TEXT = '=1+1 <script>alert("x")</script>;@a'
START_TIME = datetime(2027, 10, 30, 22, tzinfo=UTC)  # DST ends in Berlin three hours later.


@pytest.fixture(scope="module")
def table_uri(tmp_path_factory):
    """One frame per 10 minutes for 6 hours, with a peak at the DST transition, a gap, dark frames and an error."""
    rows = []
    for step in (step for step in range(36) if not 24 < step < 30):
        count = 90.0 + step if 16 <= step <= 19 else 10.0
        zones = [{"name": SPECIAL_TEXT, "count": count / 2, "per_m2": count / 40}]
        row = {"count": count, "zones": zones, "flags": ["dark"] * (step in (2, 3))}
        row = {"count": None, "error": "<b>truncated"} if step == 8 else row
        time_columns = {"captured_at": START_TIME + timedelta(minutes=10 * step), "timezone": "Europe/Berlin"}
        rows.append(build_count_row(f"/in/{step}{SPECIAL_TEXT}.jpg", camera=f"+{SPECIAL_TEXT}", **time_columns, **row))
    rows += [build_count_row(f"/in/{path}/1.jpg") for path in ("a/cam/2027/01/31", "b/cam/2027-01-31", "07/day.tar!")]
    return write_counts(tmp_path_factory.mktemp("counts"), rows)


@pytest.fixture
def report(headcount, tmp_path):
    """Return `report(table, suffix, *flags)`, which gives a CSV file's rows or an HTML file's text without scripts."""

    def run_report(table, suffix, *flags):
        result = headcount("report", table, path := tmp_path / f"report.{suffix}", "--overwrite", *flags)
        assert result.status == 0, result.err
        if suffix.lower() == "csv":
            return read_csv(path)
        markup = re.sub(r"<(script|style).*?</\1>", "", path.read_text(), flags=re.DOTALL)
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())

    return run_report


def test_csv_has_local_times_and_escapes_formulas(report, table_uri):
    rows = report(table_uri, "CSV", "--start", "2027-10-31T02:50", "--end", "2027-10-31T01:05Z")
    escaped_text = SPECIAL_TEXT.replace(";", ";'")
    assert [(row["captured_at"], row["camera"], row["zone"], row["count"], row["per_m2"]) for row in rows] == [
        ("2027-10-31T02:50:00+02:00", f"'+{escaped_text}", "", "107", ""),
        ("2027-10-31T02:50:00+02:00", f"'+{escaped_text}", f"'{escaped_text}", "53.5", "2.675"),
        ("2027-10-31T02:00:00+01:00", f"'+{escaped_text}", "", "108", ""),
        ("2027-10-31T02:00:00+01:00", f"'+{escaped_text}", f"'{escaped_text}", "54", "2.7"),
    ]
    for flags in (("--resample", "1h"), ("--periods", "--threshold", 50)):
        assert {row["zone"] for row in report(table_uri, "csv", *flags)} == {"", f"'{escaped_text}"}


def test_csv_separates_whole_frames_from_zones_and_from_unusable_frames(report, tmp_path):
    zones = [{"name": "queue", "count": 4.0, "per_m2": None}]
    frames = [
        build_frame(0, 10, zones=zones),
        build_frame(1440, 1, zones=zones, flags=["dark"]),
        build_frame(9, 5, "a"),
    ]
    table = write_counts(tmp_path / "t", frames)
    assert [(row["camera"], row["level"], row["camera_count"], row["zone_count"]) for row in report(table, "csv")] == [
        ("a", "camera", "5", ""),
        ("north", "camera", "10", ""),
        ("north", "zone", "", "4"),
        ("north", "camera", "", ""),
        ("north", "zone", "", ""),
    ]
    assert [row["count"] for row in report(table, "csv", "--level", "camera")] == ["5", "10", "1"]


def test_periods_have_real_durations_across_a_transition(report, table_uri, tmp_path):
    rows = report(table_uri, "csv", "--periods", "--threshold", 100, "--threshold", f"{SPECIAL_TEXT}=2.7/m2")
    assert [(row["start"], row["duration_seconds"], row["peak"], row["unit"], row["frames"]) for row in rows] == [
        ("2027-10-31T02:40:00+02:00", "2400", "109", "people", "4"),
        ("2027-10-31T02:10:00+01:00", "600", "2.725", "people_per_m2", "1"),
    ]
    assert report(table_uri, "csv", "--periods", "--threshold", 999) == []
    assert "duration_seconds" in (tmp_path / "report.csv").read_text()


def test_summary_names_the_peak_the_outages_and_the_untimed_images(report, table_uri):
    text = report(table_uri, "html", "--threshold", 50)
    for expected in (
        f"Highest count 109 +{SPECIAL_TEXT}",
        "Time above 50 40 min",
        "Missing data 1 h 20 min no frames: 50 min; dark: 20 min; not counted: 10 min",
        "no frames 50 min 2027-10-31 03:10:00 CET 2027-10-31 04:00:00 CET",
        "which are in no time series: 3",
        "07 1 1.0 1 /in/07/day.tar!/1.jpg a/cam 1 1.0 1 /in/a/cam/2027/01/31/1.jpg b/cam",
        "<b>truncated",
    ):
        assert expected in text


@pytest.mark.parametrize("flags", [("html",), ("csv",), ("html", "--threshold", 0, "--resample", "1mo")])
@pytest.mark.parametrize(
    "row", [{}, {"captured_at": START_TIME}, {"count": None, "error": "corrupt", "captured_at": START_TIME}]
)
def test_table_with_one_row(report, tmp_path, row, flags):
    table = write_counts(tmp_path / "t", [build_count_row("/in/gate/1.jpg", **row)])
    assert "gate" in str(report(table, *flags))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("html", "--threshold", "quue=5"), "matches no camera"),
        (("html", "--threshold", "2,5/m2"), "expected a threshold such as"),
        (("html", "--only-camera", "a/cm"), "did you mean 'a/cam'"),
        (("html", "--only-model", "other"), "no rows of the model other"),
        (("html", "--timezone", "Mars"), "unknown time zone"),
        (("html", "--start", "2030-01-01"), "its frames are from 2027-10-30 to 2027-10-31"),
        (("html", "--start", "yesterday"), "yesterday"),
        (("html", "--start", "0001-01-01"), "between the years"),
        (("html", "--start", "2027-11-01", "--end", "2027-10-01"), "is not before end"),
        (("csv", "--threshold", "5"), "with --periods"),
        (("csv", "--periods"), "needs a --threshold"),
        (("csv", "--periods", "--resample", "1h"), "one kind of row"),
        (("csv", "--crossings"), "has no crossings"),
    ],
)
def test_invalid_or_unmatched_option_is_rejected(headcount, table_uri, tmp_path, arguments, message):
    suffix, *flags = arguments
    assert headcount("report", table_uri, tmp_path / f"r.{suffix}", *flags).matches_error(message)
    assert list(tmp_path.iterdir()) == []


def test_an_age_and_several_cameras_select_rows(report, tmp_path):
    now = datetime.now(UTC)
    frames = [build_frame(-1440 * days, days, camera, now) for camera in "abc" for days in (1, 6, 8)]
    rows = report(
        write_counts(tmp_path / "t", frames), "csv", "--start", "7d", "--only-camera", "c", "--only-camera", "a"
    )
    assert [(row["camera"], row["count"]) for row in rows] == [("a", "6"), ("a", "1"), ("c", "6"), ("c", "1")]


def test_a_time_range_is_compared_with_the_one_before_and_its_ends_can_be_outages(report, tmp_path):
    frames = [build_frame(60 * hour, 20 if hour < 24 else 25) for hour in range(42)]
    frames += [build_frame(60 * hour, 5, "yard") for hour in range(24)]
    text = report(write_counts(tmp_path / "t", frames), "html", "--start", "2025-06-03", "--end", "2025-06-04")
    for expected in (
        "Change from the period before +25%",
        "north no frames 6 h 2025-06-03 18:00:00 UTC 2025-06-04 00:00:00 UTC",
        "yard no frames 1 d",
        "no frames in this time range: 1 (yard)",
        "north 25.0 +25% 25 2025-06-03 00:00:00 UTC 75%",
    ):
        assert expected in text


def test_without_a_start_the_last_day_is_compared_with_the_day_before(report, tmp_path):
    table = write_counts(tmp_path / "t", [build_frame(60 * hour, 40 if hour < 48 else 30) for hour in range(72)])
    assert "Change from the period before -25%" in report(table, "html")


def test_a_directory_with_several_series_is_one_camera_with_a_warning(report, tmp_path):
    frames = [build_frame(0, 1, None, uri=f"/in/site/{name}_20250602_000000.jpg") for name in ("gate", "yard")]
    assert "The directory site holds several series" in report(write_counts(tmp_path / "t", frames), "html")


def test_stored_settings_give_groups_thresholds_and_the_zone_that_changed(report, tmp_path):
    frames = [
        build_frame(minute, 10 + minute, geometry_hash="g1" if minute < 2 else "g2")
        | {"zones": [{"name": name, "count": 1.0, "per_m2": None} for name in ("queue", "hall")]}
        | ({"model": "/models/tuned", "weights_hash": "w2"} if minute > 3 else {})
        for minute in range(6)
    ]
    table, history = write_counts(tmp_path / "t", frames), SettingsHistory()
    for size in (1, 2):
        polygons = {"queue": [[0, 0], [size, 0], [0, 1]], "hall": [[0, 0], [5, 0], [0, 5]]}
        entry = {"frame_wh": [9, 9], "zones": {name: {"polygon_xy": polygon} for name, polygon in polygons.items()}}
        details = {"entry": entry, "settings": entry, "fingerprint": "", "geometry_hash": f"g{size}", "areas_m2": {}}
        history.camera_versions.append(CameraVersion(camera="north", stored_at=MONDAY + timedelta(size), **details))
    shared = {
        "groups": {"both": {"members": ["north/queue", "north/hall"]}},
        "alerts": {"full": {"camera": "n*", "threshold": 12.5}},
    }
    history.set_settings("", RunSettings(camera_names=("north",), shared=shared), MONDAY)
    write_settings_history(str(table), history)
    text = report(table, "html")
    assert "00:02:00 UTC, north: the zone queue was redrawn." in text
    assert "00:04:00 UTC, north: the model changed from earlier to tuned." in text
    assert "zone hall" not in text
    assert "Time above 12.5 3 min" in text
    assert "both (group) 2.0" in text


def test_past_the_series_limit_the_highest_are_kept(report, tmp_path, monkeypatch):
    monkeypatch.setattr(count_report, "_MAX_SERIES", 2)
    text = report(write_counts(tmp_path / "t", [build_frame(0, count, f"c{count}") for count in range(4)]), "html")
    assert "the 2 with the highest peaks" in text
    assert re.findall(r"c(\d) \d\.0", text) == ["2", "3"]


def test_crossings_by_bucket(report, headcount, tmp_path):
    append_crossing_rows(str(tmp_path / "only"), build_crossing_rows())
    expected = [
        ("north", "door", "00:00", "6", "2", "3"),
        ("north", "gate", "00:00", "0", "1", "3"),
        ("north", "door", "01:00", "1", "4", "0"),
        ("south", "door", "00:00", "7", "0", "7"),
    ]
    table = write_counts(tmp_path / "both", [build_frame(0, 1)])
    append_crossing_rows(str(table / "_crossings"), build_crossing_rows())
    for rows in (report(tmp_path / "only", "csv"), report(table, "csv", "--crossings", "--resample", "1h")):
        assert [
            (row["camera"], row["line"], row["start"][11:16], row["entries"], row["exits"], row["net_occupancy"])
            for row in rows
        ] == expected
        assert float(rows[0]["coverage"]) == pytest.approx(20 / 3600, abs=1e-6)
    assert resample_crossings(table, "1d", camera="north")["net_occupancy"].to_pylist() == [0, 0]
    assert "14 in, 7 out" in report(tmp_path / "only", "html")
    assert "Wrote 1 image and 21 crossings" in headcount("report", table, tmp_path / "r.html").out


def test_time_range_reports_the_number_of_images_with_no_capture_time(report, table_uri):
    warning = "Images with no capture time, which are in no time series: 3."
    assert warning in report(table_uri, "html")
    assert report(table_uri, "html", "--start", "2027-10-31").count(warning) == 1
    assert warning in report(table_uri, "html", "--end", "2027-11-01")
    assert "no capture time" not in report(
        table_uri, "html", "--end", "2027-11-01", "--only-camera", f"+{SPECIAL_TEXT}"
    )
