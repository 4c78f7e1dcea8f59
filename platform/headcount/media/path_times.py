"""Finds the time in a file's path, by a `time_pattern` or by the common formats. It never guesses between readings."""

import re
from contextlib import suppress
from datetime import datetime, timezone
from typing import NamedTuple
from zoneinfo import ZoneInfo

from headcount.media.time_fields import AmbiguousTimeError, UnknownTimeFormatError, build_time, find_detached_offset
from headcount.schemas.time_patterns import compile_time_pattern

_YEAR = r"(?P<Y>(?:19|20)\d\d)"
_DATE_PATTERN = re.compile(
    rf"(?<!\d){_YEAR}(?P<separator>[-_./]?)(?P<m>0[1-9]|1[0-2])(?P=separator)(?P<d>0[1-9]|[12]\d|3[01])"
    r"(?:(?!\d)|(?=\d{6}))",
    re.ASCII,
)
_YEAR_LAST_DATE_PATTERN = re.compile(
    rf"(?<!\d)(?P<first>[0-3]?\d)(?P<separator>[-_.])(?P<second>[0-3]?\d)(?P=separator){_YEAR}(?!\d)", re.ASCII
)
# The lookahead lets matches overlap: 03_18_04_05 has two. A time's two separators are the same, or `h` and `m`.
_CLOCK_PATTERN = re.compile(
    r"(?<!\d)(?=(?P<clock>(?P<H>[01]\d|2[0-3]|\d(?=[.:]\d\d[.:]\d\d|[-_]\d\d[-_]\d\d[-_ ]?(?i:[ap]m)\b))"
    r"(?:(?P<separator>[-_.:/])|(?P<h>h))?(?P<M>[0-5]\d)"
    r"(?(separator)(?P=separator)|(?(h)m))(?P<S>[0-5]\d)(?(h)s?)"
    r"(?:(?(separator)\.|\.?)(?P<f>\d{3}|\d{6}|\d{9}|(?<=\.)\d{1,9}))?(?!\d)))",
    re.ASCII,
)
_ADJACENT_PATTERN = re.compile(r"[-_./T ]?|, | at | - |__")
_CHANNEL_PATTERN = re.compile(r"[-_./ ](?:(?:c|ch|cam|camera|channel)[-_ ]?)?\d{1,6}[-_./ ]", re.IGNORECASE)
_RANGE_SEPARATOR_PATTERN = re.compile(r" ?(?:-|--|~|_to_|to) ?")
_HOUR_OFFSET_PATTERN = re.compile(r"-(?:0[1-9]|1[0-2])(?![-_.:]?\d)")
# Chinese, Japanese and Korean write AM and PM before the time.
_LEADING_MERIDIEM_PATTERN = re.compile(
    r"(?i)(?:(?<![a-z])am|上午|午前|오전|(?P<pm>(?<![a-z])pm|下午|午後|오후))[-_ ]?$"
)
_MAX_DATE_COUNT = 8


class PathTime(NamedTuple):
    time: datetime  # Naive if the path states no offset.
    is_uncertain: bool = False


def parse_pattern_time(pattern: str, path: str, zone: ZoneInfo | None) -> PathTime | None:
    """Parse the first valid match in the last path component that has one, so that a range resolves to its start."""
    matches = list(compile_time_pattern(pattern).finditer(path))
    component_start = path.rfind("/", 0, matches[-1].end()) if matches else 0
    for match in matches:
        if match.end() <= component_start:
            continue
        # Of a repeated directive, use the first in the last component. A directory's date may be the export's.
        names = sorted(match.re.groupindex, key=lambda name: (path.count("/", 0, match.start(name)), -int(name[1:])))
        names_by_code = {name[0]: name for name in names}
        if "I" in names_by_code and "H" in names_by_code:
            del names_by_code["H" if "p" in names_by_code else "I"]
        time_end = max(match.end(name) for code, name in names_by_code.items() if code in "sHIMSfp")
        is_iso = (":" in match[0] or "dT%" in pattern) and time_end == match.end()
        fields = {code: match[name] for code, name in names_by_code.items()}
        with suppress(ValueError):  # The digits are not a valid date.
            return PathTime(build_time(fields, path[time_end:], zone, is_iso=is_iso or None))
    return None


def parse_common_time(path: str, zone: ZoneInfo | None) -> PathTime | None:
    """Parse a date that is followed by a time with seconds. Raise AmbiguousTimeError if there are two readings.

    The time must end in the file name, because a directory's time may be that of an export.
    """
    name_start = path.rfind("/") + 1
    dates = list(_DATE_PATTERN.finditer(path))
    spans = [range(*match.span()) for match in dates]
    dates += [
        match
        for match in _YEAR_LAST_DATE_PATTERN.finditer(path, name_start)
        if not any(match.start("Y") in span or match.start() in span for span in spans)
    ]
    dates.sort(key=re.Match.start)
    # Use the first date in the file name that has a time, and otherwise the last date in a directory.
    ends = [match.start() for match in dates[1:]] + [len(path)]
    candidates = [(date, end) for date, end in zip(dates, ends, strict=False) if end > name_start]
    candidates.sort(key=lambda candidate: candidate[0].end() <= name_start)
    for date, end in candidates[:_MAX_DATE_COUNT]:
        with suppress(ValueError):  # The digits are not a valid date.
            if result := _parse_time_after(date, path, end, zone):
                return result
    return None


def _parse_time_after(date: re.Match[str], path: str, end: int, zone: ZoneInfo | None) -> PathTime | None:
    """Parse the time in `path[date.end() : end]`."""
    text, name_start = path[date.end() : end], path.rfind("/") + 1 - date.end()
    is_directory = text.startswith("/")
    clocks = [
        clock
        for clock in _CLOCK_PATTERN.finditer(text)
        if clock.end("clock") > name_start and _can_follow_date(clock, text[: clock.start()], is_directory)
    ]
    if not clocks:
        if len(re.findall(r"\d", text.rpartition(".")[0])) >= 4:
            raise UnknownTimeFormatError("the numbers after the date are not a time with seconds in a common format")
        return None
    clock, gap = clocks[0], text[: clocks[0].start()]
    # A time that is joined to the date by `T` or by nothing is part of one timestamp.
    if len(clocks) > 1 and gap not in ("", "T") and not _is_range(clocks, text):
        raise AmbiguousTimeError("two groups of digits after the date may be the time")
    is_uncertain = _check_sequence_number(date, clock, gap)
    fields = _read_date_fields(date) | {code: clock[code] for code in "HMSf" if clock[code]}
    if meridiem := _LEADING_MERIDIEM_PATTERN.search(gap):
        fields["p"] = "pm" if meridiem["pm"] else "am"
    suffix = path[date.end() + clock.end("clock") :]
    if gap == "T" and clock["separator"] != ":" and _HOUR_OFFSET_PATTERN.match(suffix):
        raise AmbiguousTimeError("the number after the time may be a UTC offset or a sequence number")
    is_range = len(clocks) > 1 and clocks[1].start() == clock.end("clock") + 1 and gap != "T"
    is_iso = None if is_range else clock["separator"] == ":" or gap == "T"
    time = build_time(fields, suffix, zone, is_iso=is_iso)
    if time.tzinfo is None:
        # An earlier word of the prefix is part of a camera's name, as in `UTC_mall_20270131_180405`.
        last_word = re.split(r"[_ /]|-(?!\d)", path[: date.start()].rstrip("-_ "))[-1]
        if (offset := find_detached_offset(f"{last_word} {gap} {suffix}".rpartition("/")[2])) is not None:
            time = time.replace(tzinfo=timezone(offset))
    return PathTime(time, is_uncertain)


def _check_sequence_number(date: re.Match[str], clock: re.Match[str], gap: str) -> bool:
    """Return True if `clock` may be a zero-padded sequence number. Raise AmbiguousTimeError if that is as likely."""
    if not (clock["clock"].isdigit() and clock["H"].startswith("0")):
        return False
    is_detached = "/" in gap or len(gap) > 3
    is_date_tree = date["separator"] == gap == "/"
    # Scheduled snapshots are taken on the minute. Only one sequence number in 100 ends in 00.
    is_on_the_minute = clock["S"] == "00"
    if clock["H"] != "00":
        return is_detached and not (is_date_tree or is_on_the_minute)
    # In 2027-01-31_000123, the date has separators and the time would have none.
    has_mixed_formats = bool(date["separator"]) and gap in ("-", "_")
    is_probable_time = (is_date_tree and is_on_the_minute) if is_detached else is_on_the_minute or not has_mixed_formats
    if not is_probable_time:
        raise AmbiguousTimeError("six digits that start with 00 may be a time or a sequence number")
    return is_detached


def _can_follow_date(clock: re.Match[str], gap: str, is_directory: bool) -> bool:
    """Return True if `clock` can be the time of the date before `gap`. Six bare digits need to be close to it."""
    if _ADJACENT_PATTERN.fullmatch(gap):
        return True
    if not (clock["separator"] or clock["h"]):
        return _CHANNEL_PATTERN.fullmatch(gap) is not None
    return is_directory or "/" not in gap


def _is_range(clocks: list[re.Match[str]], text: str) -> bool:
    """Return True if `clocks` are a start and an end, as in 18.04.05-18.04.08."""
    start, end = clocks[0], clocks[-1]
    if len(clocks) != 2 or start["separator"] != end["separator"] or end.start() <= start.end("clock"):
        return False
    separator = text[start.end("clock") : end.start()]
    if start["separator"]:
        return True
    is_later = end["clock"] >= start["clock"] or start["H"] == "23"
    return is_later and separator != text[0] and _RANGE_SEPARATOR_PATTERN.fullmatch(separator) is not None


def _read_date_fields(date: re.Match[str]) -> dict[str, str]:
    if date.re is _DATE_PATTERN:
        return {code: date[code] for code in "Ymd"}
    month, day = sorted((int(date["first"]), int(date["second"])))
    if month != day <= 12:
        raise AmbiguousTimeError("the date may have its day or its month first")
    return {"Y": date["Y"], "m": str(month), "d": str(day)}
