"""The XML format "CVAT for images 1.1"."""

import io
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import (
    PREDICTION_MARKER,
    AnnotatedImage,
    Shape,
    find_split,
    make_box,
    make_point,
    parse_size,
)
from headcount.errors import LabelError


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    uri, root = file.uri, file.xml
    if root.tag != "annotations" or root.findtext("meta/source") == PREDICTION_MARKER:
        return
    if root.find("track") is not None:
        raise LabelError(f"{uri} contains the tracks of a video; export it as 'CVAT for images', with the images")
    export_subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset")
    task_subsets = {task.findtext("id"): task.findtext("subset") for task in root.iterfind("meta/project/tasks/task")}
    for image in root.iterfind("image"):
        subset = image.get("subset") or task_subsets.get(image.get("task_id")) or export_subset
        name, split = image.attrib["name"], find_split(subset or "")
        shapes = [shape for element in image for shape in _parse_shapes(element)]
        size_hw = parse_size(image.get("height"), image.get("width"))
        has_tag = image.find("tag") is not None
        yield AnnotatedImage(name, f"{uri}, image {name}", shapes, size_hw, split, may_be_unlabelled=not has_tag)


def _parse_shapes(element: Element) -> list[Shape]:
    label, attributes = element.get("label", ""), element.attrib
    match element.tag:
        case "tag":
            return []
        case "points":  # One element may contain any number of points.
            return [make_point(label, *pair.split(",")) for pair in attributes["points"].split(";")]
        case "box":
            return [make_box(label, *(attributes[name] for name in ("xtl", "ytl", "xbr", "ybr")))]
        case "ellipse":
            return [make_point(label, attributes["cx"], attributes["cy"])]
    return [Shape(label, f"a {element.tag}")]


def write_predictions(images: Sequence[AnnotatedImage], label: str) -> bytes:
    """Serialize the shapes of `images` as automatic points of class `label`. `read_images` skips such a file."""
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    meta = SubElement(root, "meta")
    SubElement(meta, "source").text = PREDICTION_MARKER
    SubElement(SubElement(SubElement(SubElement(meta, "task"), "labels"), "label"), "name").text = label
    for image in images:
        height, width = (f"{side:.0f}" for side in image.size_hw or ())
        # CVAT matches a valid id to a frame number, and matches the name only if the id is not one.
        element = SubElement(root, "image", id="-1", name=image.name, width=width, height=height)
        for shape in image.shapes:
            coordinates = f"{shape.x:.2f},{shape.y:.2f}"
            SubElement(element, "points", label=label, source="auto", occluded="0", points=coordinates, z_order="0")
    indent(root)
    buffer = io.BytesIO()
    ElementTree(root).write(buffer, "utf-8", xml_declaration=True)
    return buffer.getvalue()


FORMAT = LabelFormat("CVAT", (".xml",), read_images)
