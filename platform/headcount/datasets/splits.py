"""Dividing annotated images into training images, validation images and folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headcount.errors import TrainingError
from headcount.tables.density_table import ImageAnnotation

MAX_VALIDATION_IMAGES = 200


@dataclass(frozen=True)
class Split:
    train: list[ImageAnnotation]
    validation: list[ImageAnnotation]
    leaked: list[ImageAnnotation]  # Excluded, because the same file is a test or held-out image.


def split_annotations(
    annotations: Sequence[ImageAnnotation],
    validation_fraction: float,
    held_out: Sequence[ImageAnnotation] = (),
    min_validation_images: int = 1,
) -> Split:
    """Exclude the test split and `held_out`. Validate on the `val` split, or else on a fraction of each dataset.

    That fraction is evenly spaced in order of count. It does not depend on a seed, so that runs can be compared.
    """
    unseen_hashes = {item.sha256 for item in held_out} | {item.sha256 for item in annotations if item.split == "test"}
    candidates = [item for item in annotations if item.split != "test"]
    usable = [item for item in candidates if item.sha256 not in unseen_hashes]
    validation = select_evenly([item for item in usable if item.split == "val"], MAX_VALIDATION_IMAGES)
    if not validation and validation_fraction:
        dataset_names = sorted({item.dataset for item in usable})
        for name in dataset_names:
            images = [item for item in usable if item.dataset == name]
            min_count = max(1, min(min_validation_images, len(images) // 4))
            max_count = min(len(images) - 1, max(1, MAX_VALIDATION_IMAGES // len(dataset_names)))
            validation += select_evenly(
                images, min(max(min_count, round(validation_fraction * len(images))), max_count)
            )
    validation_hashes = {item.sha256 for item in validation}
    train = [item for item in usable if item.split != "val" and item.sha256 not in validation_hashes]
    if not train:
        raise TrainingError("the data has no training images: every one is in a test or validation split")
    if not any(item.count for item in train):
        raise TrainingError("the training images have no labelled heads")
    return Split(train, validation, [item for item in candidates if item.sha256 in unseen_hashes])


def split_folds(annotations: Sequence[ImageAnnotation], fold_count: int, seed: int) -> list[list[ImageAnnotation]]:
    """Assign the images to `fold_count` folds at random. Copies of one file are in the same fold."""
    hashes = sorted({item.sha256 for item in annotations})
    if not 2 <= fold_count <= len(hashes):
        raise TrainingError(f"expected from 2 to {len(hashes)} folds for these images, not {fold_count}")
    fold_by_hash = dict(zip(hashes, np.random.default_rng(seed).permutation(len(hashes)) % fold_count, strict=True))
    return [[item for item in annotations if fold_by_hash[item.sha256] == fold] for fold in range(fold_count)]


def select_evenly(annotations: Sequence[ImageAnnotation], image_count: int) -> list[ImageAnnotation]:
    """Return up to `image_count` annotations, evenly spaced in order of count."""
    return sample_evenly(sorted(annotations, key=lambda item: (item.count, item.sha256)), image_count)


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Divide `items` into up to `max_count` equal ranges, and return the middle item of each."""
    count = min(max_count, len(items))
    return [items[int((index + 0.5) * len(items) / count)] for index in range(count)]
