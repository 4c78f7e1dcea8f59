"""Checking labels against their images before training, on a sample of bounded size."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from headcount.datasets.image_loader import load_annotated_image
from headcount.devices import Device
from headcount.errors import LabelError
from headcount.evaluation.label_fit import (
    ContrastMap,
    find_better_pairing,
    find_better_transform,
    find_label_source,
    is_fit_significant,
)
from headcount.inference.counter import Counter
from headcount.tables.density_table import ImageAnnotation

logger = logging.getLogger(__name__)

DensityPredictor = Callable[[ImageAnnotation], NDArray[np.float32]]

_MAX_GROUPS = 8  # The largest datasets and scenes are checked separately.
_MAX_IMAGES, _MAX_IMAGES_PER_GROUP, _MIN_IMAGES_PER_GROUP = 64, 24, 4
_MAX_PIXELS = 80_000_000  # For all groups together.
_MAX_PAIRING_DISTANCE = 100  # An image is compared with the labels of this many images before and after it.
_MAX_IMAGES_WITHOUT_MODEL = 200  # For the checks that read no image.
_MIN_DUPLICATE_FRACTION = 0.1  # Of the images.


def validate_labels(annotations: Sequence[ImageAnnotation], device: Device = "auto") -> None:
    """Raise `LabelError`, with the likely cause, if the labels outside the test split do not belong to their images."""
    get_counter = cache(lambda: Counter("default", device=device))
    if cause := diagnose_labels(annotations, lambda item: get_counter().count(load_annotated_image(item)).density):
        raise LabelError(f"{cause}. Correct the labels or, if they are right, pass --no-check-labels")


def diagnose_labels(annotations: Sequence[ImageAnnotation], predict_density: DensityPredictor) -> str | None:
    """Return a message that names the likely mistake and an example of it, or None if there is no evidence of one."""
    groups = defaultdict(list)
    for item in annotations:
        if item.split != "test" and len(item.heads_xy):
            groups[item.group].append(item)
    names = sorted(groups, key=lambda name: (-len(groups[name]), name))[:_MAX_GROUPS]
    for name in names:
        items = sorted(groups[name], key=lambda item: item.uri)
        mean_pixels = np.mean([math.prod(item.size_hw) for item in _select_evenly(items, _MAX_IMAGES)])
        affordable_count = max(_MIN_IMAGES_PER_GROUP, int(_MAX_PIXELS / len(names) / mean_pixels))
        image_count = min(_MAX_IMAGES_PER_GROUP, _MAX_IMAGES // len(names), affordable_count)
        cause = _find_duplicates(items) or _find_misfit(items, image_count, predict_density)
        if cause:
            return f"the labels of {name} do not match their images: {cause}"
    return None


def _find_duplicates(items: list[ImageAnnotation]) -> str | None:
    sample = _select_evenly(items, _MAX_IMAGES_WITHOUT_MODEL)
    doubled = [item for item in sample if _has_doubled_points(item.heads_xy)]
    if len(doubled) >= min(len(sample), max(2, _MIN_DUPLICATE_FRACTION * len(sample))):
        return (
            f"in {len(doubled)} of {len(sample)} sampled images, such as {doubled[0].uri}, most heads are labelled "
            "twice; probably an export was appended twice, or two sets of labels were merged"
        )
    first_by_hash = {item.sha256: item for item in reversed(items)}
    conflicts = [item for item in items if _counts_differ(item, first_by_hash[item.sha256])]
    if len(conflicts) >= _MIN_DUPLICATE_FRACTION * len(items):
        first, copy = first_by_hash[conflicts[0].sha256], conflicts[0]
        return (
            f"{len(conflicts):,} images are duplicates of others, with other labels; {copy.uri} has "
            f"{len(copy.heads_xy)} heads, and the same file {first.uri} has {len(first.heads_xy)}"
        )
    return None


def _counts_differ(first: ImageAnnotation, second: ImageAnnotation) -> bool:
    return not math.isclose(len(first.heads_xy), len(second.heads_xy), rel_tol=0.2)


def _has_doubled_points(heads_xy: NDArray[np.float64]) -> bool:
    """Return True if most points have a twin: one at the same position, or a near one much nearer than any other.

    In a random pattern, 6% of points have such a neighbor.
    """
    nearest, second_nearest = KDTree(heads_xy).query(heads_xy[:: 1 + len(heads_xy) // 500], k=[2, 3])[0].T
    has_twin = (nearest < 0.01) | ((nearest < np.minimum(8, second_nearest / 4)) & (len(heads_xy) >= 6))
    return bool(has_twin.mean() > 0.6)


def _find_unit_error(items: list[ImageAnnotation]) -> str | None:
    """Detect percentages and fractions from their range alone, which also works on a scene that the model misreads."""
    sample = _select_evenly(items, _MAX_IMAGES_WITHOUT_MODEL)
    points_xy = np.unique(np.concatenate([item.heads_xy for item in sample]), axis=0)
    max_coordinate, min_side = points_xy.max(), min(min(item.size_hw) for item in sample)
    if len(points_xy) > 2 and max_coordinate <= 1:
        return f"no coordinate is above 1, as in {sample[0].uri}; probably they are fractions, and not pixels"
    if len(points_xy) >= 30 and 80 < max_coordinate <= 100 and min_side >= 240:
        return f"no coordinate is above 100, as in {sample[0].uri}; probably they are in percent, and not in pixels"
    return None


def _find_misfit(items: list[ImageAnnotation], image_count: int, predict_density: DensityPredictor) -> str | None:
    indices = _select_evenly(range(len(items)), image_count)
    maps = [ContrastMap.from_density(items[index], predict_density(items[index])) for index in indices]
    has_significant_fit = is_fit_significant(maps)
    # A crowd in the top-left corner has the range of percentages too.
    if not has_significant_fit and (cause := _find_unit_error(items)):
        return cause
    if transform := find_better_transform(maps):
        return f"probably {transform[0]}, as in {transform[1].uri}"
    candidates = [
        items[max(0, index - _MAX_PAIRING_DISTANCE) : index] + items[index + 1 : index + 1 + _MAX_PAIRING_DISTANCE]
        for index in indices
    ]
    if pair := find_better_pairing(maps, candidates):
        return (
            f"{pair[0].uri} matches the labels of {pair[1].uri}; "
            "probably the images were renamed or reordered after they were labelled"
        )
    if source := find_label_source(maps):
        return f"probably the labels of one frame, such as {source.uri}, were duplicated onto the other frames"
    if not has_significant_fit:
        logger.info("The labels of %s are unverified: the default model finds too few of their heads.", items[0].group)
    return None


def _select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` evenly spaced items, including the first, whose labels are the likeliest to be copied."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
