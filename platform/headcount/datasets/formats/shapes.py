"""The format-independent representation of an export."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from headcount.datasets.head_estimation import PersonLabels
from headcount.datasets.types import MAX_COORDINATE

PREDICTION_MARKER = "headcount predictions"  # Identifies the files that `prelabel` writes.
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= {"val": "val", "valid": "val", "validation": "val"}


class Shape(NamedTuple):
    label: str  # The class name.
    kind: str  # "point", "box" or "person"; for an unsupported shape, its description for an error message.
    x: float = 0  # `x` and `y` are the center.
    y: float = 0
    width: float = 0
    height: float = 0


@dataclass
class AnnotatedImage:
    """One image of an export, with its shapes. An image without shapes is labelled as empty."""

    name: str  # As written in the export.
    source_location: str  # The export's URI and the position in it, for error messages.
    shapes: list[Shape] = field(default_factory=list)
    size_hw: tuple[float, float] | None = None  # The size of the image as the tool displayed it.
    split: str | None = None
    scene: str | None = None
    may_be_unlabelled: bool = False  # The format also lists images that have not been labelled yet.
    aliases: tuple[str, ...] = ()  # Other names that the image may have.
    is_upload: bool = False  # Label Studio may have prefixed and sanitized `name`.
    is_upright: bool = False  # The shapes are on the upright image, even if `size_hw` ignores an EXIF rotation.
    person_labels: dict[str, PersonLabels] = field(default_factory=dict)  # For "person" shapes, by normalized class.


@lru_cache(maxsize=4096)
def normalize_class(name: str) -> str:
    """Return the form in which class names are compared."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def parse_number(value: Any) -> float:
    if isinstance(value, bool) or not abs(number := float(value)) < MAX_COORDINATE:
        raise ValueError(f"{value!r} is not a number")
    return number


def parse_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Return `size_hw`, or None if either side is missing or below 1."""
    size_hw = parse_number(height or 0), parse_number(width or 0)
    return size_hw if min(size_hw) >= 1 else None


def parse_split(name: str) -> str | None:
    """Return "train", "val" or "test" for one of their synonyms, and None otherwise."""
    return _SPLITS.get(name.lower())


def find_split(text: str) -> str | None:
    """Return the split that the first matching word of `text` names, as in "instances_val2017"."""
    return next(filter(None, map(parse_split, re.findall("[A-Za-z]+", text))), None)


def make_point(label: str, x: Any, y: Any) -> Shape:
    return Shape(label, "point", parse_number(x), parse_number(y))


def make_box(label: str, *corners: Any) -> Shape:
    """`corners` is x0, y0, x1, y1, for any two opposite corners."""
    x0, y0, x1, y1 = map(parse_number, corners)
    return Shape(label, "box", (x0 + x1) / 2, (y0 + y1) / 2, abs(x1 - x0), abs(y1 - y0))


def make_oriented_box(label: str, corners_xy: Sequence[Sequence[Any]]) -> Shape:
    """`corners_xy` is the four corners, in order. The width is the side that is nearer to horizontal."""
    first, second, third, _ = (complex(parse_number(x), parse_number(y)) for x, y in corners_xy)
    sides = sorted((second - first, third - second), key=lambda side: math.atan2(abs(side.imag), abs(side.real)))
    center = (first + third) / 2
    return Shape(label, "box", center.real, center.imag, abs(sides[0]), abs(sides[1]))
