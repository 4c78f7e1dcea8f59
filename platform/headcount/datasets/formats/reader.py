"""The interface of a label format. Each module of this package that defines `FORMAT` is a format."""

import importlib
import json
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from xml.etree import ElementTree

from headcount import storage
from headcount.datasets import formats
from headcount.datasets.file_listing import FileListing
from headcount.datasets.formats.shapes import AnnotatedImage
from headcount.datasets.types import UnrecognizedFileError
from headcount.errors import HeadcountError, LabelError
from headcount.storage import FileInfo


@dataclass
class LabelFile:
    """A file that may contain labels. Its content is read and parsed once, for all formats."""

    uri: str
    listing: FileListing  # For auxiliary files, such as a list of class names.
    paired_images: tuple[FileInfo, ...] = ()  # The images that have this file's stem, in this or a parallel directory.

    @cached_property
    def data(self) -> bytes:
        return storage.read_bytes(self.uri)

    @cached_property
    def text(self) -> str:
        try:
            return self.data.decode("utf-8-sig")
        except UnicodeDecodeError:
            encoding = "CSV UTF-8" if self.has_suffix(".csv", ".tsv") else "UTF-8"
            raise UnrecognizedFileError(f"{self.uri} is not UTF-8; save it as {encoding}") from None

    @cached_property
    def json(self) -> Any:
        try:
            return json.loads(self.data)
        except (ValueError, RecursionError) as error:
            raise UnrecognizedFileError(f"{self.uri} is truncated, or not valid JSON ({error})") from None

    @cached_property
    def xml(self) -> ElementTree.Element:
        try:
            return ElementTree.fromstring(self.data.lstrip())
        except (ValueError, LookupError, ElementTree.ParseError) as error:
            raise UnrecognizedFileError(f"{self.uri} is truncated, or not valid XML ({error})") from None

    def has_suffix(self, *suffixes: str) -> bool:
        return self.uri.lower().endswith(suffixes)


@dataclass(frozen=True)
class LabelFormat:
    """A label format. `read_images` yields nothing for a file in another format, or raises `UnrecognizedFileError`.

    It may raise the built-in exceptions of a failed lookup or conversion, which `read_label_file` translates.
    """

    name: str
    suffixes: tuple[str, ...]  # Lowercase, with the dot.
    read_images: Callable[[LabelFile], Iterable[AnnotatedImage]]
    is_per_image: bool = False  # A file labels the image that has its stem, regardless of the name that it states.
    requires_paired_image: bool = False  # The files state no image name, so an unpaired one is not opened.


@cache
def list_formats() -> tuple[LabelFormat, ...]:
    """Return the formats of this package, with those that name their images first."""
    modules = (
        importlib.import_module(f"{formats.__name__}.{info.name}") for info in pkgutil.iter_modules(formats.__path__)
    )
    label_formats = [module.FORMAT for module in modules if hasattr(module, "FORMAT")]
    return tuple(sorted(label_formats, key=lambda label_format: label_format.requires_paired_image))


def read_label_file(file: LabelFile) -> tuple[LabelFormat, list[AnnotatedImage]] | None:
    """Detect the format from the content. Return None for a well-formed file in no supported format."""
    unrecognized_error = None
    for label_format in list_formats():
        if file.has_suffix(*label_format.suffixes) and (file.paired_images or not label_format.requires_paired_image):
            try:
                if images := _read_images(label_format, file):
                    return label_format, images
            except UnrecognizedFileError as error:
                unrecognized_error = error  # The formats that require a paired image are last, and the most specific.
    if unrecognized_error:
        raise unrecognized_error
    return None


def _read_images(label_format: LabelFormat, file: LabelFile) -> list[AnnotatedImage]:
    try:
        images = list(label_format.read_images(file))
        if not all(isinstance(image.name, str) and image.name for image in images):
            raise ValueError("an image has no name")
    except HeadcountError:
        raise
    except KeyError as error:
        raise LabelError(f"{file.uri}: an entry lacks the field {error!s:.100}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise LabelError(f"{file.uri}: an entry is malformed ({error!s:.100})") from None
    return images
