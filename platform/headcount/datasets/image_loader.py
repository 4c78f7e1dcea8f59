"""Loading a labelled image or its size, without importing the label readers."""

import hashlib
from contextlib import suppress

from PIL import ExifTags, Image

from headcount import storage
from headcount.errors import ImageError, LabelError
from headcount.media.image_decoder import DecodedImage, decode_image
from headcount.storage import FileInfo
from headcount.tables.density_table import ImageAnnotation


def load_annotated_image(annotation: ImageAnnotation) -> DecodedImage:
    """Decode the image at `annotation.uri`. Raise `LabelError` if its SHA-256 differs from `annotation.sha256`."""
    data = storage.read_bytes(annotation.uri)
    if hashlib.sha256(data).hexdigest() != annotation.sha256:
        raise LabelError(f"{annotation.uri} has changed since it was preprocessed; run preprocess again")
    return decode_image(data)


def read_image_size(file: FileInfo) -> tuple[int, int]:
    """Return the upright image's `size_hw`. Only the header of a JPEG or a PNG is read.

    A corrupt image gets a placeholder size, because validation reports it later without failing the whole dataset.
    """
    with (
        suppress(Exception),
        storage.open_file(file.uri) as stream,
        Image.open(stream, formats=("JPEG", "PNG")) as image,
    ):
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's override decodes the pixels.
        return image.size if orientation in (5, 6, 7, 8) else (image.height, image.width)
    try:
        return decode_image(storage.read_bytes(file.uri)).size_hw
    except ImageError:
        return 1000, 1000
