"""Linking detected heads into tracks.

Heads in consecutive frames are matched by optical flow. Track fragments are then joined across occlusions by their
velocities. Both costs are symmetric in time, so a reversed video gives the reversed tracks.
"""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from headcount.tracking.heads import Heads, Points

MAX_GAP_SECONDS = 2.0
_VELOCITY_SECONDS = 0.8  # The duration at each end of a fragment that its velocity is estimated from.
SETTLE_SECONDS = MAX_GAP_SECONDS + _VELOCITY_SECONDS  # Samples older than this can no longer change tracks.
_HISTORY_SECONDS = 2.0  # Settled samples are retained for this long.
# Matching tolerances, in pixels and pixels per second at scale 1.
_STEP_TOLERANCE, _STEP_TOLERANCE_PER_PIXEL = 5.0, 0.3
_GAP_TOLERANCE, _GAP_TOLERANCE_PER_SECOND = 15.0, 18.0
_VELOCITY_TOLERANCE = 70.0
_GAP_COST = 0.3  # Of a gap of `MAX_GAP_SECONDS`. A match must cost less than 1.
_NOISE_COST = 0.2


class Sample(NamedTuple):
    seconds: float
    x: float
    y: float
    mass: float
    scale: float


@dataclass(eq=False)
class Track:
    samples: list[Sample]
    settled_count: int = 0  # The number of leading `samples` that `HeadTracker.settle_tracks` has returned.
    is_settled: bool = False  # True once a sample is settled, after which the track cannot continue another.
    flows: list[tuple[float, float, float]] = field(default_factory=list)  # Seconds, and the velocity in x and y.

    def estimate_velocity(self, seconds: float) -> list[float]:
        """Return the median optical flow within `_VELOCITY_SECONDS` of `seconds`."""
        flows = [flow[1:] for flow in self.flows if abs(flow[0] - seconds) <= _VELOCITY_SECONDS]
        return [statistics.median(values) for values in zip(*flows, strict=True)] if flows else [0, 0]


class SettledSamples(NamedTuple):
    track: Track
    samples: list[Sample]
    is_final: bool  # True if the track has no further samples.


class TrackerState(NamedTuple):
    active: list[Track]
    ended: list[Track]
    seconds: float


class HeadTracker:
    def __init__(self, state: TrackerState | None = None) -> None:
        self._active = _copy_tracks(state.active) if state else []  # One for each head of the last frame.
        self._ended = _copy_tracks(state.ended) if state else []
        self._seconds = state.seconds if state else -math.inf

    @property
    def tracks(self) -> list[Track]:
        return self._active + self._ended

    def export_state(self) -> TrackerState:
        return TrackerState(_copy_tracks(self._active), _copy_tracks(self._ended), self._seconds)

    def extrapolate_motion(self, points_xy: Points, interval: float) -> tuple[Points, Points]:
        """Return `forward_xy` and `backward_xy` for `add_heads`, assuming that each track keeps its velocity."""
        if not self._active:
            return np.empty((0, 2)), np.zeros_like(points_xy)
        forward_xy = np.array([track.estimate_velocity(self._seconds) for track in self._active]) * interval
        nearest_indices = _get_norms(points_xy[:, None] - (self.points_xy + forward_xy)).argmin(axis=1)
        return forward_xy, -forward_xy[nearest_indices]

    @property
    def points_xy(self) -> Points:
        """The heads of the last frame."""
        return np.array([(track.samples[-1].x, track.samples[-1].y) for track in self._active]).reshape(-1, 2)

    def add_heads(self, seconds: float, heads: Heads, forward_xy: Points, backward_xy: Points, scale: float) -> None:
        """Add a frame. `forward_xy` is the motion of `points_xy` to it, and `backward_xy` of `heads` from it."""
        interval, self._seconds = seconds - self._seconds, seconds
        steps_xy = heads.points_xy[None] - self.points_xy[:, None]
        errors = (_get_norms(steps_xy - forward_xy[:, None]) + _get_norms(steps_xy + backward_xy[None])) / 2
        tolerances = _STEP_TOLERANCE * scale + _STEP_TOLERANCE_PER_PIXEL * _get_norms(steps_xy)
        matches = {column: row for row, column in _match_pairs(errors / tolerances)}
        for track, (x, y) in zip(self._active, (forward_xy / interval).tolist(), strict=True):
            track.flows.append((seconds - interval / 2, x, y))
        previous, self._active, matched_rows = self._active, [], set(matches.values())
        self._ended += (track for row, track in enumerate(previous) if row not in matched_rows)
        for index, ((x, y), mass) in enumerate(zip(heads.points_xy.tolist(), heads.masses.tolist(), strict=True)):
            track = previous[matches[index]] if index in matches else Track([])
            track.samples.append(Sample(seconds, x, y, mass, scale))
            if math.isfinite(interval):
                velocity_x, velocity_y = (-backward_xy[index] / interval).tolist()
                track.flows.append((seconds - interval / 2, velocity_x, velocity_y))
            self._active.append(track)

    def settle_tracks(self, *, final: bool = False) -> list[SettledSamples]:
        """Return the samples that have become older than `SETTLE_SECONDS`, or with `final` all remaining ones."""
        horizon = math.inf if final else self._seconds - SETTLE_SECONDS
        if final:
            self._ended, self._active = self._ended + self._active, []
        self._close_gaps(horizon)
        results = []
        for track in self._ended + self._active:
            samples = [sample for sample in track.samples[track.settled_count :] if sample.seconds <= horizon]
            if samples:
                _trim_history(track, samples[0].seconds - _HISTORY_SECONDS)
                track.settled_count, track.is_settled = track.settled_count + len(samples), True
                results.append(SettledSamples(track, samples, samples[-1] is track.samples[-1]))
        self._ended = [track for track in self._ended if track.samples[-1].seconds > horizon]
        return results

    def _close_gaps(self, horizon: float) -> None:
        """Join each track that ended by `horizon` to its continuation. Tracks that ended later compete for these."""
        if not any(track.samples[-1].seconds <= horizon for track in self._ended):
            return
        ends = sorted(self._ended, key=lambda track: track.samples[-1].seconds)
        starts = [track for track in self._ended + self._active if not track.is_settled]
        if not starts:
            return
        pairs = _match_pairs(_compute_gap_costs(ends, starts))
        matches = [(ends[row], starts[column]) for row, column in pairs if ends[row].samples[-1].seconds <= horizon]
        for track, successor in reversed(matches):  # Latest first, so that a chain of fragments joins up.
            track.samples += successor.samples
            track.flows += successor.flows
            self._ended.remove(track)
            tracks = self._ended if successor in self._ended else self._active
            tracks[tracks.index(successor)] = track


def _copy_tracks(tracks: list[Track]) -> list[Track]:
    return [replace(track, samples=track.samples.copy(), flows=track.flows.copy()) for track in tracks]


def _compute_gap_costs(ends: list[Track], starts: list[Track]) -> NDArray[np.float64]:
    """Return the cost of continuing each track of `ends` with each of `starts`."""
    last, first = np.array([track.samples[-1] for track in ends]), np.array([track.samples[0] for track in starts])
    end_velocities = np.array([track.estimate_velocity(track.samples[-1].seconds) for track in ends])[:, None]
    start_velocities = np.array([track.estimate_velocity(track.samples[0].seconds) for track in starts])[None]
    gaps, offsets_xy = first[None, :, 0] - last[:, None, 0], first[None, :, 1:3] - last[:, None, 1:3]
    scales = (first[None, :, 4] + last[:, None, 4]) / 2
    errors = _get_norms(offsets_xy - gaps[..., None] * (end_velocities + start_velocities) / 2)
    costs = (errors / (scales * (_GAP_TOLERANCE + _GAP_TOLERANCE_PER_SECOND * gaps.clip(0)))) ** 2
    costs += (_get_norms(end_velocities - start_velocities) / (scales * _VELOCITY_TOLERANCE)) ** 2
    costs += _GAP_COST * gaps / MAX_GAP_SECONDS
    # Short, faint fragments are often noise, and must not take a real track's continuation.
    end_noise, start_noise = (
        np.exp([-sum(sample.mass for sample in track.samples[:20]) / 2 for track in tracks])
        for tracks in (ends, starts)
    )
    costs += _NOISE_COST * (end_noise[:, None] + start_noise[None])
    return np.where((gaps > 0) & (gaps <= MAX_GAP_SECONDS), costs, np.inf)


def _match_pairs(costs: NDArray[np.float64]) -> list[tuple[int, int]]:
    """Return the cheapest assignment's (row, column) pairs, sorted by row. Leaving a pair unmatched costs 1."""
    rows, columns = linear_sum_assignment(np.minimum(costs, 1))
    return [
        (row, column) for row, column in zip(rows.tolist(), columns.tolist(), strict=True) if costs[row, column] < 1
    ]


def _trim_history(track: Track, start_seconds: float) -> None:
    """Drop the settled samples before `start_seconds`, so that a head that never leaves takes constant memory."""
    count = sum(sample.seconds < start_seconds for sample in track.samples[: track.settled_count])
    del track.samples[:count]
    track.settled_count -= count
    track.flows = [flow for flow in track.flows if flow[0] >= start_seconds]


def _get_norms(vectors_xy: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.hypot(vectors_xy[..., 0], vectors_xy[..., 1]))
