"""LabelMe: one JSON file for each image."""

from collections.abc import Iterator
from typing import Any

from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import AnnotatedImage, Shape, make_box, make_oriented_box, make_point, parse_size


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    document = file.json
    if isinstance(document, dict) and {"shapes", "imagePath"} <= document.keys():
        shapes = [shape for record in document["shapes"] for shape in _parse_shapes(record)]
        size_hw = parse_size(document.get("imageHeight"), document.get("imageWidth"))
        yield AnnotatedImage(document["imagePath"], file.uri, shapes, size_hw)


def _parse_shapes(record: dict[str, Any]) -> list[Shape]:
    label, points = str(record["label"]), record["points"]
    match shape_type := record.get("shape_type") or "polygon":
        case "point" | "points":
            return [make_point(label, *point) for point in points]
        case "circle":  # The center, then a point on the circumference.
            return [make_point(label, *points[0])]
        case "rectangle":  # Two opposite corners, or all four in order.
            return [make_box(label, *points[0], *points[len(points) // 2])]
        case "oriented_rectangle" | "rotation":  # The second is X-AnyLabeling's name.
            return [make_oriented_box(label, points)]
    return [Shape(label, f"a {shape_type}")]


FORMAT = LabelFormat("LabelMe", (".json",), read_images, is_per_image=True)
