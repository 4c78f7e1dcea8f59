"""CSV: one row for each head, with its image and either x and y or the corners of a box."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from headcount.datasets.formats.csv_table import Header, Row, find_column_set, find_header, iter_first_lines, iter_rows
from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import AnnotatedImage, Shape, make_box, make_point, parse_size, parse_split
from headcount.datasets.types import UnrecognizedFileError
from headcount.errors import LabelError
from headcount.media.discovery import is_image

_POINT_COLUMNS = ("x", "y")
_CORNER_AND_SIZE_COLUMNS = ("bbox_x", "bbox_y", "bbox_width", "bbox_height")
_REQUIRED_COLUMN_SETS = [
    (image_column, *coordinate_columns)
    for coordinate_columns in (
        _POINT_COLUMNS,
        ("xmin", "ymin", "xmax", "ymax"),
        ("x1", "y1", "x2", "y2"),
        _CORNER_AND_SIZE_COLUMNS,
    )
    for image_column in ("image", "filename", "file", "image_name")
]
# The exports that have no header: makesense.ai's points and boxes, and Roboflow's RetinaNet CSV.
_IMPLICIT_HEADERS = (
    ["label", "x", "y", "image", "image_width", "image_height"],
    ["label", *_CORNER_AND_SIZE_COLUMNS, "image", "image_width", "image_height"],
    ["image", "x1", "y1", "x2", "y2", "label"],
)
_CLASS_COLUMN_PATTERN = re.compile(r"(label|class|category|type)([ _]?(name|id))?")
_WIDTH_COLUMN_PATTERN = re.compile(r"(b?box[ _]?)?(w|width)")


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    if not (header := find_header(file, _REQUIRED_COLUMN_SETS) or _find_implicit_header(file)):
        expected_columns = ", ".join(_REQUIRED_COLUMN_SETS[0])
        raise UnrecognizedFileError(f"{file.uri}: expected a header with the columns {expected_columns}")
    image_column, coordinate_columns = header.required_columns[0], header.required_columns[1:]
    rows_by_image: dict[str, list[Row]] = defaultdict(list)
    for row in iter_rows(file, header):
        if not row.cells[image_column]:
            raise LabelError(f"{row.source_location}: expected an image's name")
        rows_by_image[posixpath.normpath(row.cells[image_column].replace("\\", "/"))].append(row)
    for name, rows in rows_by_image.items():
        # A row without coordinates adds no shape, but marks its image as labelled.
        shapes = [
            _parse_shape(row, coordinate_columns)
            for row in rows
            if any(row.cells[column] for column in coordinate_columns)
        ]
        location = rows[0].source_location
        if (split := _get_common_value(rows, "split")) and not parse_split(split):
            raise LabelError(f"{location}: expected the split train, val or test, not {split!r:.40}")
        size_hw, scene = _parse_image_size(rows, shapes), _get_common_value(rows, "scene") or None
        yield AnnotatedImage(name, location, shapes, size_hw, parse_split(split), scene)


def read_unnamed_shapes(file: LabelFile) -> list[Shape] | None:
    """Read the rows of one image from a file that has no image column. Return None if it has no header."""
    if not (header := find_header(file, [names[1:] for names in _REQUIRED_COLUMN_SETS])):
        return None
    return [_parse_shape(row, header.required_columns) for row in iter_rows(file, header)]


def _find_implicit_header(file: LabelFile) -> Header | None:
    """Match the first row that has an image's name. The lines above it may only be a title."""
    for line_index, delimiter, cells in iter_first_lines(file):
        if len(cells) > 1 and any(map(is_image, cells)):
            for columns in _IMPLICIT_HEADERS:
                if _matches_implicit_header(cells, columns):
                    return Header(line_index - 1, delimiter, columns, find_column_set(columns, _REQUIRED_COLUMN_SETS))
        if sum(bool(re.fullmatch(r"[-\d.]+", cell)) for cell in cells) > 1:
            break
    return None


def _matches_implicit_header(cells: list[str], columns: list[str]) -> bool:
    """Return True if the image column has an image's name, the label is text, and the other cells are numbers."""
    if len(cells) < len(columns) or any(cells[len(columns) :]):
        return False
    values = dict(zip(columns, cells, strict=False))
    name, label = values.pop("image"), values.pop("label")
    is_numeric = [bool(re.fullmatch(r"[-+\d.,e]*", text)) for text in (label, *values.values())]
    # With the image first and a numeric last cell, the columns could equally be a class, x, y, width and height.
    return is_image(name) and all(is_numeric[1:]) and (columns[0] == "label" or not label or not is_numeric[0])


def _parse_image_size(rows: list[Row], shapes: list[Shape]) -> tuple[float, float] | None:
    """Return the size of the labelled image, if the rows state it. `width` and `height` could also be a box's."""
    for prefix in ("image_", ""):
        columns = f"{prefix}height", f"{prefix}width"
        if all(row.cells.get(column, "").isdecimal() for row in rows for column in columns):
            height, width = size_hw = [rows[0].parse_number(column) for column in columns]
            is_uniform = all([row.parse_number(column) for column in columns] == size_hw for row in rows)
            if is_uniform and (prefix or all(box.width + 2 < width and box.height + 2 < height for box in shapes)):
                return parse_size(height, width)
    return None


def _parse_shape(row: Row, coordinate_columns: tuple[str, ...]) -> Shape:
    class_names = {text for column, text in row.cells.items() if text and _CLASS_COLUMN_PATTERN.fullmatch(column)}
    label, coordinates = " ".join(sorted(class_names)), list(map(row.parse_number, coordinate_columns))
    if coordinate_columns == _CORNER_AND_SIZE_COLUMNS:
        x, y, width, height = coordinates
        return make_box(label, x, y, x + width, y + height)
    if coordinate_columns != _POINT_COLUMNS:
        return make_box(label, *coordinates)
    if width_column := next(filter(_WIDTH_COLUMN_PATTERN.fullmatch, row.cells), None):
        raise LabelError(
            f"{row.source_location}: with the column {width_column}, x and y could be a box's corner or its center; "
            "use xmin, ymin, xmax and ymax, or x and y alone"
        )
    return make_point(label, *coordinates)


def _get_common_value(rows: list[Row], column: str) -> str:
    """Return the one non-empty value of `column` in `rows`, ignoring case, or "" if there is none."""
    values = {value.lower(): value for row in rows if (value := row.cells.get(column))}
    if len(values) > 1:
        raise LabelError(
            f"{rows[0].source_location}: this image's rows differ in {column}: {' and '.join(sorted(values))}"
        )
    return next(iter(values.values()), "")


FORMAT = LabelFormat("CSV", (".csv", ".tsv"), read_images)
