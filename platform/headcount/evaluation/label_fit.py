"""Testing whether a transformation or a reassignment of labels fits a model's density maps better than the labels do.

Labels fail a test only if an alternative fits well, and much better than they do. On a scene that the model reads
badly no alternative fits, so the labels pass.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.special import stdtrit

from headcount.tables.density_table import ImageAnnotation

_MAX_POINTS = 200  # For each image.
_MAX_GRID_SIDE = 320
_MAX_CONTRAST = 3.0  # Bounds the score of one point, so that a few strong peaks cannot make a fit significant.
_MIN_FIT_Z = 3.5  # For labels as they are, which is a single test.
_MIN_TRANSFORM_Z = 8.0  # The best of thousands of wrong transformations can reach about 7.
_MIN_TRANSFORM_GAIN = 1.6  # The ratio of the transformed labels' score to that of the labels.
_MIN_TRANSFORM_SCORE = 1.2  # The mean for each point. Right labels score from 1.6 in dense crowds to 2.8.
_MAX_VERTICAL_OFFSET = 0.15  # A fraction of the image's height.
_PAIRING_CONFIDENCE = 0.998
_MIN_PAIRING_Z = 4.0
_MIN_PAIRING_GAIN = 0.7  # In standard deviations of the contrast.
_COMMON_SIZES_WH = (
    *((side, side) for side in (224, 256, 320, 416, 512, 608, 640, 800, 1000, 1024, 1280)),
    *((320, 240), (352, 288), (640, 360), (640, 480), (704, 576), (800, 600), (1024, 768), (1280, 720), (1920, 1080)),
)


@dataclass(frozen=True)
class ContrastMap:
    """The local contrast of an image's predicted density. Its mean is 0, and its standard deviation is about 1."""

    annotation: ImageAnnotation
    values: NDArray[np.float32]  # With a border of zeros, for the points outside the image.
    cell_size: float  # In pixels.
    tolerance: float  # The distance in pixels within which two points have correlated scores.

    @classmethod
    def from_density(cls, annotation: ImageAnnotation, density: NDArray[np.float32]) -> Self:
        """Band-pass `density` at a scale set by the spacing of the heads, whatever the model's stride and sharpness."""
        stride = math.ceil(max(annotation.size_hw) / max(density.shape))
        if (factor := math.ceil(max(density.shape) / _MAX_GRID_SIDE)) > 1:
            for axis in (0, 1):
                density = np.add.reduceat(density, np.arange(0, density.shape[axis], factor), axis)
        cell_size, spacing = stride * factor, math.sqrt(math.prod(annotation.size_hw) / len(annotation.heads_xy))
        sigma = max(0.8, 0.04 * spacing / cell_size)
        blurred = np.sqrt(gaussian_filter(density.clip(min=0), sigma))
        contrast = blurred - gaussian_filter(blurred, 5 * sigma)
        contrast = (contrast / (contrast.std() + 1e-9)).clip(-_MAX_CONTRAST, _MAX_CONTRAST)
        return cls(annotation, np.pad(contrast - contrast.mean(), 1), cell_size, 4 * sigma * cell_size)

    def score_points(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float32]:
        rows = (y / self.cell_size + 1).clip(0, self.values.shape[0] - 1).astype(np.intp)
        columns = (x / self.cell_size + 1).clip(0, self.values.shape[1] - 1).astype(np.intp)
        return self.values[rows, columns]


class Transform(NamedTuple):
    cause: str
    matrix: tuple[float, float, float, float, float, float]  # x' = ax + by + c, and y' = dx + ey + f.


def find_better_transform(maps: Sequence[ContrastMap]) -> tuple[str, ImageAnnotation] | None:
    """Return the cause and an example, if one transformation fits all images, or those that fit worst, far better."""
    points = [_subsample_points(item.annotation.heads_xy) for item in maps]
    transforms = {size_hw: list(_list_transforms(size_hw)) for size_hw in {item.annotation.size_hw for item in maps}}
    matrices = {size_hw: np.array([item.matrix for item in items]) for size_hw, items in transforms.items()}
    scores, label_scores, offset_scores = [], [], []  # For each image, summed over its points.
    for item, points_xy in zip(maps, points, strict=True):
        homogeneous, matrix = np.vstack([points_xy.T, np.ones(len(points_xy))]), matrices[item.annotation.size_hw]
        scores.append(item.score_points(matrix[:, :3] @ homogeneous, matrix[:, 3:] @ homogeneous).sum(axis=1))
        label_scores.append(item.score_points(*points_xy.T).sum())
        # A model that misreads a scene may respond to torsos or feet. That is an offset, and no evidence of a scale.
        offsets = np.linspace(-1, 1, 41)[:, None] * _MAX_VERTICAL_OFFSET * item.annotation.size_hw[0]
        offset_scores.append(item.score_points(points_xy[:, 0], points_xy[:, 1] + offsets).sum(axis=1))
    worst_first = np.argsort(np.divide(label_scores, [len(points_xy) for points_xy in points]))
    for image_count in sorted({math.ceil(len(maps) / divisor) for divisor in (1, 2, 4)}, reverse=True):
        indices = worst_first[:image_count]
        totals, label_total = np.array(scores)[indices].sum(axis=0), np.array(offset_scores)[indices].sum(axis=0).max()
        # Many transformations are nearly equal, so prefer the earliest one that is close to the best.
        best = int(np.argmax(totals >= 0.95 * np.max(totals)))
        moved_points = [
            np.column_stack([points[index], np.ones(len(points[index]))])
            @ matrices[maps[index].annotation.size_hw][best].reshape(2, 3).T
            / maps[index].tolerance
            for index in indices
        ]
        z = totals[best] / _estimate_null_deviation(moved_points)
        min_total = max(_MIN_TRANSFORM_GAIN * label_total, _MIN_TRANSFORM_SCORE * sum(map(len, moved_points)))
        if z >= _MIN_TRANSFORM_Z and totals[best] >= min_total:
            example = maps[max(indices, key=lambda index: scores[index][best] - label_scores[index])].annotation
            return transforms[example.size_hw][best].cause, example
    return None


def find_better_pairing(
    maps: Sequence[ContrastMap], candidates: Sequence[Sequence[ImageAnnotation]]
) -> tuple[ImageAnnotation, ImageAnnotation] | None:
    """Return an image and the one that has its labels, if other images' labels fit consistently better than their own.

    `candidates` lists the other images for each map. The best is selected on one half of its points and scored on the
    other half, so that selecting among many gains nothing by chance.
    """
    own_scores, other_scores, variances, examples = [], [], [], []
    for item, others in zip(maps, candidates, strict=True):
        peers = [
            peer.values for peer in maps if peer is not item and peer.annotation.size_hw == item.annotation.size_hw
        ]
        # Subtracting what a fixed camera's other frames share leaves the evidence that is particular to this frame.
        values = item.values - np.mean(peers, axis=0).astype(np.float32) if len(peers) > 2 else item.values
        residual = ContrastMap(item.annotation, values, item.cell_size, item.tolerance)
        halves = np.array([_score_halves(residual, other.heads_xy) for other in (item.annotation, *others)])
        means, z_scores = halves[..., 0] / halves[..., 1], halves[..., 0] / np.sqrt(halves[..., 1])
        best_left, best_right = z_scores.argmax(axis=0)
        points_xy = _subsample_points(item.annotation.heads_xy)
        variances.append(2 * (_estimate_null_deviation([points_xy / item.tolerance]) / len(points_xy)) ** 2)
        own_scores.append(means[0].mean())
        other_scores.append((means[best_left, 1] + means[best_right, 0]) / 2)
        best = int(z_scores.sum(axis=1).argmax())
        examples.append((z_scores[best].sum() - z_scores[0].sum(), item.annotation, (item.annotation, *others)[best]))
    # The images that fit worst are selected by their own scores, so a negative one must not count as a gain.
    gains, worst_first = np.subtract(other_scores, np.maximum(own_scores, 0)), np.argsort(own_scores)
    if _is_gain_significant(gains, sum(variances)) or _is_gain_significant(gains[worst_first[: len(maps) // 2]]):
        return max(examples, key=lambda example: example[0])[1:]
    return None


def find_label_source(maps: Sequence[ContrastMap]) -> ImageAnnotation | None:
    """If most images have identical labels, which fit one of them far better than the others, return that one."""
    groups = defaultdict(list)
    for item in maps:
        groups[item.annotation.heads_xy.tobytes()].append(item)
    copies = max(groups.values(), key=len)
    if len(copies) < max(3, len(maps) / 2):
        return None
    points_xy = _subsample_points(copies[0].annotation.heads_xy)
    scores = [float(item.score_points(*points_xy.T).sum()) for item in copies]
    min_score = _MIN_FIT_Z * _estimate_null_deviation([points_xy / copies[0].tolerance])
    is_source = max(scores) >= max(min_score, _MIN_TRANSFORM_GAIN * float(np.median(scores)))
    return copies[np.argmax(scores)].annotation if is_source else None


def is_fit_significant(maps: Sequence[ContrastMap]) -> bool:
    """Return True if the labels, as they are, lie on the predicted heads more often than by chance."""
    points = [_subsample_points(item.annotation.heads_xy) for item in maps]
    total = sum(item.score_points(*points_xy.T).sum() for item, points_xy in zip(maps, points, strict=True))
    deviation = _estimate_null_deviation([xy / item.tolerance for item, xy in zip(maps, points, strict=True)])
    return bool(total >= _MIN_FIT_Z * deviation)


def _is_gain_significant(gains: NDArray[np.float64], null_variance: float = math.inf) -> bool:
    """Require a minimum effect size, and a t-test or, given the variance of the sum of `gains`, a z-test."""
    if len(gains) < 3:
        return False
    t_margin = stdtrit(len(gains) - 1, _PAIRING_CONFIDENCE) * gains.std(ddof=1) / math.sqrt(len(gains))
    z_margin = _MIN_PAIRING_Z * math.sqrt(null_variance) / len(gains)
    return bool(gains.mean() >= max(_MIN_PAIRING_GAIN, min(t_margin, z_margin)))


def _score_halves(item: ContrastMap, points_xy: NDArray[np.float64]) -> list[tuple[float, int]]:
    """Return the total score and the number of the left half of the points, and of the right half."""
    points_xy = _subsample_points(points_xy)
    scores = item.score_points(*points_xy[points_xy[:, 0].argsort()].T)
    return [(float(half.sum()), max(1, len(half))) for half in (scores[: len(scores) // 2], scores[len(scores) // 2 :])]


def _estimate_null_deviation(points: Sequence[NDArray[np.float64]]) -> float:
    """Return the standard deviation of the total score of unrelated points, given in units of the tolerance.

    Points in one cell are fully correlated, even in different images: a fixed camera repeats its false detections.
    """
    _, counts = np.unique(np.concatenate(points).astype(np.int64) @ (1, 2**32), return_counts=True)
    return math.sqrt(np.square(counts).sum())


def _subsample_points(points_xy: NDArray[np.float64]) -> NDArray[np.float64]:
    return points_xy[:: math.ceil(len(points_xy) / _MAX_POINTS)]


def _list_transforms(size_hw: tuple[int, int]) -> Iterator[Transform]:
    """List the corrections of common mistakes, the simplest first. The order is the same for every size."""
    height, width = size_hw

    def scale(cause: str, factor_x: float, factor_y: float) -> Transform:
        return Transform(cause, (factor_x, 0, 0, 0, factor_y, 0))

    def resize(factor_x: float, factor_y: float) -> Transform:
        size = f"{width / factor_x:.0f}×{height / factor_y:.0f}"
        return scale(f"they were made on another image size, about {size} and not {width}×{height}", factor_x, factor_y)

    yield Transform("y is measured from the bottom of the image, and not from the top", (1, 0, 0, 0, -1, height))
    yield Transform("x is measured from the right, or the images were mirrored", (-1, 0, width, 0, 1, 0))
    yield Transform("x and y are swapped", (0, 1, 0, 1, 0, 0))
    yield Transform("x and y are swapped, as fractions", (0, width / height, 0, height / width, 0, 0))
    rotation = "they were made on images rotated by {}°, as by a tool that ignores the EXIF orientation".format
    yield Transform(rotation(180), (-1, 0, width, 0, -1, height))
    yield Transform(rotation(90), (0, -1, width, 1, 0, 0))
    yield Transform(rotation(90), (0, 1, 0, -1, 0, height))
    yield Transform(rotation(90) + ", and mirrored", (0, -1, width, -1, 0, height))
    yield scale("they are in percent of the image's size, and not in pixels", width / 100, height / 100)
    yield scale("they are fractions of the image's size, and not pixels", width, height)
    for factor in (2, 1 / 2, 3, 4, 3 / 2, 2 / 3, 4 / 3, 3 / 4):
        yield resize(factor, factor)
    for labelled_width, labelled_height in _COMMON_SIZES_WH:
        yield resize(width / labelled_width, height / labelled_height)
        yield resize(factor := max(size_hw) / labelled_width, factor)  # Images of any size, fitted to one long side.
    for factor in np.geomspace(0.4, 10, 300).tolist():
        yield resize(factor, factor)
    for factor_x, factor_y in itertools.product(np.geomspace(1.03**-17, 1.03**31, 49).tolist(), repeat=2):
        yield resize(factor_x, factor_y)
