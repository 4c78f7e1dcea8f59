"""Argument and result checks that several API functions share."""

import math
import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, get_args

from headcount.devices import Device, Precision
from headcount.errors import ErrorCode, HeadcountError, SettingsError

if TYPE_CHECKING:
    from headcount.api.counting import FileCounts
    from headcount.api.crossings import CrossingCounts
    from headcount.media.discovery import FileFilter
    from headcount.pipelines.preprocess import PreprocessResult
    from headcount.schemas.summary import RunSummary
    from headcount.storage import Location

_AGE_UNITS = {"h": timedelta(hours=1), "d": timedelta(days=1)}


class ExcessFailuresError(HeadcountError):
    """A run finished, but more than `max_failed_fraction` of its images failed.

    The successful images are stored. `result` is the value that the function would otherwise have returned.
    """

    code = ErrorCode.EXCESS_FAILURES

    def __init__(self, message: str, result: CrossingCounts | FileCounts | PreprocessResult | RunSummary) -> None:
        super().__init__(message, result)  # Pickle calls the constructor with `args`.
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


def validate_range(name: str, value: float | None, minimum: float, maximum: float = math.inf) -> None:
    """Raise `SettingsError` unless `value` is None or in [`minimum`, `maximum`]."""
    if value is not None and not minimum <= value <= maximum:
        expected = f"at least {minimum:g}" if maximum == math.inf else f"between {minimum:g} and {maximum:g}"
        raise SettingsError(f"{name} must be {expected}, not {value!r}")


def validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Raise `SettingsError` unless `value` is one of `choices`."""
    if value not in choices:
        raise SettingsError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def list_sources(sources: Location | Iterable[Location]) -> list[Location]:
    source_list = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not source_list:
        raise SettingsError("sources is empty; expected at least one image, directory or glob")
    return source_list


def validate_run_settings(device: Device, precision: Precision, max_failed_fraction: float) -> None:
    validate_choice("device", device, get_args(Device))
    validate_choice("precision", precision, get_args(Precision))
    validate_range("max_failed_fraction", max_failed_fraction, 0, 1)


def parse_time(name: str, value: datetime | str | None) -> datetime | None:
    """Convert a time, ISO 8601 text or an age such as "7d" to an aware datetime. A time without an offset is UTC."""
    if not value:
        return None
    try:
        if not isinstance(value, datetime):
            if age := re.fullmatch(r"(\d+(?:\.\d+)?)([hd])", str(value).lower()):
                return datetime.now(UTC) - float(age[1]) * _AGE_UNITS[age[2]]
            value = datetime.fromisoformat(str(value))
        return value.replace(tzinfo=value.tzinfo or UTC)
    except ValueError, OverflowError:
        raise SettingsError(
            f"{name}: expected a time such as 2027-01-31, 2027-01-31T18:00+01:00 or 7d, not {value!r}"
        ) from None


def build_file_filter(prefix: str, since: datetime | str | None, until: datetime | str | None) -> FileFilter:
    from headcount.media.discovery import FileFilter

    times = {"since": parse_time("since", since), "until": parse_time("until", until)}
    file_filter = FileFilter(prefix, **{name: time.timestamp() for name, time in times.items() if time})
    if file_filter.since >= file_filter.until:
        raise SettingsError(f"since={since} is not before until={until}")
    return file_filter
