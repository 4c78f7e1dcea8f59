"""Estimating head positions, and their uncertainty, from person boxes and COCO's 17 body keypoints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from headcount.datasets.types import MAX_COORDINATE, Annotation
from headcount.media.image_decoder import MAX_PIXELS
from headcount.media.roi import Mask

KEYPOINT_NAMES = (
    "nose",
    *(
        f"{side}_{joint}"
        for joint in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
_FACE, _SHOULDERS = slice(0, 5), slice(5, 7)

# Size thresholds, in pixels of the image file as its labels declare it.
MIN_BOX_LENGTH = 28.0  # A box without keypoints is ignored if its longer side is shorter than this.
MAX_BOX_SIDE_WITHOUT_KEYPOINTS = 45.0  # Above this sqrt(area), missing keypoints suggest that only a limb is visible.
TOP_EDGE_MARGIN = 2.0  # A box whose top is closer than this to the image's top may have its head outside the image.
IGNORED_BOX_PADDING = 2.0

HEAD_DISC_SIGMAS = 2.0  # The radius around an estimated head that is never ignored.
_HEAD, _IGNORED, _NO_HEAD = range(3)


@dataclass(frozen=True, slots=True)
class PersonLabels:
    """The estimates for one image. They are packed as float32 bytes, which pickle far faster than arrays."""

    size_hw: tuple[float, float] | None
    heads: bytes = b""  # (N, 3): x, y, sigma.
    ignored_boxes: bytes = b""  # (M, 4): x0, y0, x1, y1.

    @classmethod
    def from_estimates(cls, size_hw: tuple[float, float] | None, estimates: NDArray[np.float32]) -> Self:
        """`estimates` is one value of the result of `estimate_heads_by_image`."""
        outcomes = estimates[:, 0]
        return cls(size_hw, estimates[outcomes == _HEAD, 1:4].tobytes(), estimates[outcomes == _IGNORED, 4:].tobytes())

    def to_annotation(self, label_uri: str = "") -> Annotation:
        """Unpack the estimates. The unused `label_uri` lets this method serve as `DatasetEntry.read_annotation`."""
        heads = _unpack_rows(self.heads, 3)
        points_xy = heads[:, :2].clip(0, self.size_hw[::-1]) if self.size_hw else heads[:, :2]
        boxes_xyxy = _unpack_rows(self.ignored_boxes, 4)
        return Annotation(points_xy, size_hw=self.size_hw, sigmas=heads[:, 2], ignored_boxes_xyxy=boxes_xyxy)

    def compute_version(self) -> str:
        """Hash this image's labels alone, so that editing another image's labels does not invalidate its row."""
        return xxh3_64_hexdigest(b"%b %b %a" % (self.heads, self.ignored_boxes, self.size_hw))

    def is_entirely_ignored(self) -> bool:
        if self.heads or not self.ignored_boxes or not self.size_hw:
            return False
        boxes_xyxy, size_hw = _unpack_rows(self.ignored_boxes, 4), (round(self.size_hw[0]), round(self.size_hw[1]))
        if size_hw[0] * size_hw[1] > MAX_PIXELS:  # Validation rejects such an image.
            return False
        if (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2] + 1).prod(axis=1).sum() < size_hw[0] * size_hw[1]:
            return False  # Avoids allocating a mask for most images.
        return not build_roi_from_ignored_boxes(boxes_xyxy, np.empty((0, 2)), np.empty(0), size_hw).any()


def is_person_category(category: dict[str, Any]) -> bool:
    """Return True if a COCO category declares exactly the 17 body keypoints, in any order."""
    return sorted(_get_keypoint_names(category)) == sorted(KEYPOINT_NAMES)


def estimate_heads_by_image(
    category: dict[str, Any], annotations: Sequence[dict[str, Any]]
) -> dict[Any, NDArray[np.float32]]:
    """Map each `image_id` to the estimates for its COCO annotations of `category`, a person category."""
    people = [annotation for annotation in annotations if annotation["category_id"] == category["id"]]
    estimates = _estimate_heads(people, list(map(_get_keypoint_names(category).index, KEYPOINT_NAMES)))
    indices_by_image = defaultdict(list)
    for index, person in enumerate(people):
        indices_by_image[person["image_id"]].append(index)
    return {image_id: estimates[indices] for image_id, indices in indices_by_image.items()}


def build_roi_from_ignored_boxes(
    boxes_xyxy: NDArray[np.float64],
    heads_xy: NDArray[np.float64],
    sigmas: NDArray[np.float64],
    size_hw: tuple[int, int],
) -> Mask:
    """Return a mask that excludes `boxes_xyxy`, except for a disc of `HEAD_DISC_SIGMAS` around each head."""
    roi = np.ones(size_hw, bool)
    for left, top, right, bottom in boxes_xyxy.round().clip(0, size_hw[::-1] * 2).astype(int):
        roi[top:bottom, left:right] = False
    for (x, y), radius in zip(heads_xy, np.maximum(HEAD_DISC_SIGMAS * sigmas, 1), strict=True):
        rows = slice(max(0, int(y - radius)), min(size_hw[0], int(y + radius) + 1))
        columns = slice(max(0, int(x - radius)), min(size_hw[1], int(x + radius) + 1))
        pixel_y, pixel_x = np.ogrid[rows, columns]
        roi[rows, columns] |= (pixel_x + 0.5 - x) ** 2 + (pixel_y + 0.5 - y) ** 2 <= radius**2
    return roi


def _estimate_heads(people: Sequence[dict[str, Any]], keypoint_order: list[int]) -> NDArray[np.float32]:
    """Return a row (outcome, x, y, sigma, x0, y0, x1, y1) for each COCO person annotation.

    The head is at the mean of the face keypoints, else above the shoulders, else near the top of the box. A person with
    keypoints only below the shoulders has no head. Crowd regions, and other boxes that give no estimate, are ignored.
    """
    empty_keypoints = [0] * (3 * len(KEYPOINT_NAMES))
    keypoint_lists = [person.get("keypoints") or empty_keypoints for person in people]
    if any(len(values) != len(empty_keypoints) for values in keypoint_lists):
        raise ValueError(f"expected {len(empty_keypoints)} keypoint values for each person")
    with np.errstate(over="ignore"):  # A value beyond float32 becomes infinite, and is rejected below.
        keypoints = np.array(keypoint_lists, np.float32).reshape(len(people), len(KEYPOINT_NAMES), 3)[:, keypoint_order]
        boxes = np.array([person["bbox"] for person in people], np.float32).reshape(len(people), 4)
    is_in_range = (abs(boxes) < MAX_COORDINATE).all() and (abs(keypoints) < MAX_COORDINATE).all()
    if not (is_in_range and (boxes[:, 2:] >= 0).all()):
        raise ValueError("expected finite keypoints, and a finite bbox with a non-negative width and height")
    is_crowd = np.array([bool(person.get("iscrowd")) for person in people], bool)
    has_keypoint_field = np.array([values is not empty_keypoints for values in keypoint_lists], bool)

    x, y, width, height = boxes.T
    side, is_truncated = np.sqrt(width * height), y < TOP_EDGE_MARGIN
    has_face, face_x, face_y = _average_keypoints(keypoints[:, _FACE])
    has_shoulders, shoulder_x, shoulder_y = _average_keypoints(keypoints[:, _SHOULDERS])
    use_shoulders = has_shoulders & ~is_truncated
    is_headless = (keypoints[..., 2] > 0).any(axis=1) & ~has_shoulders
    is_unreliable = is_truncated | (np.maximum(width, height) < MIN_BOX_LENGTH)
    is_unreliable |= has_keypoint_field & (side > MAX_BOX_SIDE_WITHOUT_KEYPOINTS)
    outcomes = np.select(
        [is_crowd, has_face | use_shoulders, is_headless, is_unreliable], [_IGNORED, _HEAD, _NO_HEAD, _IGNORED], _HEAD
    )
    box_sigma = np.sqrt(0.25 * width * 0.2 * np.minimum(width, height))  # The geometric mean of sigma_x and sigma_y.
    heads = np.select(
        [has_face, use_shoulders],
        [np.stack([face_x, face_y, 0.07 * side]), np.stack([shoulder_x, (y + shoulder_y) / 2, 0.11 * side])],
        np.stack([x + width / 2, y + np.minimum(0.35 * width, 0.3 * height), box_sigma]),
    )
    padding = IGNORED_BOX_PADDING
    corners = [x - padding, y - padding, x + width + padding, y + height + padding]
    return np.column_stack([outcomes, *heads, *corners]).astype(np.float32)


def _average_keypoints(
    keypoints: NDArray[np.float32],
) -> tuple[NDArray[np.bool_], NDArray[np.float64], NDArray[np.float64]]:
    """Return, for each person, whether any of `keypoints` is labelled, and the mean x and y of the labelled ones."""
    is_labelled = keypoints[..., 2:] > 0
    counts = is_labelled.sum(axis=1)
    x, y = ((keypoints[..., :2] * is_labelled).sum(axis=1) / np.maximum(counts, 1)).T
    return counts[:, 0] > 0, x, y


def _get_keypoint_names(category: dict[str, Any]) -> list[str]:
    return [str(name).lower().replace("-", "_").replace(" ", "_") for name in category.get("keypoints") or ()]


def _unpack_rows(data: bytes, column_count: int) -> NDArray[np.float64]:
    return np.frombuffer(data, np.float32).reshape(-1, column_count).astype(np.float64)
