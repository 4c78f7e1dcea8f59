"""Counting error metrics."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

GAME_LEVELS = (1, 2, 3)
_RESAMPLE_COUNT = 2000


def compute_count_errors(true: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Return the MAE, the RMSE (which the MCNN paper calls MSE), and the bias, which is positive for overcounting."""
    errors = np.subtract(predicted, true, dtype=np.float64)
    return {
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "bias": float(errors.mean()),
    }


def compute_relative_error(true: ArrayLike, predicted: ArrayLike) -> float | None:
    """Return the summed absolute error divided by the summed true count, or None if that sum is zero."""
    true_total = float(np.asarray(true).sum())
    return float(np.abs(np.subtract(predicted, true)).sum()) / true_total if true_total else None


def compute_bootstrap_intervals(true: ArrayLike, predicted: ArrayLike) -> dict[str, tuple[float, float]]:
    """Return the 95% percentile interval of each of `compute_count_errors`, over seeded resamples of the images."""
    true, predicted = np.asarray(true), np.asarray(predicted)
    rng = np.random.default_rng(0)
    resamples = (rng.integers(len(true), size=len(true)) for _ in range(_RESAMPLE_COUNT))
    samples = [compute_count_errors(true[indices], predicted[indices]) for indices in resamples]
    return {
        name: tuple(np.percentile([sample[name] for sample in samples], [2.5, 97.5]).tolist()) for name in samples[0]
    }


def compute_game(
    density: NDArray[np.float32], stride: int, heads_xy: NDArray[np.float64], size_hw: tuple[int, int], level: int
) -> float:
    """Return the grid average mean absolute error: the absolute error summed over 4^`level` equal regions."""
    return float(np.abs(compute_region_errors(density, stride, heads_xy, size_hw, level)).sum())


def compute_region_errors(
    density: NDArray[np.float32], stride: int, heads_xy: NDArray[np.float64], size_hw: tuple[int, int], level: int
) -> NDArray[np.float64]:
    """Return the predicted minus the true count in each region of a grid of shape (2^`level`, 2^`level`)."""
    y_edges, x_edges = (np.linspace(0, length, 2**level + 1) for length in size_hw)
    true, *_ = np.histogram2d(heads_xy[:, 1], heads_xy[:, 0], [y_edges, x_edges])
    predicted = _compute_cell_overlap(y_edges, stride) @ density @ _compute_cell_overlap(x_edges, stride).T
    return np.asarray(predicted - true)


def _compute_cell_overlap(edges: NDArray[np.float64], stride: int) -> NDArray[np.float64]:
    """Return the fraction of each cell that lies in each region along one axis, with shape (regions, cells)."""
    starts = np.arange(0, edges[-1], stride)
    widths = np.minimum(stride, edges[-1] - starts)
    return np.asarray(np.diff(((edges[:, None] - starts) / widths).clip(0, 1), axis=0))
