"""Create ML's JSON, which Roboflow exports: a list of images, with the center and the size of each box."""

from collections.abc import Iterator
from typing import Any

from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import AnnotatedImage, Shape, parse_number

_BOX_KEYS = ("x", "y", "width", "height")


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    records = file.json
    if isinstance(records, list) and records and _is_image_record(records[0]):
        for record in records:
            shapes = [
                Shape(str(box["label"]), "box", *(parse_number(box["coordinates"][key]) for key in _BOX_KEYS))
                for box in record["annotations"]
            ]
            yield AnnotatedImage(record["image"], f"{file.uri}, image {record['image']}", shapes)


def _is_image_record(record: Any) -> bool:
    return isinstance(record, dict) and {"image", "annotations"} <= record.keys() and "data" not in record


FORMAT = LabelFormat("Create ML", (".json",), read_images)
