"""Builds a time from the fields that were matched in a path, and from the meridiem and UTC offset that follow them."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

from headcount.schemas.time_patterns import MONTH_NAMES

_SUFFIX_PATTERN = re.compile(
    # 18-04-05-000Z is an ISO time with ":" and "." replaced. Digits are a fraction if more of the time follows them.
    r"(?:[-_,:](?P<f>\d{3}|\d{6})(?=Z(?![a-z\d])|\+|-(?:0\d|1[0-2]):?[03]0(?!\d)|[-_. ]?(?:UTC|GMT|[ap]m)(?![a-z])))?"
    r"(?:[-_. \u202f]?(?P<p>[ap])\.?m\.?(?![a-z]))?"
    r"(?:(?P<separator>[-_. ]?[(\[]?)(?:"
    r"(?P<utc>UTC|GMT)(?![a-z])(?:[_ ](?=[+-]\d))?|(?<![-.(\[])(?P<zulu>Z)(?![a-z\d])"
    r"|(?P<abbreviation>(?-i:[A-Z]{2,3}T|MSK))(?![a-z\d])|(?=[+-]\d))"
    r"(?P<offset>[+-]\d\d?(?:\.(?:5|75)|[-_.:]?[0-5]\d)?(?!\d))?)?",
    re.IGNORECASE | re.ASCII,
)
_DETACHED_ZONE_PATTERN = re.compile(r"(?<![a-z])(?:UTC|GMT)(?![a-z])|(?<=\d{14})Z(?![a-z\d])", re.IGNORECASE)
_OFFSET_PATTERN = re.compile(r"([+-])(\d\d?)(?:\D?(\d\d))?")
# WET and WEST are omitted, because in a file name they are usually words. They apply if `timezone` uses them.
_HOURS_BY_ABBREVIATION = {
    **{"BRT": -3, "MSK": 3, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "SAST": 2, "HKT": 8, "SGT": 8, "JST": 9},
    **{"KST": 9, "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "HST": -10},
    **{"AKST": -9, "AKDT": -8, "PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4},
}
_AMBIGUOUS_ABBREVIATIONS = ("AST", "BST", "CST", "IST")


class UnknownTimeFormatError(Exception):
    """A path has a date, but no time that can be read. The message states why."""


class AmbiguousTimeError(UnknownTimeFormatError):
    """A path can be read as more than one instant."""


def build_time(fields: Mapping[str, str], suffix: str, zone: ZoneInfo | None, *, is_iso: bool | None) -> datetime:
    """Combine `fields`, keyed by strptime directive, with `suffix`, the text after them. Raise ValueError if invalid.

    The result is naive if no offset is stated. `is_iso` decides whether a bare `-0500` in `suffix` is an offset:
    True if it is, False if it may also be a sequence number, and None if it is not.
    """
    if "s" in fields:
        return datetime.fromtimestamp(int(fields["s"]), UTC).replace(microsecond=_parse_fraction(fields.get("f")))
    match = _SUFFIX_PATTERN.match(suffix.replace("\N{MINUS SIGN}", "-"))
    assert match  # Every part of the pattern is optional.
    hour = int(fields.get("H") or fields["I"])
    if (meridiem := fields.get("p") or match["p"]) and ("I" in fields or 1 <= hour <= 12):
        if not 1 <= hour <= 12:
            raise ValueError(f"hour {hour} is not on a 12-hour clock")
        hour = hour % 12 + 12 * meridiem.lower().startswith("p")
    day, microsecond = _build_date(fields), _parse_fraction(fields.get("f") or match["f"])
    time = datetime(day.year, day.month, day.day, hour, int(fields.get("M", 0)), int(fields.get("S", 0)), microsecond)
    if "z" in fields:
        if (offset := _parse_offset(fields["z"].upper().lstrip("UTCGMZ") or "+0")) is None:
            raise ValueError(f"{fields['z']} is not a UTC offset")
        return time.replace(tzinfo=timezone(offset))
    offset = _read_suffix_offset(match, time, zone, is_iso)
    return time if offset is None else time.replace(tzinfo=timezone(offset))


def find_detached_offset(text: str) -> timedelta | None:
    """Return the offset that `text` states at any position, as in `_gate_UTC+2`, or None."""
    if not (marker := _DETACHED_ZONE_PATTERN.search(text)):
        return None
    match = _SUFFIX_PATTERN.match(text.replace("\N{MINUS SIGN}", "-"), marker.start())
    return _read_utc_offset(match) if match else None


def _build_date(fields: Mapping[str, str]) -> date:
    year = int(fields["Y"]) if "Y" in fields else 1969 + (int(fields["y"]) - 69) % 100
    if "j" in fields:
        if (day := date(year, 1, 1) + timedelta(int(fields["j"]) - 1)).year != year:
            raise ValueError(f"{year} has no day {fields['j']}")
        return day
    month_name = fields.get("b") or fields.get("B")
    month = [name[:3] for name in MONTH_NAMES].index(month_name[:3].lower()) + 1 if month_name else int(fields["m"])
    return date(year, month, int(fields["d"]))


def _parse_fraction(digits: str | None) -> int:
    """Convert the digits after a decimal point to microseconds."""
    return int((digits or "").ljust(6, "0")[:6])


def _parse_offset(text: str) -> timedelta | None:
    """Parse an offset such as `+2`, `-0500` or `+05:30`. Return None if no time zone has such an offset."""
    text = re.sub(r"\.75$", ":45", re.sub(r"\.5$", ":30", text))  # Decimal hours.
    if not (match := _OFFSET_PATTERN.fullmatch(text)) or int(match[2]) > 14 or match[3] not in (None, "00", "30", "45"):
        return None
    return timedelta(hours=int(match[2]), minutes=int(match[3] or 0)) * (-1 if match[1] == "-" else 1)


def _read_utc_offset(match: re.Match[str]) -> timedelta:
    """Return the offset of a `match` that has `Z`, `UTC` or `GMT`. A number that is no offset is a sequence number."""
    return (match["utc"] and _parse_offset(match["offset"] or "")) or timedelta()


def _read_suffix_offset(
    match: re.Match[str], time: datetime, zone: ZoneInfo | None, is_iso: bool | None
) -> timedelta | None:
    local_times = [time.replace(tzinfo=zone, fold=fold) for fold in (0, 1)] if zone else []
    if name := match["abbreviation"]:
        if local_time := next((local_time for local_time in local_times if local_time.tzname() == name), None):
            return local_time.utcoffset()
        if name in _AMBIGUOUS_ABBREVIATIONS:
            raise AmbiguousTimeError(f"{name} names several time zones, and the configured timezone is none of them")
        return timedelta(hours=_HOURS_BY_ABBREVIATION[name]) if name in _HOURS_BY_ABBREVIATION else None
    text = match["offset"] or ""
    if match["zulu"] or match["utc"]:
        return _read_utc_offset(match)
    if (offset := _parse_offset(text)) is None or len(text) < 3:
        return None
    if text[0] == "+" or (is_iso is not None and ":" in text) or is_iso:
        return offset
    # A two-digit number is a frame number, as Motion writes it.
    if is_iso is None or len(text) == 3 or any(local_time.utcoffset() == offset for local_time in local_times):
        return None
    raise AmbiguousTimeError("the number after the time may be a UTC offset or a sequence number")
