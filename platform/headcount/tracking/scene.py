"""Counting the crossings in an uninterrupted sequence of sampled frames."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from headcount.cameras.config import Camera
from headcount.inference.counter import Counter
from headcount.inference.multiscale import get_base_downscale_factor
from headcount.schemas.crossings import Crossing
from headcount.tracking.band import BandDensity, Density
from headcount.tracking.flux import FluxIntegrator, FluxState
from headcount.tracking.heads import Heads, detect_heads, measure_change, measure_displacements
from headcount.tracking.lines import build_lines, get_direction
from headcount.tracking.track_crossings import MAX_PASS_SECONDS, Pass, TrackCrossingDetector
from headcount.tracking.tracker import SETTLE_SECONDS, HeadTracker, SettledSamples, TrackerState

TrackCallback = Callable[[SettledSamples], None]
MAX_DELAY_SECONDS = SETTLE_SECONDS + MAX_PASS_SECONDS + 2  # From a crossing's time until it is reported.

# The scale multiplies every distance in the tracker. It is the walking speed in units of `_REFERENCE_SPEED`, because
# larger people move more pixels per second.
_REFERENCE_SPEED = 40.0
_MIN_WALKING_SPEED = 12.0
_MAX_SCALE = 5.0  # Relative to the scale that the frame size implies.
_MAX_SPEED_WEIGHT = 40.0  # The speed is averaged over about this many detections.
_BAND_BASE, _BAND_PER_SCALE = 32, 24  # The band's half-width, in pixels.
# The time between samples. It falls toward the minimum if a dense crowd moves over `_MAX_FLUX_STEP` pixels in it.
_MIN_INTERVAL_SECONDS, _MOVING_INTERVAL_SECONDS, _IDLE_INTERVAL_SECONDS = 0.08, 0.2, 1 / 3
_MAX_FLUX_STEP = 16.0
_CROWD_WINDOW_SIZE = 192
_DENSE_COUNT = 7.0  # With more people than this in the window, heads overlap too much to be tracked.
_UNTRACKED_COUNT = 12.0  # Tracking continues up to this count, so that tracks reach the edge of a dense region.
_PROBE_INTERVAL_SECONDS = 4.0
_MIN_MOTION_STEP = 4.0  # In pixels at scale 1. A smaller displacement between samples may be noise.
_MIN_MOTION_MASS = 0.4
_MIN_MOTION_CHANGE = 20.0  # In gray levels. Compression noise can displace a block's match, but changes it less.


class SceneState(NamedTuple):
    """The state of a `SceneCounter` without its pixels, which must not be stored."""

    size_hw: tuple[int, int]
    downscale_factor: int
    speed: tuple[float, float]  # And its weight.
    probe: tuple[float | None, float]  # The time and the count.
    sample_interval_seconds: float
    has_changed: bool
    tracker: TrackerState
    passes: list[list[Pass | None]]  # For each line, and each track.
    fluxes: list[FluxState]
    flux_remainders: list[tuple[float, float]]  # For each line, in and out.

    @property
    def has_flux(self) -> bool:
        """True if a dense crowd was moving on a line."""
        return any(np.any(flux.velocities_xy) for flux in self.fluxes)


class SceneCounter:
    """Combines tracking, where heads are apart, with flux, where they are not. All frames have the size `size_hw`."""

    def __init__(
        self, counter: Counter, camera: Camera, size_hw: tuple[int, int], on_track: TrackCallback | None = None
    ) -> None:
        assert camera.geometry is not None
        camera.geometry.validate_image_size(size_hw)
        self._counter, self._geometry, self.size_hw = counter, camera.geometry, size_hw
        self._on_track = on_track
        self._lines = sorted(build_lines(camera.settings, size_hw), key=lambda line: line.name)
        self._tracker = HeadTracker()
        self._detectors = [TrackCrossingDetector(line) for line in self._lines]
        self._min_scale = get_base_downscale_factor(counter.model.manifest.network, size_hw)
        self._speed, self._speed_weight = _REFERENCE_SPEED * self._min_scale, 1.0
        self._set_band(self._build_band(self._min_scale))
        self._flux_remainders = np.zeros((len(self._lines), 2))
        self._gray: NDArray[np.uint8] | None = None
        self._seconds = self._probe_seconds = -math.inf
        self._probe_count = 0.0  # The people in the band at `_probe_seconds`.
        self.sample_interval_seconds = _MIN_INTERVAL_SECONDS
        self.has_changed = False  # Whether the band differs from the previous sample's.
        self.is_duplicate = False  # Unlike `has_changed`, it ignores a change of the band's width.
        self.has_motion = False  # Whether people moved since the previous sample, which a change of lighting is not.

    @property
    def _scale(self) -> float:
        return min(max(self._speed / _REFERENCE_SPEED, self._min_scale), _MAX_SCALE * self._min_scale)

    def export_state(self) -> SceneState:
        return SceneState(
            self.size_hw,
            self._band.downscale_factor,
            (self._speed, self._speed_weight),
            (self._probe_seconds if math.isfinite(self._probe_seconds) else None, self._probe_count),
            self.sample_interval_seconds,
            self.has_changed,
            self._tracker.export_state(),
            [detector.export_passes(self._tracker.tracks) for detector in self._detectors],
            [integrator.export_state() for integrator in self._integrators],
            [(entries, exits) for entries, exits in self._flux_remainders.tolist()],
        )

    def restore_state(self, state: SceneState) -> None:
        """Continue from `state`, before any sample. The motion up to the next sample is extrapolated."""
        self._set_band(self._build_band(state.downscale_factor))
        self._speed, self._speed_weight = state.speed
        probe_seconds, self._probe_count = state.probe
        self._probe_seconds = -math.inf if probe_seconds is None else probe_seconds
        self.sample_interval_seconds, self.has_changed = state.sample_interval_seconds, state.has_changed
        self._tracker, self._seconds = HeadTracker(state.tracker), state.tracker.seconds
        for detector, passes in zip(self._detectors, state.passes, strict=True):
            detector.restore_passes(self._tracker.tracks, passes)
        for integrator, flux_state in zip(self._integrators, state.fluxes, strict=True):
            integrator.restore_state(flux_state)
        self._flux_remainders = np.array(state.flux_remainders)

    def add_sample(self, seconds: float, rgb: NDArray[np.uint8]) -> list[Crossing]:
        gray = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)
        previous_gray, interval = self._gray, seconds - self._seconds
        self._gray, self._seconds = gray, seconds
        is_restored, has_changed = previous_gray is None and math.isfinite(interval), self._update_band(self._band, rgb)
        self.has_changed, self.has_motion = self.has_changed if is_restored else has_changed, False
        self.is_duplicate = self._band.is_duplicate
        is_crowd_arriving = self._band.density.sum() > 2 * self._probe_count + 2
        if self.has_changed and (is_crowd_arriving or seconds - self._probe_seconds >= _PROBE_INTERVAL_SECONDS):
            self._probe_resolution(rgb)
        density = self._band.density * self._counted_fraction
        window_cells = _CROWD_WINDOW_SIZE * self._band.downscale_factor // self._band.cell_size + 1
        crowd_counts = cv2.boxFilter(density, -1, (window_cells, window_cells), normalize=False)
        for integrator in self._integrators:
            integrator.mark_dense_bins(seconds, crowd_counts > _DENSE_COUNT, MAX_DELAY_SECONDS)
        self._track_heads(density, crowd_counts > _UNTRACKED_COUNT, previous_gray, gray, interval)
        crossings = list(self._settle_tracks(final=False))
        interval_limits = [_MOVING_INTERVAL_SECONDS if self.has_changed else _IDLE_INTERVAL_SECONDS]
        if math.isfinite(interval):
            crossings += self._integrate_flux(density, previous_gray, gray, interval)
            interval_limits += (
                _MAX_FLUX_STEP * interval / item.step_size for item in self._integrators if item.step_size
            )
            self.has_motion |= any(item.step_size > _MIN_MOTION_STEP for item in self._integrators)
        self.sample_interval_seconds = max(_MIN_INTERVAL_SECONDS, min(interval_limits))
        return crossings

    def flush(self) -> list[Crossing]:
        """End every track, and return the crossings that were not reported yet."""
        return list(self._settle_tracks(final=True))

    def _track_heads(
        self,
        density: Density,
        is_untracked: NDArray[np.bool_],
        previous_gray: NDArray[np.uint8] | None,
        gray: NDArray[np.uint8],
        interval: float,
    ) -> None:
        """Add the frame's heads to the tracker, and update the walking speed."""
        scale, cell_size = self._scale, self._band.cell_size
        heads = detect_heads(density, cell_size, scale)
        columns, rows = (heads.points_xy / cell_size).astype(np.intp).T
        heads = Heads(*(values[~is_untracked[rows, columns]] for values in heads))
        if previous_gray is None:
            self._tracker.add_heads(
                self._seconds, heads, *self._tracker.extrapolate_motion(heads.points_xy, interval), scale
            )
            return
        forward_xy = measure_displacements(previous_gray, gray, self._tracker.points_xy, interval, scale)
        backward_xy = measure_displacements(gray, previous_gray, heads.points_xy, interval, scale)
        self._tracker.add_heads(self._seconds, heads, forward_xy, backward_xy, scale)
        speeds = np.hypot(*backward_xy.T) / interval
        is_displaced = (heads.masses > _MIN_MOTION_MASS) & (speeds * interval > _MIN_MOTION_STEP * self._min_scale)
        self.has_motion = any(
            measure_change(previous_gray, gray, point_xy, self._min_scale) > _MIN_MOTION_CHANGE
            for point_xy in heads.points_xy[is_displaced]
        )
        weights = np.minimum(heads.masses, 1) ** 2 * (speeds > _MIN_WALKING_SPEED * self._min_scale)
        total_weight = self._speed_weight + float(weights.sum())
        self._speed = (self._speed * self._speed_weight + float(weights @ speeds)) / total_weight
        self._speed_weight = min(total_weight, _MAX_SPEED_WEIGHT)

    def _settle_tracks(self, *, final: bool) -> Iterator[Crossing]:
        for settled in self._tracker.settle_tracks(final=final):
            if self._on_track:
                self._on_track(settled)
            for line, detector, integrator in zip(self._lines, self._detectors, self._integrators, strict=True):
                for seconds, position, sign, person_count in detector.detect_crossings(settled):
                    if not integrator.was_dense(seconds, position):
                        yield from [Crossing(line.name, get_direction(sign), seconds, "track")] * person_count

    def _integrate_flux(
        self, density: Density, previous_gray: NDArray[np.uint8] | None, gray: NDArray[np.uint8], interval: float
    ) -> Iterator[Crossing]:
        seconds = self._seconds - interval / 2
        gray = self._band.downscale_image(gray)
        previous_gray = None if previous_gray is None else self._band.downscale_image(previous_gray)
        for line, integrator, remainders in zip(self._lines, self._integrators, self._flux_remainders, strict=True):
            remainders[:] += integrator.integrate_flux(density, previous_gray, gray, interval)
            for index, sign in enumerate((1, -1)):
                person_count = max(0, round(remainders[index]))
                remainders[index] -= person_count
                yield from [Crossing(line.name, get_direction(sign), seconds, "flux")] * person_count

    def _probe_resolution(self, rgb: NDArray[np.uint8]) -> None:
        """Double the model's resolution if that finds more people, or halve it if large people allow it."""
        factor, count = self._band.downscale_factor, float(self._band.density.sum())
        self._probe_count = count
        if factor > 1:
            self._probe_seconds, band = self._seconds, self._build_band(factor // 2)
            self._update_band(band, rgb)
            if band.density.sum() > 1.1 * count + 0.5:
                self._set_band(band)
                return
        if 2 * factor <= self._scale and 0.5 < count < _DENSE_COUNT:
            self._probe_seconds, band = self._seconds, self._build_band(factor * 2)
            self._update_band(band, rgb)
            if band.density.sum() > 0.92 * count:
                self._set_band(band)

    def _build_band(self, downscale_factor: int) -> BandDensity:
        stride = self._counter.model.manifest.network.stride
        return BandDensity(self._counter.predict_density, stride, self._lines, self.size_hw, downscale_factor)

    def _update_band(self, band: BandDensity, rgb: NDArray[np.uint8]) -> bool:
        return band.update_density(rgb, _BAND_BASE * self._min_scale + _BAND_PER_SCALE * self._scale)

    def _set_band(self, band: BandDensity) -> None:
        self._band, grid_hw = band, band.density.shape
        ones = np.ones([-(-side // band.cell_size) for side in self.size_hw], np.float32)
        coverage = self._geometry.split_density(ones, self.size_hw, band.cell_size)[0][: grid_hw[0], : grid_hw[1]]
        self._counted_fraction: Density = np.zeros(grid_hw, np.float32)  # Of each cell: the part outside `ignore_xy`.
        self._counted_fraction[: coverage.shape[0], : coverage.shape[1]] = coverage
        self._integrators = [
            FluxIntegrator(line, grid_hw, band.cell_size, band.downscale_factor) for line in self._lines
        ]
