"""Calibrating the prediction interval on the count errors of held-out images."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from headcount.schemas.manifest import Interval

COVERAGE = 0.9
_MIN_IMAGE_COUNT = 3
_MIN_CONFORMAL_IMAGE_COUNT = 40  # With fewer images, the error quantile would depend on one or two samples.
_DEFAULT_POWER = 0.75
_POWERS = np.arange(0.5, 1.31, 0.05).round(2)
_UNRESOLVED_WEIGHTS = (0, 0.25, 0.5, 1, 2, 4)


class CameraCounts(NamedTuple):
    true: NDArray[np.float64]
    predicted: NDArray[np.float64]
    unresolved: NDArray[np.float64]  # From `compute_unresolved_counts`.


def calibrate_interval(true: ArrayLike, predicted: ArrayLike) -> Interval | None:
    """Fit a prediction interval with coverage `COVERAGE`, or return None if fewer than 3 images contain people.

    Images with a true count of 0 are excluded, because their small errors would make the interval too narrow.
    """
    has_people = np.asarray(true) > 0
    errors, scales = np.abs(np.subtract(predicted, true))[has_people], np.asarray(predicted)[has_people] + 1
    image_count, power = len(errors), _DEFAULT_POWER
    if image_count < _MIN_IMAGE_COUNT:
        return None
    if image_count < _MIN_CONFORMAL_IMAGE_COUNT:  # A Student's t prediction interval.
        factor = stdtrit(image_count, (1 + COVERAGE) / 2) * np.sqrt(np.square(errors / scales**power).mean())
    else:  # The maximum-likelihood power for Laplace errors, followed by split conformal prediction.
        power = min(_POWERS, key=lambda p: np.log((errors / scales**p).mean() + 1e-12) + p * np.log(scales).mean())
        factor = np.sort(errors / scales**power)[math.ceil((image_count + 1) * COVERAGE) - 1]
    return Interval(coverage=COVERAGE, factor=float(factor), power=float(power), images=image_count)


def calibrate_across_cameras(cameras: Sequence[CameraCounts]) -> Interval:
    """Fit an interval for unfamiliar cameras, weighting each of `cameras` equally.

    A camera's errors are correlated, so the interval must hold `COVERAGE` of each camera's images.
    """
    true, predicted, unresolved = map(np.concatenate, zip(*cameras, strict=True))
    image_counts = [len(camera.true) for camera in cameras]
    errors, weights = np.abs(predicted - true), np.repeat(1 / np.array(image_counts), image_counts)

    def compute_scales(power: float, unresolved_weight: float) -> NDArray[np.float64]:
        return np.asarray((predicted + 1) ** power + unresolved_weight * unresolved)

    def compute_laplace_loss(parameters: tuple[float, float]) -> float:
        scales = compute_scales(*parameters)
        mean_error, mean_log_scale = np.average([errors / scales, np.log(scales)], axis=1, weights=weights)
        return float(np.log(mean_error + 1e-12) + mean_log_scale)

    power, unresolved_weight = min(product(_POWERS.tolist(), _UNRESOLVED_WEIGHTS), key=compute_laplace_loss)
    scores = errors / compute_scales(power, unresolved_weight)
    factor = max(np.quantile(part, COVERAGE) for part in np.split(scores, np.cumsum(image_counts)[:-1]))
    return Interval(
        coverage=COVERAGE, factor=float(factor), power=power, unresolved_weight=unresolved_weight, images=len(true)
    )
