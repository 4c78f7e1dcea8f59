"""Rendering density maps in which each head has a mass of exactly 1."""

import math

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr

from headcount.errors import LabelError, SettingsError
from headcount.schemas.kernel import KernelConfig, KernelName

EDGE_TOLERANCE = 2.0  # A point up to this many pixels outside the image is clipped to its edge.
SINGLE_HEAD_SIGMA = 15.0  # The adaptive kernel's sigma for a head without neighbors.
SIGMA_METERS = 0.2  # The perspective kernel's sigma.
TRUNCATION_SIGMAS = 4.0  # Normalization restores the 0.006% of the mass beyond this radius.
MIN_SIGMA = 1e-3
_CDF_STEPS_PER_SIGMA = 256  # Linear interpolation between the steps has an error below 5e-7.
_CDF_TABLE = ndtr(
    np.arange(2 * TRUNCATION_SIGMAS * _CDF_STEPS_PER_SIGMA + 2) / _CDF_STEPS_PER_SIGMA - TRUNCATION_SIGMAS
)


def density_map(
    points_xy: ArrayLike,
    size_hw: tuple[int, int],
    kernel: KernelName = "adaptive",
    sigma: float | None = None,
    stride: int = 4,
    *,
    k: int = 3,
    beta: float = 0.3,
    perspective: ArrayLike | None = None,
) -> NDArray[np.float32]:
    """Render a Gaussian of mass 1 for each head on a grid of `ceil(size_hw / stride)` cells.

    A point up to 2 px outside the image is clipped to its edge, and a point further outside is omitted.
    The perspective kernel requires `perspective`: an array of shape `size_hw` that gives pixels per meter.
    """
    config = KernelConfig.validate_settings(
        {"kernel": kernel, "sigma": sigma, "stride": stride, "k": k, "beta": beta}, "density_map"
    )
    if np.shape(size_hw) != (2,) or any(side < 1 or side % 1 for side in size_hw):
        raise SettingsError(f"size_hw must be a positive integer height and width, not {size_hw}")
    size_hw = (int(size_hw[0]), int(size_hw[1]))
    heads_xy = select_heads_inside(validate_points(points_xy), size_hw)
    return render_density(heads_xy, compute_head_sigmas(heads_xy, size_hw, config, perspective), size_hw, config.stride)


def validate_points(points_xy: ArrayLike) -> NDArray[np.float64]:
    """Return `points_xy` as a finite (N, 2) array, or raise `LabelError`."""
    try:
        points = np.asarray(points_xy, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise LabelError("expected points as an (N, 2) array of x, y, but they are not an array of numbers") from error
    if points.size == 0:
        return np.empty((0, 2))
    if points.ndim != 2 or points.shape[1] != 2:
        raise LabelError(f"expected points as an (N, 2) array of x, y, but the shape is {points.shape}")
    if not np.isfinite(points).all():
        raise LabelError("expected finite coordinates, but a point is NaN or infinite")
    return points


def is_inside_image(points_xy: NDArray[np.float64], size_hw: tuple[int, int]) -> NDArray[np.bool_]:
    """Return, for each point, whether it is within `EDGE_TOLERANCE` of the image."""
    max_xy = np.array(size_hw[::-1]) + EDGE_TOLERANCE
    return np.asarray(((points_xy >= -EDGE_TOLERANCE) & (points_xy <= max_xy)).all(axis=1))


def select_heads_inside(points_xy: NDArray[np.float64], size_hw: tuple[int, int]) -> NDArray[np.float64]:
    """Drop the points beyond `EDGE_TOLERANCE`, and clip the others to the image."""
    return np.ascontiguousarray(points_xy[is_inside_image(points_xy, size_hw)].clip(0, size_hw[::-1]))


def sample_grid(grid: NDArray[np.generic], heads_xy: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the value of `grid`, an array of the image's size, at each head."""
    x, y = np.minimum(heads_xy.astype(np.intp), np.array(grid.shape[::-1]) - 1).T
    return np.asarray(grid[y, x], dtype=np.float64)


def compute_head_sigmas(
    heads_xy: NDArray[np.float64],
    size_hw: tuple[int, int],
    config: KernelConfig,
    perspective: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """Return the kernel's standard deviation for each head, in pixels."""
    if config.kernel == "perspective":
        if perspective is None:
            raise LabelError("the perspective kernel requires a perspective map of pixels per meter, but there is none")
        if np.shape(perspective) != size_hw:
            raise LabelError(f"expected a perspective map of shape {size_hw}, but it is {np.shape(perspective)}")
        pixels_per_meter = sample_grid(np.asarray(perspective), heads_xy)
        if not np.isfinite(pixels_per_meter).all():
            raise LabelError("the perspective map is NaN or infinite at a head")
        # A map that was fitted as a plane is negative above the horizon.
        return np.asarray(SIGMA_METERS * pixels_per_meter.clip(min=0))
    neighbor_count = min(config.k, len(heads_xy) - 1)
    if config.sigma is not None or neighbor_count < 1:
        return np.full(len(heads_xy), config.sigma or SINGLE_HEAD_SIGMA)
    return np.asarray(config.beta * _compute_mean_neighbor_distances(heads_xy, neighbor_count))


def render_density(
    heads_xy: NDArray[np.float64], sigmas: NDArray[np.float64], size_hw: tuple[int, int], stride: int
) -> NDArray[np.float32]:
    """Render a Gaussian of mass 1 for each head. `heads_xy` must be inside the image."""
    height, width = size_hw
    density = np.zeros((-(-height // stride), -(-width // stride)), np.float32)
    _add_gaussians(density, heads_xy, sigmas, (float(height), float(width)), float(stride))
    return density


@numba.njit(cache=True, nogil=True)
def _compute_mean_neighbor_distances(points_xy: NDArray[np.float64], k: int) -> NDArray[np.float64]:
    """Return each point's mean distance to its `k` nearest neighbors. Requires `len(points_xy) > k`.

    The search sweeps along x in both directions until the x distance alone exceeds the k-th nearest distance.
    For the heads of one image, this is several times faster than building and querying a k-d tree.
    """
    order = np.argsort(points_xy[:, 0], kind="mergesort")
    x, y = points_xy[order, 0], points_xy[order, 1]
    mean_distances, nearest = np.empty(len(x)), np.empty(k)  # `nearest` contains squared distances, ascending.
    for index in range(len(x)):
        nearest[:] = np.inf
        bound, offset, has_candidates = np.inf, 0, True
        while has_candidates:
            offset, has_candidates = offset + 1, False
            for neighbor in (index - offset, index + offset):
                if neighbor < 0 or neighbor >= len(x):
                    continue
                dx, dy = x[neighbor] - x[index], y[neighbor] - y[index]
                has_candidates |= dx * dx < bound
                squared_distance = dx * dx + dy * dy
                if squared_distance < bound:
                    rank = k - 1
                    while rank > 0 and nearest[rank - 1] > squared_distance:
                        nearest[rank] = nearest[rank - 1]
                        rank -= 1
                    nearest[rank] = squared_distance
                    bound = nearest[k - 1]
        total = 0.0
        for rank in range(k):
            total += math.sqrt(nearest[rank])
        mean_distances[order[index]] = total / k
    return mean_distances


@numba.njit(cache=True, nogil=True)
def _interpolate_normal_cdf(z: float) -> float:
    """Evaluate the standard normal CDF from `_CDF_TABLE`. Calling `erf` would double the rendering time."""
    position = min(max(z + TRUNCATION_SIGMAS, 0.0), 2 * TRUNCATION_SIGMAS) * _CDF_STEPS_PER_SIGMA
    index = int(position)
    return float(_CDF_TABLE[index] + (position - index) * (_CDF_TABLE[index + 1] - _CDF_TABLE[index]))


@numba.njit(cache=True, nogil=True)
def _integrate_axis(
    center: float, sigma: float, length: float, stride: float, masses: NDArray[np.float32]
) -> tuple[int, int]:
    """Integrate a 1-D Gaussian over each cell, truncated to [0, length] and normalized to mass 1.

    Write the integrals to `masses[start:stop]`, and return `(start, stop)`.
    """
    sigma = max(sigma, MIN_SIGMA)
    low = max(center - TRUNCATION_SIGMAS * sigma, 0.0)
    high = min(center + TRUNCATION_SIGMAS * sigma, length)
    start, stop = math.floor(low / stride), min(math.ceil(high / stride), len(masses))
    if start >= stop:
        return 0, 0
    scale = 1.0 / sigma
    previous_cdf = _interpolate_normal_cdf((low - center) * scale)
    total = _interpolate_normal_cdf((high - center) * scale) - previous_cdf
    for index in range(start, stop):
        cdf = _interpolate_normal_cdf((min((index + 1) * stride, high) - center) * scale)
        masses[index] = (cdf - previous_cdf) / total
        previous_cdf = cdf
    return start, stop


@numba.njit(cache=True, nogil=True)
def _add_gaussians(
    density: NDArray[np.float32],
    points_xy: NDArray[np.float64],
    sigmas: NDArray[np.float64],
    size_hw: tuple[float, float],
    stride: float,
) -> None:
    """Add a separable Gaussian of mass 1 to `density` for each point."""
    y_masses = np.empty(density.shape[0], np.float32)
    x_masses = np.empty(density.shape[1], np.float32)
    for index in range(len(points_xy)):
        top, bottom = _integrate_axis(points_xy[index, 1], sigmas[index], size_hw[0], stride, y_masses)
        left, right = _integrate_axis(points_xy[index, 0], sigmas[index], size_hw[1], stride, x_masses)
        column_masses = x_masses[left:right]
        for y in range(top, bottom):
            row, row_mass = density[y, left:right], y_masses[y]
            for x in range(len(column_masses)):
                row[x] += row_mass * column_masses[x]
