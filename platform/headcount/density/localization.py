"""Estimating head positions from a density map."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

_SMOOTHING_SIGMA_CELLS = 0.6
_MIN_PEAK_FRACTION = 1e-3  # Cells below this fraction of the map's maximum are background.
_R2_STEP_XY = (0.7548776662, 0.5698402910)  # The increments of the R2 low-discrepancy sequence.


def localize_heads(
    density: NDArray[np.float32], size_hw: tuple[int, int], stride: int | None = None
) -> NDArray[np.float64]:
    """Return `round(density.sum())` points as an (N, 2) array of x, y in pixels.

    Points are apportioned to the map's local maxima by mass, then distributed within each maximum's basin.
    `density` has `ceil(size_hw / stride)` cells. Without `stride`, the smallest one that fits the shapes is used.
    """
    point_count = round(float(density.sum(dtype=np.float64)))
    if point_count < 1:
        return np.empty((0, 2))
    density = density.clip(min=0)
    smoothed = gaussian_filter(density, _SMOOTHING_SIGMA_CELLS)
    cells = np.flatnonzero((smoothed > _MIN_PEAK_FRACTION * smoothed.max()) & (density > 0))
    masses = density.ravel()[cells].astype(np.float64)
    basins = _find_peak_indices(smoothed)[cells]
    counts = _apportion_counts(point_count, np.bincount(basins, masses))

    cell_size_xy = _get_cell_size_xy(density.shape, size_hw, stride)
    corners_xy = np.column_stack(np.divmod(cells, density.shape[1])[::-1]) * cell_size_xy
    # The last row and column of cells may extend beyond the image.
    extents_xy = np.minimum(cell_size_xy, size_hw[::-1] - corners_xy)
    return _distribute_points(np.hstack([corners_xy + extents_xy / 2, extents_xy]), masses, basins, counts)


def _get_cell_size_xy(shape: tuple[int, ...], size_hw: tuple[int, int], stride: int | None) -> NDArray[np.float64]:
    """Return the stride on both axes, or the ratio of the sizes if the map was resampled and has no stride."""
    ratio_hw = np.divide(size_hw, shape)
    cell_size = float(stride or np.ceil(ratio_hw.max()))
    matches_shape = np.array_equal(np.ceil(np.divide(size_hw, cell_size)), shape)
    return np.full(2, cell_size) if matches_shape else np.asarray(ratio_hw[::-1], np.float64)


def _find_peak_indices(values: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return, for each cell, the flat index of the local maximum that steepest ascent reaches from it."""
    height, width = values.shape
    padded = np.pad(values, 1, constant_values=-np.inf)
    max_values, offsets = np.full_like(values, -np.inf), np.zeros(values.shape, np.intp)
    for y, x in np.ndindex(3, 3):  # Ties go to the lowest index, so a plateau contains no cycle.
        neighbors = padded[y : y + height, x : x + width]
        np.putmask(offsets, neighbors > max_values, (y - 1) * width + x - 1)
        np.maximum(max_values, neighbors, out=max_values)
    parents = np.arange(values.size) + offsets.ravel()
    while not np.array_equal(ancestors := parents[parents], parents):
        parents = ancestors
    return parents


def _apportion_counts(total: int, weights: NDArray[np.number]) -> NDArray[np.intp]:
    """Divide `total` in proportion to `weights`, by the largest remainder method."""
    indices = np.flatnonzero(weights)
    quotas = weights[indices] * total / weights.sum()
    counts = np.zeros(len(weights), np.intp)
    counts[indices] = floors = quotas.astype(np.intp)
    counts[indices[np.argsort(floors - quotas, kind="stable")[: total - floors.sum()]]] += 1
    return counts


def _distribute_points(
    cells: NDArray[np.float64], masses: NDArray[np.float64], segments: NDArray[np.intp], counts: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Bisect all segments in parallel until each has one point or one cell, and return their points.

    `cells` has rows of center x, center y, width and height. `segments` gives each cell's index into `counts`.
    """
    points_xy = []
    while (is_active := counts[segments] > 0).any():
        cells, masses = cells[is_active], masses[is_active]
        segments = (np.cumsum(counts > 0) - 1)[segments[is_active]]
        counts = counts[counts > 0]
        sizes, totals = np.bincount(segments), np.bincount(segments, masses)
        means = np.column_stack([np.bincount(segments, masses * column) / totals for column in cells.T])
        is_final = (counts == 1) | (sizes == 1)
        points_xy.append(_scatter_points(means[is_final], counts[is_final]))
        counts[is_final] = 0

        # Sort each segment along its axis of greater variance, and split it at the mass of half of its points.
        offsets_xy = cells[:, :2] - means[segments, :2]
        variance_x, variance_y = (np.bincount(segments, masses * column**2) for column in offsets_xy.T)
        order = np.lexsort((np.where((variance_x >= variance_y)[segments], *offsets_xy.T), segments))
        cells, masses, segments = cells[order], masses[order], segments[order]
        midpoint_masses = masses.cumsum() - masses / 2 - (totals.cumsum() - totals)[segments]
        is_upper = midpoint_masses > (totals * (counts // 2) / counts.clip(min=1))[segments]
        ends = sizes.cumsum()
        is_upper[ends - sizes], is_upper[ends - 1] = False, True  # Neither half may be empty.
        upper_counts = np.rint(counts * np.bincount(segments, masses * is_upper) / totals).astype(np.intp)
        segments, counts = 2 * segments + is_upper, np.column_stack([counts - upper_counts, upper_counts]).ravel()
    return np.concatenate(points_xy)


def _scatter_points(boxes: NDArray[np.float64], counts: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return `counts` distinct points in each box (center x, center y, width, height). The first is the center."""
    ranks = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    boxes = np.repeat(boxes, counts, axis=0)
    return np.asarray(boxes[:, :2] + ((0.5 + np.outer(ranks, _R2_STEP_XY)) % 1 - 0.5) * boxes[:, 2:])
