"""Pascal VOC: one XML file for each image."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element

from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import AnnotatedImage, Shape, make_box, parse_size


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    root = file.xml
    if root.tag == "annotation" and (root.find("size") is not None or root.find("object") is not None):
        name = root.findtext("filename", "").strip() or PurePosixPath(file.uri).stem
        size_hw = parse_size(root.findtext("size/height"), root.findtext("size/width"))
        yield AnnotatedImage(name, file.uri, list(map(_parse_object, root.iterfind("object"))), size_hw)


def _parse_object(element: Element) -> Shape:
    label = element.findtext("name", "").strip()
    if (box := element.find("bndbox")) is None:
        return Shape(label, "an object without a bndbox")
    corners = {child.tag: child.text for child in box}
    return make_box(label, *(corners[name] for name in ("xmin", "ymin", "xmax", "ymax")))


FORMAT = LabelFormat("Pascal VOC", (".xml",), read_images, is_per_image=True)
