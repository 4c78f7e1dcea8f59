"""YOLO: one text file for each image, with a class and coordinates in fractions of the upright image's size."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched
from typing import Any

import yaml

from headcount import storage
from headcount.datasets.file_listing import FileListing
from headcount.datasets.formats.image_resolver import normalize_path
from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import (
    AnnotatedImage,
    Shape,
    find_split,
    make_oriented_box,
    normalize_class,
    parse_number,
    parse_split,
)
from headcount.datasets.formats.split_inference import SplitLists
from headcount.datasets.head_estimation import KEYPOINT_NAMES, PersonLabels, estimate_heads_by_image, is_person_category
from headcount.datasets.image_loader import read_image_size
from headcount.errors import LabelError
from headcount.storage import FileInfo

YAML_NAME_PATTERN = re.compile(r".*\.ya?ml", re.IGNORECASE)
_CLASS_LIST_PATTERN = r"(?:classes|labels)\.txt|.*\.names|_darknet\.labels"
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]+(?:e[-+]?\d+)?", re.IGNORECASE)
_MAX_FRACTION = 1.5  # A box may extend beyond the image.
_KEYPOINT_SHAPES = {7: (1, 3), 55: (17, 3)}  # By the number of values after the class. A polygon has an even number.


@dataclass(frozen=True)
class _Config:
    uri: str = field(default="", compare=False)
    class_names: dict[int, str] = field(default_factory=dict)
    keypoint_shape: tuple[int, int] | None = None  # The number of keypoints, and of values for each.
    keypoint_names: tuple[str, ...] = KEYPOINT_NAMES
    splits_by_path: dict[str, str] = field(default_factory=dict)  # Each path has a leading and a trailing slash.
    list_paths: tuple[tuple[str, str], ...] = ()  # The split and the path of each list of images.


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    rows = [(number, line.split()) for number, line in enumerate(file.text.splitlines(), 1)]
    rows = [(number, fields) for number, fields in rows if fields and fields[0] != "#"]
    if rows and not _is_label_row(rows[0][1]):
        return
    config, image_file = _find_config(file), file.paired_images[0]
    split = _find_listed_split(config, file.listing, image_file.uri) or _find_directory_split(config, image_file.uri)
    image = AnnotatedImage(posixpath.basename(image_file.uri), file.uri, split=split)
    if rows:
        image.size_hw = read_image_size(image_file)
        _parse_rows(image, rows, config, image.size_hw)
    yield image


def _is_label_row(fields: list[str]) -> bool:
    """Return False for a caption or a log line that starts with a number."""
    number_count = sum(bool(_NUMBER_PATTERN.fullmatch(text)) for text in fields)
    return len(fields) >= 5 and fields[0][0].isdecimal() and 2 * number_count > len(fields)


def _find_config(file: LabelFile) -> _Config:
    """Return the nearest YAML file that has `names`, or else the nearest list of class names."""
    configs = filter(None, map(_read_config, file.listing.find_ancestor_files(file.uri, YAML_NAME_PATTERN.pattern)))
    if not (config := next(configs, None)):
        class_lists = file.listing.find_ancestor_files(file.uri, _CLASS_LIST_PATTERN)
        return next(filter(None, map(_read_config, class_lists)), _Config())
    for other in configs:
        if posixpath.dirname(other.uri) != posixpath.dirname(config.uri):
            break
        if other != config:
            raise LabelError(f"{config.uri} and {other.uri} describe the dataset differently; pass the path of one")
    return config


def _find_listed_split(config: _Config, listing: FileListing, image_uri: str) -> str | None:
    """Return the split whose list, such as `test: autosplit_test.txt`, names the image."""
    directory, list_files = posixpath.dirname(config.uri), []
    for split, path in config.list_paths:
        # The search ascends from the stated directory, which may be one on another machine.
        if list_file := next(listing.find_ancestor_files(f"{directory}/{path}", re.escape(path.split("/")[-1])), None):
            list_files.append((split, list_file))
        elif split == "test":
            raise LabelError(f"{config.uri} lists its test images in {path}, which is missing")
    return _read_split_lists(tuple(list_files)).get_split(image_uri[len(directory) + 1 :]) if list_files else None


@lru_cache(maxsize=1)  # Each `file.version` is part of the key.
def _read_split_lists(list_files: tuple[tuple[str, FileInfo], ...]) -> SplitLists:
    split_lists = SplitLists()
    for split, file in list_files:
        split_lists.read_list(file.uri, split)
    return split_lists


def _find_directory_split(config: _Config, image_uri: str) -> str | None:
    """Return the split whose directory contains the image, or None to infer it from names and lists."""
    relative_path = normalize_path(image_uri[config.uri.rfind("/") :])
    split = next((split for path, split in config.splits_by_path.items() if path in relative_path), None)
    if split is None and "test" in config.splits_by_path.values() and not find_split(relative_path):
        raise LabelError(f"{image_uri} is in none of the directories that {config.uri} names, so its split is unknown")
    return split


def _parse_rows(
    image: AnnotatedImage, rows: list[tuple[int, list[str]]], config: _Config, size_hw: tuple[float, float]
) -> None:
    """Append the shapes of `rows` to `image`, and estimate the heads of those that have body keypoints."""
    people_by_label = defaultdict(list)
    for line_number, fields in rows:
        try:
            label, values = _get_class_name(fields[0], config), list(map(parse_number, fields[1:]))
            shape, keypoints = _parse_values(label, values, config, size_hw)
        except ValueError as error:
            raise LabelError(f"{image.source_location}, line {line_number}: {error!s:.200}") from None
        if shape.kind == "person":
            box = [shape.x - shape.width / 2, shape.y - shape.height / 2, shape.width, shape.height]
            person = {"image_id": 0, "category_id": 0, "bbox": box, "keypoints": keypoints}
            people_by_label[normalize_class(label)].append(person)
        image.shapes.append(shape)
    for label, people in people_by_label.items():
        estimates = estimate_heads_by_image({"id": 0, "keypoints": config.keypoint_names}, people)[0]
        image.person_labels[label] = PersonLabels.from_estimates(image.size_hw, estimates)


def _get_class_name(text: str, config: _Config) -> str:
    if (class_id := parse_number(text)) < 0 or class_id % 1:
        raise ValueError(f"expected a class index, not {text!r:.40}")
    if config.class_names and class_id not in config.class_names:
        raise ValueError(f"the class {class_id:.0f} is not listed in {config.uri}")
    return config.class_names.get(int(class_id), f"{class_id:.0f}")


def _parse_values(
    label: str, values: list[float], config: _Config, size_hw: tuple[float, float]
) -> tuple[Shape, list[float]]:
    """Return the shape, and its keypoints as COCO stores them: x, y and visibility, in pixels."""
    height, width = size_hw
    keypoint_count, depth = config.keypoint_shape or _KEYPOINT_SHAPES.get(len(values), (0, 3))
    if len(values) >= 4 and (max(values[:4]) > _MAX_FRACTION or min(values[2:4]) < 0):
        raise ValueError("expected a class, then x, y, width and height in fractions of the image's size, from 0 to 1")
    if not keypoint_count and len(values) >= 6 and len(values) % 2 == 0:
        return _parse_polygon(label, [(x * width, y * height) for x, y in batched(values, 2, strict=True)]), []
    if len(values) not in (4, expected_count := 4 + keypoint_count * depth):
        hint = "; a sixth value is a prediction's confidence" if len(values) == 5 else "; check kpt_shape in data.yaml"
        raise ValueError(f"expected {expected_count + 1} values, not {len(values) + 1}{hint * (len(values) > 4)}")
    box = Shape(label, "box", values[0] * width, values[1] * height, values[2] * width, values[3] * height)
    keypoints: list[float] = []
    for x, y, *visibility in batched(values[4:], depth, strict=True):  # Without visibility, (0, 0) is unlabelled.
        keypoints += x * width, y * height, float(max(visibility or (x, y)) > 0)
    if len(keypoints) <= 3:
        return Shape(label, "point", keypoints[0], keypoints[1]) if any(keypoints[2:]) else box, keypoints
    if keypoint_count == len(config.keypoint_names) and is_person_category({"keypoints": config.keypoint_names}):
        return box._replace(kind="person"), keypoints
    return Shape(label, f"a skeleton of {keypoint_count} keypoints, not COCO's 17 body keypoints"), keypoints


def _parse_polygon(label: str, vertices_xy: list[tuple[float, float]]) -> Shape:
    """Return an oriented box if the polygon has four vertices and its opposite sides are parallel."""
    if len(vertices_xy) == 4:
        (x0, y0), (x1, y1), (x2, y2), (x3, y3) = vertices_xy
        if math.hypot(x0 - x1 + x2 - x3, y0 - y1 + y2 - y3) <= 2:
            return make_oriented_box(label, vertices_xy)
    return Shape(label, "a polygon")


@lru_cache(maxsize=16)  # `file.version` is part of the key.
def _read_config(file: FileInfo) -> _Config | None:
    """Read Ultralytics' data.yaml or Darknet's list of names. Return None for an unrelated YAML file."""
    data = storage.read_bytes(file.uri)
    try:
        if not YAML_NAME_PATTERN.fullmatch(file.uri):
            names = [line.strip() for line in data.decode("utf-8-sig").splitlines() if line.strip()]
            return _Config(file.uri, dict(enumerate(names)))
        document = yaml.load(data, yaml.BaseLoader)  # Every scalar is a string, even a class named "no".
        return _parse_config(file.uri, document) if isinstance(document, dict) and "names" in document else None
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise LabelError(f"{file.uri} is not a valid YOLO dataset file ({' '.join(str(error).split()):.200})") from None


def _parse_config(uri: str, document: dict[str, Any]) -> _Config:
    names = document["names"]
    items = names.items() if isinstance(names, dict) else enumerate(_wrap_in_list(names))
    class_names = {int(index): name.strip() for index, name in items}
    keypoint_shape = None
    if document.get("kpt_shape"):
        keypoint_count, depth = keypoint_shape = int(document["kpt_shape"][0]), int(document["kpt_shape"][-1])
        if keypoint_count < 1 or depth not in (2, 3):
            raise ValueError(f"expected a kpt_shape such as [17, 3], not {list(keypoint_shape)}")
    keypoint_names = tuple(map(str.strip, next(iter((document.get("kpt_names") or {}).values()), KEYPOINT_NAMES)))
    splits_by_path: dict[str, str] = {}
    list_paths = []
    for key in ("train", "val", "valid", "test"):  # A directory that several splits name belongs to the first.
        for path in _wrap_in_list(document.get(key, [])):
            split, components = parse_split(key) or key, [part for part in re.split(r"[/\\]", path) if part.strip(".")]
            if path.lower().endswith(".txt"):
                list_paths.append((split, "/".join(components)))
            elif components:
                is_absolute = path.startswith("/") or path[1:2] == ":"  # Probably on another machine.
                suffix = "/".join(components[-2:] if is_absolute else components)
                splits_by_path.setdefault(normalize_path(f"/{suffix}/"), split)
    longest_first = dict(sorted(splits_by_path.items(), key=lambda item: -len(item[0])))
    return _Config(uri, class_names, keypoint_shape, keypoint_names, longest_first, tuple(list_paths))


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


FORMAT = LabelFormat("YOLO", (".txt",), read_images, is_per_image=True, requires_paired_image=True)
