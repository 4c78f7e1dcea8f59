"""The records that every label reader produces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcount.errors import LabelError
from headcount.media.roi import Mask
from headcount.storage import FileInfo

MAX_COORDINATE = 1e9  # Keeps arithmetic on coordinates finite, in float32 too.
ClassSelection = str | Sequence[str] | None  # The classes of the heads. None selects the only class.


def normalize_classes(label: ClassSelection) -> str | list[str] | None:
    """Return the form that a density table's marker stores: None, one name, or a sorted list of several."""
    names = sorted({label} if isinstance(label, str) else set(label or ()))
    return names if len(names) > 1 else next(iter(names), None)


class UnrecognizedFileError(LabelError):
    """A file cannot be parsed as labels, so it may not be a label file at all."""


@dataclass(frozen=True)
class Annotation:
    """The labels of one image as its label file states them, before validation against the image."""

    points_xy: NDArray[np.float64]  # (N, 2)
    roi: Mask | None = None
    roi_polygon_xy: NDArray[np.float64] | None = None  # Replaces `roi` if the reader does not know the image's size.
    perspective: NDArray[np.float64] | None = None  # Pixels per meter, at each pixel.
    size_hw: tuple[float, float] | None = None  # The size of the image as the labelling tool displayed it.
    is_upright: bool = False  # The points are on the upright image, even if `size_hw` ignores an EXIF rotation.
    sigmas: NDArray[np.float64] | None = None  # (N,): the uncertainty of each point, which overrides the kernel's.
    ignored_boxes_xyxy: NDArray[np.float64] | None = None  # (M, 4): regions that may contain unlabelled people.


class DatasetEntry(NamedTuple):
    """A labelled image that has been discovered but not read. It is picklable, so any worker can read it."""

    image: FileInfo
    label_uri: str
    read_annotation: Callable[[str], Annotation]  # Called with `label_uri`.
    dataset: str
    split: str | None = None
    scene: str | None = None
    auxiliary_uris: tuple[str, ...] = ()  # The other files that `read_annotation` opens.
    labels_version: str = ""  # Changes when the labels do. If empty, discovery sets it to the label files' versions.
    points_hash: str = ""  # Set if discovery has read the points and there are any, to find renamed copies.


@dataclass(frozen=True)
class DatasetIssue:
    """A defect in a dataset. A `broken`, `unlabelled` or `duplicate` image gets no row. A table's marker stores it."""

    kind: Literal[
        "broken", "unlabelled", "orphan", "unread", "empty", "outside", "leak", "duplicate", "degenerate", "renamed"
    ]
    uri: str
    message: str
