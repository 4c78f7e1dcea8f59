"""Capture times from paths and from EXIF."""

from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from headcount import Camera, HeadcountError
from headcount.media.image_decoder import decode_image
from headcount.media.timestamps import resolve_capture_time
from headcount.schemas.cameras import RecordingConfig
from support.factories import encode_image


def resolve_time(name, pattern=None, zone="Europe/Berlin", metadata_time=None, video_seconds=None):
    config = RecordingConfig(timezone=zone, time_pattern=pattern)
    return resolve_capture_time(config, f"/frames/{name}.jpg", metadata_time, video_seconds)


def parse_utc(text):
    """Parse a UTC time of day on 2027-01-31."""
    return datetime.fromisoformat(f"2027-01-31T{text}Z")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("2027-01-31T18:04:05-0500", "23:04:05"),
        ("2027-01-31T18:04:05+0500", "13:04:05"),
        ("2027-01-31 18:04:05-05", "23:04:05"),
        ("2027-01-31 18:04:05 -0330", "21:34:05"),
        ("20270131T180405-0500", "23:04:05"),
        ("2027-01-31T18-04-05-05-00", "23:04:05"),
        ("2027-01-31T18_04_05+05_45", "12:19:05"),
        ("2027-01-31T18:04:05.25+02", "16:04:05.25"),
        ("2027-01-31T18-04-00-000Z", "18:04:00"),
        ("2027-01-31T18-04-05-123Z", "18:04:05.123"),
        ("2027-01-31t18-04-05z", "18:04:05"),
        ("2027-01-31T18-04-05-0001", "17:04:05"),
        ("20270131_180405_UTC+2", "16:04:05"),
        ("20270131_180405 (GMT-5)", "23:04:05"),
        ("20270131_180405UTC+05.30", "12:34:05"),
        ("20270131_180405_utc", "18:04:05"),
        ("20270131_180405_UTC-0001", "18:04:05"),
        ("2027-01-31_18-04-05 UTC +2", "16:04:05"),
        ("2027-01-31_18-04-05_UTC_+02", "16:04:05"),
        ("2027-01-31_18-04-05 [UTC+2]", "16:04:05"),
        ("2027-01-31_18-04-05UTC\N{MINUS SIGN}5", "23:04:05"),
        ("2027-01-31_18-04-05_UTC+5.5", "12:34:05"),
        ("2027-01-31_18-04-05_123_UTC", "18:04:05.123"),
        ("2027-01-31T18-04-05-123-0500", "23:04:05.123"),
        ("2027-01-31_18-04-05_gate_utc", "18:04:05"),
        ("2027-01-31_18-04-05_gate_UTC+2", "16:04:05"),
        ("utc_2027-01-31_18-04-05", "18:04:05"),
        ("UTC_mall_2027-01-31_18-04-05", "17:04:05"),
        ("UTC-mall-2027-01-31_18-04-05", "17:04:05"),
        ("2027-01-31_18-04-05_SN123456Z", "17:04:05"),
        ("2027-01-31-UTC-03.04.05", "03:04:05"),
        ("2027-01-31_18-04-05_18-09-05_UTC", "18:04:05"),
        ("20270131180405_20270131180905Z", "18:04:05"),
        ("2027-01-31_18-04-05_outcome", "17:04:05"),
        ("2027-01-31_18-04-05_123zone", "17:04:05"),
        ("2027-01-31_06-04-05_123_PM", "17:04:05.123"),
        ("2027-01-31_6-04-05 PM", "17:04:05"),
        ("20270131_180405_MSK", "15:04:05"),
        ("20270131_180405_EST", "23:04:05"),
        ("20270131_180405_LEFT", "17:04:05"),
        ("20270131_180405_Zone1", "17:04:05"),
        ("20270131_180405-0007", "17:04:05"),
        ("01-20270131180405-02", "17:04:05"),
        ("2027-01-31_03_18-04-05", "17:04:05"),
        ("2027-01-31-03-18.04.05", "17:04:05"),
        ("2027-01-31_18-04-05_03", "17:04:05"),
        ("2027-01-31_25_18_04_05", "17:04:05"),
        ("20270131_03_180405", "17:04:05"),
        ("20270131_ch03_180405", "17:04:05"),
        ("2027-01-31/03/18-04-05", "17:04:05"),
        ("2027/01/31/18/04/05", "17:04:05"),
        ("2027-01-31/180405", "17:04:05"),
        ("12_01_2027_01_31_18_04_05", "17:04:05"),
        ("IMG_20270131_010023", "00:00:23"),
        ("20270131_180405-190405", "17:04:05"),
        ("2027-01-31_18h04m05s", "17:04:05"),
        ("Photo 2027-01-31 at 6.04.05\u202fPM", "17:04:05"),
        ("2027-01-31 06.04.05 p.m.", "17:04:05"),
        ("2027-01-31 오후 6.04.05", "17:04:05"),
        ("2027-01-31_UTC_18-04-05", "18:04:05"),
        ("2027-01-31_18.04.05_amsterdam", "17:04:05"),
        ("Gate - 1-31-2027, 11.21.12pm", "22:21:12"),
        ("31.01.2027_18.04.05", "17:04:05"),
        ("2027-01-31/001/dav/18/18.04.05-18.04.08[M][0@0][0]", "17:04:05"),
        ("export_20270201_090000/20270131_180405", "17:04:05"),
    ],
)
def test_common_format_gives_the_stated_instant(name, expected):
    assert resolve_time(name) == (parse_utc(expected), False, None)


@pytest.mark.parametrize(
    "name",
    [
        "2027-01-31/000123",
        "2027/01/31/000123",
        "2027-01-31_000123",
        "2027-01-31/03/0123",
        "2027-01-31_03_18_04_05",
        "2027-01-31-18-04-05-03",
        "2027-01-31_03_18-04",
        "2027-01-31_1804_05",
        "20270131_000123_180405",
        "20270131_180405-0500",
        "20270131_180405_IST",
        "20270131T180405-05",
        "Gate - 1-2-2027, 11.21.12pm",
        "2027-01-31/18/gate/04.05",
    ],
)
def test_path_with_two_readings_gives_no_time_and_the_reason(name):
    result = resolve_time(name)
    assert result.utc is None
    assert "--time-pattern" in result.problem


@pytest.mark.parametrize("word", ["WEST", "WET"])
def test_word_that_is_also_an_abbreviation_is_not_an_offset(word):
    assert resolve_time(f"20270131_180405_{word}", zone="America/New_York") == (parse_utc("23:04:05"), False, None)


def test_abbreviation_of_the_configured_zone_resolves_a_repeated_hour():
    assert resolve_time("20271031_023000_CET") == (datetime(2027, 10, 31, 1, 30, tzinfo=UTC), False, None)
    assert resolve_time("20270131_180405_IST", zone="Asia/Kolkata").utc == parse_utc("12:34:05")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("2027/01/31/003000", "00:30"), ("2027-01-31/012345", "01:23:45")],
)
def test_time_that_may_be_a_sequence_number_is_flagged(name, expected):
    assert resolve_time(name, zone="UTC") == (parse_utc(expected), True, None)


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("%m-%d-%Y, %I.%M.%S%p", "Gate - 1-31-2027, 11.21.12pm", "22:21:12"),
        ("%-m-%-d-%Y, %-I.%M.%S%p", "Gate - 01-31-2027, 11.21.12PM", "22:21:12"),
        ("%m-%d-%Y, %H.%M.%S", "Gate - 1-31-2027, 11.21.12pm", "22:21:12"),
        ("%Y%m%d_%H%M%S", "20270131_180405Z", "18:04:05"),
        ("%Y%m%d_%H%M%S", "20270131_180405-0500", "17:04:05"),
        ("%Y%m%d_%H%M%S%z", "20270131_180405-0500", "23:04:05"),
        ("%Y-%m-%dT%H:%M:%S", "2027-01-31T18:04:05-0500", "23:04:05"),
        ("%Y%m%d_%H%M%S_%z", "20270131_180405_utc+2", "16:04:05"),
        ("%Y-%m-%d_*_%H_%M_%S", "2027-01-31_03_18_04_05", "17:04:05"),
        ("%Y%m%d/%Y%m%d_%H%M", "20270201/20270131_1804", "17:04"),
        ("%Y%m%d_%H%M-%H%M", "20270131_1804-1904", "17:04"),
        ("%d %b %Y %Hh", "31 JAN 2027 18h", "17:00"),
        ("%Y/%j/%H%%", "2027/031/18%", "17:00"),
        ("%s%f", "1801418645123", "18:04:05.123"),
        ("%Y/%m/%d/%H%M%S", "2027/01/31/010023", "00:00:23"),
    ],
)
def test_time_pattern_gives_the_stated_instant(pattern, name, expected):
    assert resolve_time(name, pattern) == (parse_utc(expected), False, None)


@pytest.mark.parametrize(("pattern", "message"), [("%Y%m%d_%I%M", "needs %p"), ("%Y%m%d%H%q", "%q is unknown")])
def test_invalid_time_pattern_is_rejected(pattern, message):
    with pytest.raises(HeadcountError, match=message):
        Camera(timezone="UTC", time_pattern=pattern)


def test_missing_time_has_a_reason():
    assert "--timezone" in resolve_time("20270131_180405", zone=None).problem
    assert "no valid match" in resolve_time("20270231_18", "%Y%m%d_%H").problem
    assert "--capture-interval" in resolve_time("20270131_180405_Timelapse", video_seconds=1).problem
    assert resolve_time("IMG_0001") == (None, False, None)


def format_unifi_time(time):
    return f"{time.month}-{time.day}-{time.year}, {time.hour % 12 or 12}.{time:%M.%S}{'ap'[time.hour // 12]}m"


# The patterns of docs/recordings.md. Each function formats a path from a start, an end and a channel number.
RECORDER_LAYOUTS = {
    "%Y-%m-%d/%H/*/%M.%S": lambda start, end, number: f"recordings/{start:%Y-%m-%d/%H}/cam{number}/{start:%M.%S}",
    "%Y-%m-%d/*/*/%H/%H.%M.%S": lambda start, end, number: (
        f"{start:%Y-%m-%d}/{number:03}/dav/{start:%H/%H.%M.%S}-{end:%H.%M.%S}[M][0@0][0]"
    ),
    "%Y-%m-%d/*/jpg/%H/%M/%S": lambda start, end, number: (
        f"{start:%Y-%m-%d}/{number:03}/jpg/{start:%H/%M/%S}[R][0@0][0]"
    ),
    "_%Y%m%d%H%M%S*": lambda start, end, number: f"192.168.1.64_{number:02}_{start:%Y%m%d%H%M%S}{number:03}_TIMING",
    "%m-%d-%Y, %I.%M.%S%p": lambda start, end, number: (
        f"Gate {number} - {format_unifi_time(start)} - {format_unifi_time(end)}"
    ),
    "%Y%m%d%H%M%S": lambda start, end, number: f"{number:02}-{start:%Y%m%d%H%M%S}-{number % 15:02}",
}
ZONES = ["UTC", "Europe/Berlin", "America/New_York", "America/St_Johns", "Asia/Kathmandu", "Australia/Lord_Howe"]
TRANSITIONS = [datetime(2027, 10, 31, 1), datetime(2027, 3, 28, 1), datetime(2027, 11, 7, 6), datetime(2027, 4, 3, 15)]
instants = st.one_of(
    st.datetimes(datetime(2001, 1, 1), datetime(2068, 12, 30)),
    st.builds(
        lambda time, seconds: time + timedelta(seconds=seconds), st.sampled_from(TRANSITIONS), st.integers(-4000, 4000)
    ),
).map(lambda time: time.replace(microsecond=0, fold=0, tzinfo=UTC))


def assert_round_trip(path, pattern, instant, zone):
    local_time, result = instant.astimezone(ZoneInfo(zone)), resolve_time(path, pattern, zone)
    assert result.utc == local_time.replace(fold=0).astimezone(UTC), (path, zone)
    assert result.is_uncertain == (local_time.replace(fold=0).utcoffset() != local_time.replace(fold=1).utcoffset())


def test_docs_give_each_recorder_pattern():
    docs = (Path(__file__).parents[2] / "docs/recordings.md").read_text()
    assert [pattern for pattern in RECORDER_LAYOUTS if f"`{pattern}`" not in docs] == []


@given(instants, st.integers(1, 99))
def test_recorder_patterns_round_trip_in_each_time_zone(instant, number):
    for zone in ZONES:
        start = instant.astimezone(ZoneInfo(zone))
        for pattern, format_path in RECORDER_LAYOUTS.items():
            assert_round_trip(format_path(start, start + timedelta(minutes=5), number), pattern, instant, zone)
        assert_round_trip(f"{start:%d.%m.%y/%Hh%M}", "%d.%m.%y/%Hh%M", instant.replace(second=0), zone)
        for path_format in (
            "%Y%m%d_%H%M%S",
            "%Y-%m-%dT%H-%M-%S",
            f"%Y-%m-%d_{number:02}_%H-%M-%S",
            "%Y-%m-%d %I.%M.%S %p",
        ):
            assert_round_trip(start.strftime(path_format), None, instant, zone)


@given(instants, st.integers(1, 99))
def test_recorder_layout_without_its_pattern_gives_the_right_time_or_none(instant, number):
    for format_path in RECORDER_LAYOUTS.values():
        result = resolve_time(format_path(instant, instant + timedelta(minutes=5), number), zone="UTC")
        assert result.problem if result.utc is None else result.utc.replace(microsecond=0) == instant


@given(instants, st.sampled_from([-600, -210, -60, 0, 60, 330, 345, 840]))
def test_stated_offset_round_trips_whatever_the_configured_zone(instant, offset_minutes):
    time = instant.astimezone(timezone(timedelta(minutes=offset_minutes)))
    for path in (
        time.isoformat(),
        f"{time:%Y%m%dT%H%M%S%z}",
        time.isoformat().replace(":", "-"),
        f"{time:%Y%m%d_%H%M%S_%Z}",
    ):
        assert resolve_time(path).utc == resolve_time(path, zone=None).utc == instant


@pytest.mark.parametrize(
    ("name", "exif_time", "zone", "expected_is_uncertain"),
    [
        ("20270131_180405", "2027-01-31T21:04:05", "Europe/Berlin", True),
        ("20270131_180405", "2027-01-31T17:34:05", "Europe/Berlin", True),
        ("20270131_180405Z", "2027-01-31T18:04:05", "Europe/Berlin", True),
        ("20270131_180405", "2027-01-31T21:04:05+01:00", None, True),
        ("20270131_180405", "2027-01-31T18:04:02", "Europe/Berlin", False),
        ("20270131_180405", "2027-01-31T18:04:05-05:00", "Europe/Berlin", False),
        ("20270131_180405", "2027-01-31T17:04:05Z", "Europe/Berlin", False),
        ("PXL_20270131_170405123", "2027-01-31T18:04:05", "Europe/Berlin", False),
    ],
)
def test_exif_that_contradicts_the_name_is_flagged(name, exif_time, zone, expected_is_uncertain):
    exif_time = datetime.fromisoformat(exif_time)
    result = resolve_time(name, zone=zone, metadata_time=exif_time)
    assert result.utc == exif_time.replace(tzinfo=exif_time.tzinfo or ZoneInfo(zone))
    assert result.is_uncertain == expected_is_uncertain


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"DateTimeOriginal": "2027:01:31 18:04:05", "SubsecTimeOriginal": "25 "}, "2027-01-31T18:04:05.250000"),
        ({"DateTimeOriginal": "2027:01:31 18:04:05", "SubsecTimeOriginal": "007"}, "2027-01-31T18:04:05.007000"),
        (
            {"DateTimeOriginal": "2027-01-31 18:04:05", "DateTimeDigitized": "2028:01:01 00:00:00"},
            "2027-01-31T18:04:05",
        ),
        (
            {"DateTimeOriginal": "0000:00:00 00:00:00", "DateTimeDigitized": "2027:01:31 18:04:05"},
            "2027-01-31T18:04:05",
        ),
        (
            {"DateTimeDigitized": "2027:01:31 18:04:05", "SubsecTimeDigitized": "5", "OffsetTimeDigitized": "-03:00"},
            "2027-01-31T18:04:05.500000-03:00",
        ),
    ],
)
def test_exif_subseconds_and_digitized_time_are_used(tags, expected):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    assert decode_image(encode_image(Image.new("RGB", (8, 8)), "JPEG", exif=exif)).timestamp.isoformat() == expected
