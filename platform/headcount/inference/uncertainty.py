"""Evidence of uncertainty in one density map, which widens that frame's prediction interval."""

import numpy as np
from numpy.typing import NDArray

_WINDOW_PIXELS = 28


def compute_unresolved_counts(density: NDArray[np.float32], stride: int) -> NDArray[np.float32]:
    """Return the part of the count that does not form separate heads, for each map of shape (..., rows, columns).

    A confident detection has a mass of 1 in a small window. Each cell's density is therefore weighted by how far
    the mass in the window around it is from 1: less for a low-confidence response, more where heads merge.
    """
    window_cells = _WINDOW_PIXELS // stride | 1
    padded = np.pad(density, [(0, 0)] * (density.ndim - 2) + [(window_cells // 2,) * 2] * 2, mode="reflect")
    deviations = _sum_adjacent_rows(_sum_adjacent_rows(padded, window_cells).mT, window_cells).mT
    deviations -= 1
    np.abs(deviations, out=deviations).clip(max=1, out=deviations)
    return np.asarray(np.einsum("...ij,...ij->...", density, deviations))


def _sum_adjacent_rows(values: NDArray[np.float32], window_size: int) -> NDArray[np.float32]:
    """A box filter along the second last axis. Importing OpenCV's would add 70 ms to each command."""
    row_count = values.shape[-2] - window_size + 1
    sums = values[..., :row_count, :].copy(order="K")
    for offset in range(1, window_size):
        sums += values[..., offset : offset + row_count, :]
    return sums
