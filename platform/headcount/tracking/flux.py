"""Counting a dense crowd's crossings as the integral of density times optical flow across a line."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcount.tracking.band import Density
from headcount.tracking.dense_flow import DenseFlow
from headcount.tracking.lines import CountingLine, build_grid_xy

# Distances are in pixels of the downscaled frame.
_BIN_SIZE = 8  # Along the line. Each bin has its own direction, so that opposite lanes do not cancel.
_KERNEL_RADIUS = 24  # Flux is averaged across the line with a triangular kernel of this half-width.
_HYSTERESIS = 24  # The crowd must move this far before its direction changes, so that swaying is not counted.


class FluxState(NamedTuple):
    bin_values: list[tuple[float, float, float]]  # Each bin's direction, offset and pending people.
    dense_history: list[tuple[float, list[bool]]]
    velocities_xy: list[tuple[float, float]]  # Of each cell.


class FluxIntegrator:
    """Accumulates the people who cross one line in its dense bins. Each instance has a fixed cell grid."""

    def __init__(self, line: CountingLine, grid_hw: tuple[int, ...], cell_size: int, downscale_factor: int) -> None:
        self._downscale_factor, self._bin_size = downscale_factor, _BIN_SIZE * downscale_factor
        self._normal_xy = line.normal_xy
        centers_xy = (build_grid_xy(grid_hw) + 0.5) * cell_size
        positions, distances = line.project_points(centers_xy)
        kernel = 1 - np.abs(distances) / (_KERNEL_RADIUS * downscale_factor)
        self._cells = np.nonzero((kernel > 0) & (positions >= 0) & (positions < line.length))
        self._points_xy = (centers_xy[self._cells] / downscale_factor).astype(np.intp)
        self._bins = (positions[self._cells] / self._bin_size).astype(np.intp)
        self._bin_count = math.ceil(line.length / self._bin_size)
        # Each bin's kernel integrates to 1 across the line, also where the frame's border truncates it.
        bin_edges = np.minimum(np.arange(self._bin_count + 1) * self._bin_size, line.length)
        integrals = self._sum_bins(kernel[self._cells]) * cell_size**2 / np.diff(bin_edges)
        full_integral = _KERNEL_RADIUS * downscale_factor
        integrals = np.where(integrals < 0.8 * full_integral, np.maximum(integrals, full_integral / 2), full_integral)
        self._weights = kernel[self._cells] / integrals[self._bins]
        self._directions, self._offsets, self._pending = np.zeros((3, self._bin_count))
        self._dense_history: deque[tuple[float, NDArray[np.bool_]]] = deque()
        self._flow = DenseFlow()
        self._velocities_xy = np.zeros((len(self._bins), 2))  # Of each cell in the last call; zero if it was inactive.
        self.step_size = 0.0  # The dense crowd's mean displacement in the last call, in pixels of the downscaled frame.

    def export_state(self) -> FluxState:
        return FluxState(
            list(map(tuple, np.column_stack([self._directions, self._offsets, self._pending]).tolist())),
            [(seconds, is_dense.tolist()) for seconds, is_dense in self._dense_history],
            [(x, y) for x, y in self._velocities_xy.round(2).tolist()],
        )

    def restore_state(self, state: FluxState) -> None:
        self._directions, self._offsets, self._pending = np.array(state.bin_values).T
        self._dense_history = deque((seconds, np.array(is_dense)) for seconds, is_dense in state.dense_history)
        self._velocities_xy = np.reshape(state.velocities_xy, (-1, 2))

    def mark_dense_bins(self, seconds: float, is_dense: NDArray[np.bool_], history_seconds: float) -> None:
        """Record the bins in which most cells are true in `is_dense`, and retain them for `history_seconds`."""
        self._dense_history.append((seconds, self._sum_bins(is_dense[self._cells] - 0.5) > 0))
        while self._dense_history[0][0] < seconds - history_seconds:
            self._dense_history.popleft()

    def was_dense(self, seconds: float, position: float) -> bool:
        """Return True if flux, and not a track, counts a crossing at this time and position along the line."""
        _, is_dense = min(self._dense_history, key=lambda entry: abs(entry[0] - seconds))
        return bool(is_dense[min(int(position / self._bin_size), self._bin_count - 1)])

    def integrate_flux(
        self, density: Density, previous_gray: NDArray[np.uint8] | None, gray: NDArray[np.uint8], interval: float
    ) -> tuple[float, float]:
        """Return the people confirmed as crossing in and out. `density` is the map of `gray`.

        `previous_gray` is None after `restore_state`. The crowd is then assumed to have kept its velocity.
        """
        is_dense, self.step_size = self._dense_history[-1][1], 0.0
        is_active = (is_dense | (self._pending != 0))[self._bins]
        if not is_dense.any():
            self._velocities_xy[:] = 0
            return 0.0, 0.0
        flow_xy = np.zeros((len(self._bins), 2))
        if previous_gray is not None:
            flow_xy[is_active] = self._flow.measure_motion(previous_gray, gray, interval, self._points_xy[is_active])
        elif (is_known := self._velocities_xy.any(axis=1)).any():
            self._flow.set_velocities(gray.shape, self._points_xy[is_known], self._velocities_xy[is_known])
            flow_xy[is_active] = self._flow.get_velocities(self._points_xy[is_active]) * interval
        self._velocities_xy = flow_xy / interval
        masses = density[self._cells] * self._weights * is_active
        if masses.any():
            self.step_size = float(np.average(np.hypot(*flow_xy.T), weights=masses))
        fluxes = self._sum_bins(masses * (flow_xy @ self._normal_xy))
        self._offsets += fluxes / np.maximum(self._sum_bins(masses), 1e-9)
        self._pending += fluxes * is_dense * self._downscale_factor
        # `_offsets` is the displacement since the crowd's furthest advance in `_directions`.
        is_confirmed = (self._offsets * self._directions > 0) | (np.abs(self._offsets) > _HYSTERESIS)
        self._directions[is_confirmed] = np.sign(self._offsets[is_confirmed])
        totals = [self._pending[is_confirmed & (self._directions == sign)].sum() * sign for sign in (1, -1)]
        self._offsets[is_confirmed] = self._pending[is_confirmed] = 0
        return float(totals[0]), float(totals[1])

    def _sum_bins(self, values: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.asarray(np.bincount(self._bins, values, self._bin_count), np.float64)
