"""The VGG Image Annotator, versions 1 and 2: its JSON export, its project file and its CSV export."""

import json
import re
from collections.abc import Iterator
from typing import Any

from headcount.datasets.formats.csv_table import find_header, iter_rows
from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import AnnotatedImage, Shape, make_box, make_point, parse_number

_CSV_COLUMN_SETS = [(name, "region_shape_attributes", "region_attributes") for name in ("filename", "#filename")]
_CLASS_ATTRIBUTE_PATTERN = re.compile(r"(label|class|category|type|object)s?([ _]?(name|id|type))?", re.IGNORECASE)


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    for record in _read_csv_records(file) if file.has_suffix(".csv") else _read_json_records(file.json):
        name, regions = record["filename"], record["regions"]
        shapes = list(map(_parse_region, regions.values() if isinstance(regions, dict) else regions))  # Version 1.
        yield AnnotatedImage(name, f"{file.uri}, image {name}", shapes, may_be_unlabelled=True)


def _read_json_records(document: Any) -> list[dict[str, Any]]:
    if not isinstance(document, dict):
        return []
    records = list(document.get("_via_img_metadata", document).values())
    is_via = any(isinstance(record, dict) and {"filename", "regions"} <= record.keys() for record in records)
    return records if is_via else []


def _read_csv_records(file: LabelFile) -> list[dict[str, Any]]:
    """Convert the CSV export, which has one row for each region, to the records of the JSON export."""
    if not (header := find_header(file, _CSV_COLUMN_SETS)):
        return []
    regions_by_name: dict[str, list[dict[str, Any]]] = {}
    for row in iter_rows(file, header):
        name, shape_text, attribute_text = (row.cells[column] for column in header.required_columns)
        regions = regions_by_name.setdefault(name, [])
        if shape := json.loads(shape_text):
            regions.append({"shape_attributes": shape, "region_attributes": json.loads(attribute_text)})
    return [{"filename": name, "regions": regions} for name, regions in regions_by_name.items()]


def _parse_region(region: dict[str, Any]) -> Shape:
    label, shape = _get_class_name(region.get("region_attributes") or {}), region["shape_attributes"]
    match shape["name"]:
        case "point" | "circle" | "ellipse":
            return make_point(label, shape["cx"], shape["cy"])
        case "rect":
            x, y, width, height = (parse_number(shape[key]) for key in ("x", "y", "width", "height"))
            return make_box(label, x, y, x + width, y + height)
    return Shape(label, f"a {shape['name']}")


def _get_class_name(attributes: dict[str, Any]) -> str:
    """VIA has no class field. Join the values of the attributes that are named like one, or else of all of them."""
    names = [name for name in attributes if _CLASS_ATTRIBUTE_PATTERN.fullmatch(name)] or attributes
    words = []
    for value in (attributes[name] for name in sorted(names)):
        words += sorted(filter(value.get, value)) if isinstance(value, dict) else [str(value)]  # A dict is checkboxes.
    return " ".join(filter(None, map(str.strip, words)))


FORMAT = LabelFormat("VIA", (".json", ".csv"), read_images)
