"""Selecting the shapes that are heads, and rejecting those that would give a wrong count."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headcount.datasets.formats.shapes import AnnotatedImage, Shape, normalize_class
from headcount.datasets.types import ClassSelection
from headcount.errors import LabelError, SettingsError

_MAX_HEAD_ASPECT_RATIO = 1.8  # Height over width: about 1.2 for a head's box, and 2.5 for a standing person's.


def select_head_classes(images: Sequence[AnnotatedImage], label: ClassSelection) -> frozenset[str]:
    """Return the normalized names in `label`, or the only class if it has none."""
    names = [label] if isinstance(label, str) else list(label or ())
    shape_counts = Counter(normalize_class(shape.label) for image in images for shape in image.shapes)
    if (len(shape_counts) <= 1 and not names) or not shape_counts:
        return frozenset(shape_counts)
    unknown_names = [name for name in names if normalize_class(name) not in shape_counts]
    if unknown_names or not names:
        choices = ", ".join(f"{name!r:.30} ({count:,})" for name, count in shape_counts.most_common(10))
        cause = f"have no class {unknown_names[0]!r:.40}" if names else f"have {len(shape_counts)} classes"
        raise SettingsError(f"the labels {cause}; select each class of heads with --label, from {choices}")
    return frozenset(normalize_class(name) for name in names)


def remove_degenerate_boxes(images: Sequence[AnnotatedImage], head_classes: frozenset[str]) -> list[int]:
    """Remove the head boxes that have no area, and return how many each image had.

    If no head box has an area, the export stores points as boxes, and only those at the origin are removed.
    """
    has_real_boxes = any(box.width and box.height for image in images for box in _list_boxes(image, head_classes))
    removed_counts = []
    for image in images:
        degenerate_boxes = {
            box
            for box in _list_boxes(image, head_classes)
            if not (box.width and box.height) and (has_real_boxes or not (box.x or box.y))
        }
        shapes = [shape for shape in image.shapes if shape not in degenerate_boxes]
        removed_counts.append(len(image.shapes) - len(shapes))
        image.shapes = shapes
    return removed_counts


def extract_heads(image: AnnotatedImage, head_classes: frozenset[str]) -> NDArray[np.float64]:
    """Return the centers of the shapes in `head_classes`. Raise `LabelError` unless each represents one head."""
    shapes = [shape for shape in image.shapes if normalize_class(shape.label) in head_classes]
    if unsupported := next((shape for shape in shapes if shape.kind not in ("point", "box")), None):
        found = "body keypoints, together with another class" if unsupported.kind == "person" else unsupported.kind
        raise LabelError(
            f"{image.source_location}: expected points or head boxes in the class {unsupported.label!r:.40}, "
            f"but found {found}"
        )
    points, boxes = (_stack_shapes([shape for shape in shapes if shape.kind == kind]) for kind in ("point", "box"))
    contains_point = [
        (abs(points[:, :2] - box[:2]) <= box[2:] / 2).all(axis=1).any() for box in boxes[:100] if len(points)
    ]
    if 2 * sum(contains_point) > len(contains_point):
        raise LabelError(f"{image.source_location}: most boxes also contain a point, so heads would be counted twice")
    return _stack_shapes(shapes)[:, :2].copy()


def validate_head_boxes(images: Sequence[AnnotatedImage], head_classes: frozenset[str]) -> None:
    """Raise `LabelError` if most boxes of one of `head_classes` have the aspect ratio of a full body."""
    for name in sorted(head_classes):
        boxes = [(box, image) for image in images for box in _list_boxes(image, frozenset([name]))]
        tall_box_images = [image for box, image in boxes if box.height > _MAX_HEAD_ASPECT_RATIO * box.width]
        if 2 * len(tall_box_images) > len(boxes):
            is_square = all(image.size_hw and image.size_hw[0] == image.size_hw[1] for image in tall_box_images)
            alternative = ", or the images were stretched to a square, as by Roboflow's Resize step" * is_square
            raise LabelError(
                f"{tall_box_images[0].source_location}: {len(tall_box_images):,} of {len(boxes):,} boxes are over "
                f"{_MAX_HEAD_ASPECT_RATIO} times as tall as they are wide, so they enclose full bodies{alternative}; "
                "expected head boxes"
            )


def validate_labelling_complete(images: Sequence[AnnotatedImage]) -> None:
    """Raise `LabelError` if most images have no shapes and may not have been labelled."""
    empty_images = [image for image in images if image.may_be_unlabelled and not image.shapes]
    if len(empty_images) > max(4, len(images) / 2):
        raise LabelError(
            f"{empty_images[0].source_location}: {len(empty_images):,} of {len(images):,} images have no shapes, "
            "so the task seems unfinished; export only the labelled images, or tag the empty ones in CVAT"
        )


def _list_boxes(image: AnnotatedImage, classes: frozenset[str]) -> list[Shape]:
    return [shape for shape in image.shapes if shape.kind == "box" and normalize_class(shape.label) in classes]


def _stack_shapes(shapes: Sequence[Shape]) -> NDArray[np.float64]:
    """Return an (N, 4) array of x, y, width and height."""
    return np.array([shape[2:] for shape in shapes], np.float64).reshape(-1, 4)
