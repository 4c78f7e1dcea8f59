"""Formats the values in the HTML report as templates/format.js does."""

from zoneinfo import ZoneInfo

from headcount.reports.buckets import DAY, HOUR, MINUTE, SECOND, to_datetime

_DURATION_UNITS = ((DAY, "d"), (HOUR, "h"), (MINUTE, "min"), (SECOND, "s"))


def format_time(time: int, timezone: ZoneInfo) -> str:
    return f"{to_datetime(time, timezone):%Y-%m-%d %H:%M:%S %Z}"


def format_duration(duration: int) -> str:
    """Format a number of microseconds with its two largest units, such as "2 h 5 min"."""
    if duration < 9.5 * SECOND:
        return f"{duration / SECOND:.2g} s"
    index = next((index for index, (size, _) in enumerate(_DURATION_UNITS[:2]) if duration >= size), 2)
    (major_size, major_name), (minor_size, minor_name) = _DURATION_UNITS[index : index + 2]
    major_count, remainder = divmod((duration + minor_size // 2) // minor_size * minor_size, major_size)
    parts = ((major_count, major_name), (remainder // minor_size, minor_name))
    return " ".join(f"{count:,} {name}" for count, name in parts if count)


def format_coverage(fraction: float) -> str:
    """Format a fraction. Only a complete one is 100%, and only an empty one is 0%."""
    text = f"{fraction:.0%}"
    if text == "100%" and fraction < 0.9999:
        return ">99%"
    return "<1%" if text == "0%" and fraction > 0 else text


def truncate_start(text: str, max_length: int = 80) -> str:
    return text if len(text) <= max_length else f"…{text[-max_length:]}"
