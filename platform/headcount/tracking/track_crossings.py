"""Deciding when a tracked head has crossed a line.

A pass is the part of a track that lies in the dead zone around a line. It is judged as a whole, by the sides on which
it starts and ends, so a head that lingers on the line counts at most once.
"""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headcount.tracking.lines import CountingLine
from headcount.tracking.tracker import MAX_GAP_SECONDS, Sample, SettledSamples, Track

# Distances from the line, in pixels at scale 1.
_DEAD_ZONE = 20.0
_WIDE_DEAD_ZONE = 42.0  # Applies once a head has crossed twice without leaving it: larger people sway further.
_CLEAR_DISTANCE = 8.0  # A track that starts or ends further away than this is unambiguously on that side.
_MIN_TURN_DEPTH = 3.0  # A head that turns back beyond this, without lingering, has crossed twice.
MAX_PASS_SECONDS = 5.0  # A longer pass is lingering. A crossing is also dated at most this long before its pass ends.
_MASS_SECONDS = 0.75 * MAX_GAP_SECONDS  # A crossing's mass is estimated from the samples within this time of it.
_MIN_MASS = 0.2
# Heads that overlap hide part of each other's density, so both values lean toward the higher count.
_MASS_QUANTILE = 0.6
_ROUNDING_OFFSET = 0.7


class TrackCrossing(NamedTuple):
    seconds: float
    position: float  # Along the line.
    sign: int  # 1 for "in".
    person_count: int


class _Point(NamedTuple):
    seconds: float
    position: float
    distance: float  # Signed, in pixels at scale 1.


@dataclass
class Pass:
    start: _Point
    end: _Point
    earlier_crossing_count: int = 0  # Since the track was last outside `_WIDE_DEAD_ZONE`.
    depth: float = 0  # The greatest distance on the side opposite to `start`.
    net_sign: int = 0  # The sum of the signs of the intersections with the line.
    first_intersection: TrackCrossing | None = None
    last_intersection: TrackCrossing | None = None

    def list_crossings(self) -> list[TrackCrossing]:
        if self.first_intersection is None or self.last_intersection is None:
            return []
        is_brief = self.end.seconds - self.start.seconds <= MAX_PASS_SECONDS
        near_distance, far_distance = sorted([abs(self.start.distance), abs(self.end.distance)])
        if not self.net_sign:
            is_turn = is_brief and near_distance > _DEAD_ZONE and self.depth > _MIN_TURN_DEPTH
            return [self.first_intersection, self.last_intersection] if is_turn else []
        if far_distance > _DEAD_ZONE:
            is_crossing = is_brief or near_distance > _CLEAR_DISTANCE
        else:  # The head was visible only inside the dead zone.
            is_crossing = is_brief and near_distance + far_distance > _DEAD_ZONE
        return [self.last_intersection._replace(sign=1 if self.net_sign > 0 else -1)] if is_crossing else []


class TrackCrossingDetector:
    def __init__(self, line: CountingLine) -> None:
        self._line = line
        self._passes: dict[Track, Pass] = {}

    def export_passes(self, tracks: list[Track]) -> list[Pass | None]:
        return [copy(self._passes.get(track)) for track in tracks]

    def restore_passes(self, tracks: list[Track], passes: list[Pass | None]) -> None:
        self._passes = {track: copy(item) for track, item in zip(tracks, passes, strict=True) if item}

    def detect_crossings(self, settled: SettledSamples) -> Iterator[TrackCrossing]:
        track = settled.track
        for sample in settled.samples:
            point = self._project_sample(sample)
            current = self._passes.setdefault(track, Pass(point, point))
            self._extend_pass(current, point, track)
            dead_zone = _WIDE_DEAD_ZONE if current.earlier_crossing_count >= 2 else _DEAD_ZONE
            if abs(point.distance) > dead_zone or (settled.is_final and sample is settled.samples[-1]):
                crossings = current.list_crossings()
                for crossing in crossings:
                    yield crossing._replace(seconds=max(crossing.seconds, point.seconds - MAX_PASS_SECONDS))
                crossing_count = current.earlier_crossing_count + len(crossings)
                self._passes[track] = Pass(point, point, crossing_count * (abs(point.distance) <= _WIDE_DEAD_ZONE))
        if settled.is_final:
            del self._passes[track]

    def _project_sample(self, sample: Sample) -> _Point:
        position, distance = self._line.project_points((sample.x, sample.y))
        return _Point(sample.seconds, float(position), float(distance) / sample.scale)

    def _extend_pass(self, current: Pass, point: _Point, track: Track) -> None:
        previous, current.end = current.end, point
        current.depth = max(current.depth, -point.distance if current.start.distance > 0 else point.distance)
        if (point.distance > 0) == (previous.distance > 0):
            return
        fraction = previous.distance / (previous.distance - point.distance)
        position = previous.position + fraction * (point.position - previous.position)
        if 0 <= position <= self._line.length:
            seconds = previous.seconds + fraction * (point.seconds - previous.seconds)
            crossing = TrackCrossing(seconds, position, 1 if point.distance > 0 else -1, _count_people(track, seconds))
            current.net_sign += crossing.sign
            current.first_intersection, current.last_intersection = current.first_intersection or crossing, crossing


def _count_people(track: Track, seconds: float) -> int:
    """Return the number of people in `track` around `seconds`. Heads that are close together form one track."""
    masses = [sample.mass for sample in track.samples if abs(sample.seconds - seconds) <= _MASS_SECONDS]
    mass = float(np.quantile(masses, _MASS_QUANTILE))
    return 0 if mass < _MIN_MASS else max(1, math.floor(mass + _ROUNDING_OFFSET))
