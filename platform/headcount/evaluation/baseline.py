"""The MCNN paper's baseline: ridge regression on local binary patterns (LBP)."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from skimage.feature import local_binary_pattern
from sklearn.linear_model import RidgeCV

from headcount.datasets.dataset import LabelledImage
from headcount.errors import LabelError
from headcount.evaluation.results import ImageScore
from headcount.media.roi import load_mask

_BIN_COUNT = 59  # The 58 uniform patterns of 8 neighbors, and one bin for all others.
Histograms = NDArray[np.float64]  # (..., blocks, bins)

_NORMALIZATIONS: tuple[Callable[[Histograms], Histograms], ...] = (
    lambda counts: counts,
    np.sqrt,
    lambda counts: counts / counts.sum(axis=-1, keepdims=True).clip(min=1),
)


def evaluate_lbp_ridge(
    train: Iterable[LabelledImage], test: Iterable[LabelledImage], blocks_per_side: int
) -> list[ImageScore]:
    """Fit on `train` and score `test`. Leave-one-out error on `train` selects the normalization and the penalty."""
    samples = [(_compute_histograms(example, blocks_per_side), example[0].count) for example in train]
    if len(samples) < 2:
        raise LabelError(f"the baseline needs at least two training images, and the data has {len(samples)}")
    histograms, counts = map(np.array, zip(*samples, strict=True))
    candidates = []
    for normalize in _NORMALIZATIONS:
        features = normalize(histograms).reshape(len(samples), -1)
        penalties = np.logspace(-4, 3, 29) * (features.var(axis=0).sum() or 1)
        candidates.append((RidgeCV(penalties, scoring="neg_mean_absolute_error").fit(features, counts), normalize))
    ridge, normalize = max(candidates, key=lambda candidate: candidate[0].best_score_)
    scores = []
    for annotation, image in test:
        features = normalize(_compute_histograms((annotation, image), blocks_per_side)).reshape(1, -1)
        predicted = max(0.0, float(ridge.predict(features)[0]))
        scores.append(ImageScore(annotation.uri, annotation.group, annotation.count, predicted))
    return scores


def _compute_histograms(example: LabelledImage, blocks_per_side: int) -> Histograms:
    annotation, image = example
    patterns = local_binary_pattern(image.to_gray().copy(), 8, 1, "nri_uniform").astype(np.intp)
    block_y, block_x = (np.arange(length) * blocks_per_side // length for length in patterns.shape)
    bins = (block_y[:, None] * blocks_per_side + block_x) * _BIN_COUNT + patterns
    selected_bins = bins.ravel() if annotation.roi is None else bins[load_mask(annotation.roi)]
    counts = np.bincount(selected_bins, minlength=blocks_per_side**2 * _BIN_COUNT)
    return counts.reshape(-1, _BIN_COUNT).astype(np.float64)
