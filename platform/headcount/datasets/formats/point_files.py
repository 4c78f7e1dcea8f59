"""The layouts of research code: one file of points for each image, as text, JSON, NumPy or MATLAB."""

import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from headcount.datasets import matlab
from headcount.datasets.formats.csv import read_unnamed_shapes
from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import AnnotatedImage, make_point
from headcount.datasets.types import UnrecognizedFileError
from headcount.errors import LabelError


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    name = PurePosixPath(file.paired_images[0].uri).name
    if file.has_suffix(".csv") and (shapes := read_unnamed_shapes(file)) is not None:
        yield AnnotatedImage(name, file.uri, shapes)
        return
    if file.has_suffix(".json"):
        points = _read_json_points(file)
    elif file.has_suffix(".npy"):
        points = _read_numpy_points(file)
    elif file.has_suffix(".mat"):
        points = matlab.find_points(file.uri, file.data).tolist()
    else:
        points = _read_text_points(file)
    if points is not None:
        yield AnnotatedImage(name, file.uri, [make_point("", x, y) for x, y in points])


def _read_json_points(file: LabelFile) -> list[Any] | None:
    """Read CCLabeler's and NWPU-Crowd's `points`, or a top-level list. Their `boxes` enclose the same heads."""
    document = file.json
    points = document.get("points") if isinstance(document, dict) else document
    if not isinstance(points, list) or not all(map(_is_json_point, points[:1])):
        return None
    if isinstance(document, dict) and (head_count := int(document.get("human_num", len(points)))) != len(points):
        raise LabelError(f"{file.uri}: human_num is {head_count}, but there are {len(points)} points")
    return [(point["x"], point["y"]) if isinstance(point, dict) else point for point in points]


def _is_json_point(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and "x" in value)


def _read_numpy_points(file: LabelFile) -> list[Any]:
    try:
        array = np.lib.format.read_array(io.BytesIO(file.data), allow_pickle=False)
    except Exception as error:  # The header is parsed as a Python literal, which raises many exception types.
        raise LabelError(f"{file.uri}: not a readable NumPy array ({error!s:.100})") from None
    if array.dtype.kind not in "iuf" or (array.size and array.shape[1:] != (2,)):
        raise UnrecognizedFileError(f"{file.uri}: expected an (N, 2) array of x, y, not {array.dtype} {array.shape}")
    return array.tolist() if array.size else []


def _read_text_points(file: LabelFile) -> list[Any] | None:
    """Read one "x y" for each line. The first line may be the header "x y" or the number of points."""
    rows = [(number, _split_fields(line)) for number, line in enumerate(file.text.splitlines(), 1)]
    rows = [(number, fields) for number, fields in rows if fields and fields[0] != "#"]
    if rows and [field.lower() for field in rows[0][1]] in (["x", "y"], [str(len(rows) - 1)]):
        del rows[0]
    elif not rows or len(rows[0][1]) >= 5:
        return None  # The YOLO reader takes such a text file. An empty one is an image without people.
    points: list[tuple[float, float]] = []
    for line_number, fields in rows:
        try:
            x, y = map(float, fields)
        except ValueError:
            error_type = LabelError if points else UnrecognizedFileError
            raise error_type(
                f"{file.uri}, line {line_number}: expected two numbers, 'x y', not {' '.join(fields)!r:.60}"
            ) from None
        points.append((x, y))
    return points


def _split_fields(line: str) -> list[str]:
    """Split at whitespace, semicolons and commas. A comma is a decimal comma if another separator gives two fields."""
    fields = line.replace('"', " ").replace(";", " ").split()
    if len(fields) == 2 and all(re.fullmatch(r"-?\d+(,\d+)?", field) for field in fields):
        return [field.replace(",", ".") for field in fields]
    return " ".join(fields).replace(",", " ").split()


FORMAT = LabelFormat(
    "point files",
    (".txt", ".csv", ".json", ".npy", ".mat"),
    read_images,
    is_per_image=True,
    requires_paired_image=True,
)
