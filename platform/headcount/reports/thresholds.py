"""Thresholds on a count or a density, and the series that each applies to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from headcount.errors import SettingsError
from headcount.reports.timeseries import FloatArray, Periods, TimeSeries, find_periods

_THRESHOLD_PATTERN = re.compile(
    r"(?:(?P<target>.+)=)?\s*(?P<value>\d+(?:\.\d+)?)\s*(?P<unit>/\s*m[2²])?", re.DOTALL | re.IGNORECASE
)


class Threshold(NamedTuple):
    target: str | None  # A group, a camera, a zone or "CAMERA/ZONE". None applies to every camera and zone.
    value: float
    is_per_m2: bool

    def __str__(self) -> str:
        return f"{self.value:g}/m²" if self.is_per_m2 else f"{self.value:g}"

    def applies_to(self, series: TimeSeries) -> bool:
        group, camera, zone = series.key
        names = (group,) if camera is None else (None, camera) if zone is None else (None, zone, f"{camera}/{zone}")
        return self.target in names and not (self.is_per_m2 and series.per_m2 is None)

    def get_values(self, series: TimeSeries) -> FloatArray:
        """Return the values of `series` in this threshold's unit."""
        return series.per_m2 if self.is_per_m2 and series.per_m2 is not None else series.counts

    def find_periods(self, series: TimeSeries) -> Periods:
        values = self.get_values(series)
        return find_periods(series.timeline, values > self.value, values)


def parse_thresholds(texts: Sequence[str]) -> list[Threshold]:
    thresholds = []
    for text in texts:
        if not (match := _THRESHOLD_PATTERN.fullmatch(text)):
            raise SettingsError(f"expected a threshold such as 80, north=80 or queue=2.5/m2, not {text!r}")
        thresholds.append(Threshold(match["target"], float(match["value"]), bool(match["unit"])))
    return list(dict.fromkeys(thresholds))


def validate_thresholds(thresholds: Sequence[Threshold], all_series: Sequence[TimeSeries]) -> None:
    """Reject a threshold that applies to no series: it would seem never to be exceeded.

    Without any series, as when no image has a capture time, the report has its own warning.
    """
    for threshold in thresholds:
        if all_series and not any(map(threshold.applies_to, all_series)):
            text = f"{threshold.target}={threshold}" if threshold.target else str(threshold)
            expected_target = "zone with a known area" if threshold.is_per_m2 else "camera or zone"
            raise SettingsError(f"the threshold {text!r} matches no {expected_target} in the table")


def select_thresholds(series: TimeSeries, thresholds: Sequence[Threshold]) -> list[Threshold]:
    """Return the thresholds for `series`. One with a target overrides those of the same unit without a target."""
    applicable = [threshold for threshold in thresholds if threshold.applies_to(series)]
    overridden_units = {threshold.is_per_m2 for threshold in applicable if threshold.target}
    selected = [item for item in applicable if item.target or item.is_per_m2 not in overridden_units]
    return list({str(threshold): threshold for threshold in selected}.values())
