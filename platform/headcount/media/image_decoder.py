"""Decodes images to RGB pixels with the EXIF orientation applied. A partial decode is an error."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from headcount import storage
from headcount.errors import ImageError, ImageTooLargeError
from headcount.media.bit_depth import convert_to_8_bits
from headcount.media.discovery import validate_file_size
from headcount.media.jpeg import decode_complete_jpeg

MAX_PIXELS = 160_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
ImageSource = storage.Location | bytes | NDArray[np.uint8] | Image.Image

# ImageOps.exif_transpose is not used: it also rewrites the EXIF block, and fails on any tag of the wrong type.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PIXEL_LIMIT_MESSAGE = f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels"
_IMAGE_SIGNATURE_PATTERN = re.compile(
    rb"\xff\xd8|\x89PNG|RIFF....WEBP|II[*+]|MM\0[*+]|BM|GIF8|P[1-6]\s|....ftyp(?:avi[fs]|he[iv][cxms]|m[is]f1)",
    re.DOTALL,
)
_DESCRIPTION_BY_SIGNATURE = {
    rb"%PDF": "a PDF document",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body))": "an HTML page",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|svg)": "an XML or SVG document",
    rb"PK\x03\x04": "a zip archive",
    rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |\0\0\0?\x01|OggS|FLV|DHAV": "a video",
    rb"[\t\n\r -~]+$": "text",
}
_MAX_SENSOR_HIGH_BYTE = 64  # Of a 14-bit value in a 16-bit sample, rounded up.


@dataclass(frozen=True)
class DecodedImage:
    rgb: NDArray[np.uint8]  # (height, width, 3)
    timestamp: datetime | None = None  # From the file's metadata, and possibly naive. For a frame, its video's start.
    orientation: int | None = None  # The EXIF orientation, already applied to `rgb`.
    uri: str = ""
    video_seconds: float | None = None
    alpha: NDArray[np.uint8] | None = None  # (height, width), if the file has transparency.

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.rgb.shape[0], self.rgb.shape[1]

    def to_gray(self) -> NDArray[np.uint8]:
        return np.asarray(Image.fromarray(self.rgb).convert("L"))

    def get_pixels(self, channel_count: int) -> NDArray[np.uint8]:
        """Return (height, width) grayscale pixels if `channel_count` is 1, and `rgb` otherwise."""
        return self.to_gray() if channel_count == 1 else self.rgb


def load_image(source: ImageSource | DecodedImage) -> DecodedImage:
    """Load an image from a path, a URI, encoded bytes, a PIL image or a uint8 array."""
    if isinstance(source, DecodedImage):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return decode_image(bytes(source))
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    if isinstance(source, Image.Image):
        with _translate_decoder_errors():
            image = _convert_pil_image(source)
        filename = getattr(source, "filename", "")  # Set by Image.open. The capture time may come from it.
        return replace(image, uri=storage.resolve_uri(os.fsdecode(filename))) if filename else image
    if not isinstance(source, str | os.PathLike):
        raise ImageError(f"expected a path, a URI, bytes, a PIL image or an RGB array, not {type(source).__name__}")
    uri = storage.resolve_uri(source)
    try:
        if file := storage.stat(uri):
            validate_file_size(file.size)
        return replace(decode_image(storage.read_bytes(uri)), uri=uri)
    except ImageError as error:
        raise type(error)(f"{storage.escape_non_utf8(uri)}: {error}") from None


def decode_image(data: bytes) -> DecodedImage:
    """Decode the content of an image file. Raise ImageError unless every pixel is decoded."""
    if not data:
        raise ImageError("the file is empty")
    validate_file_size(len(data))
    with _translate_decoder_errors():
        try:
            image = Image.open(io.BytesIO(data), formats=_select_formats(data))
        except UnidentifiedImageError:
            raise ImageError(_describe_unknown_format(data)) from None
        with image:
            return _convert_pil_image(image, data)


def has_image_signature(data: bytes) -> bool:
    return _IMAGE_SIGNATURE_PATTERN.match(data) is not None


def validate_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageTooLargeError(_PIXEL_LIMIT_MESSAGE)


@contextmanager
def _translate_decoder_errors() -> Iterator[None]:
    try:
        yield
    except ImageError, MemoryError:
        raise
    except Image.DecompressionBombError:
        raise ImageTooLargeError(_PIXEL_LIMIT_MESSAGE) from None
    except Exception as error:  # Each Pillow plugin raises its own exception types for a corrupt file.
        raise ImageError(f"the image is truncated or corrupt ({error})") from None


def _describe_unknown_format(data: bytes) -> str:
    for signature, description in _DESCRIPTION_BY_SIGNATURE.items():
        if re.match(signature, data[:200], re.DOTALL):
            return f"not an image but {description}"
    return "not an image in a known format; expected JPEG, PNG, HEIC, WebP, TIFF, BMP, GIF, AVIF or PNM"


def _select_formats(data: bytes) -> tuple[str, ...]:
    """Return the Pillow formats that may open `data`, and register the HEIF plugin if it is one of them."""
    if data[4:8] != b"ftyp":
        return IMAGE_FORMATS
    import pillow_heif  # Deferred: slow to import.

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return ("AVIF", "HEIF")


def _convert_array(pixels: NDArray[np.uint8]) -> DecodedImage:
    if pixels.dtype != np.uint8 or not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise ImageError(
            f"expected a uint8 array of shape (height, width, 3) or (height, width), not {pixels.dtype} {pixels.shape}"
        )
    validate_pixel_count(*pixels.shape[:2])
    return DecodedImage(pixels if pixels.ndim == 3 else np.broadcast_to(pixels[..., None], (*pixels.shape, 3)))


def _convert_pil_image(image: Image.Image, data: bytes | None = None) -> DecodedImage:
    """Read the pixels and metadata of `image`. `data` is its encoded file, which is checked for data loss."""
    if 0 in image.size:
        raise ImageError(f"the image has no pixels: its size is {image.width}×{image.height}")
    validate_pixel_count(*image.size)
    rgb = decode_complete_jpeg(data) if data and image.format in ("JPEG", "MPO") else None
    if rgb is None or image.mode == "CMYK":
        rgb = _convert_color_48(image, data) if data and _is_color_48(image) else _convert_to_rgb(image)
    alpha = np.asarray(image.convert("RGBA").getchannel("A")) if _has_alpha(image) else None
    # After the pixels: loading a TIFF applies its orientation and removes the tag.
    orientation, timestamp = _read_exif(image)
    if alpha is not None:
        alpha = _apply_orientation(alpha, orientation)
    return DecodedImage(_apply_orientation(rgb, orientation), timestamp, orientation, alpha=alpha)


def _has_alpha(image: Image.Image) -> bool:
    return image.has_transparency_data and image.mode not in ("La", "I;16")


def _apply_orientation(pixels: NDArray[np.uint8], orientation: int | None) -> NDArray[np.uint8]:
    if orientation not in _TRANSPOSE_BY_ORIENTATION:
        return pixels
    return np.asarray(Image.fromarray(pixels).transpose(_TRANSPOSE_BY_ORIENTATION[orientation]))


def _is_color_48(image: Image.Image) -> bool:
    """Return True if `image`, which must not be loaded yet, has 16 bits in each color channel."""
    decoder_arguments = str([tile.args for tile in getattr(image, "tile", ())[:1]])
    is_16_bit = ";16" in decoder_arguments or "65535" in decoder_arguments
    return is_16_bit and image.mode.startswith("RGB") and image.format in ("PNG", "TIFF", "PPM")


def _convert_color_48(image: Image.Image, data: bytes) -> NDArray[np.uint8]:
    """Convert 16-bit color. Pillow keeps only each sample's high byte, which loses most of a 12-bit value."""
    tiff_orientation = _read_exif(image)[0] if image.format == "TIFF" else None
    if (rgb := _convert_to_rgb(image)).max() > _MAX_SENSOR_HIGH_BYTE:
        return rgb
    import av  # Deferred: slow to import.

    decoder: Any = av.CodecContext.create(str(image.format).lower(), "r")
    samples = decoder.decode(av.Packet(data))[0].to_ndarray(format="rgb48le")
    return _apply_orientation(convert_to_8_bits(samples), tiff_orientation)


def _convert_to_rgb(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ImageError("the pixels are signed or 32-bit, with no known range; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):  # Image.convert would clip 16-bit grayscale at 255.
        image = Image.fromarray(convert_to_8_bits(np.asarray(image)))
    elif image.mode == "La":  # Pillow has no direct conversion to RGB.
        image = image.convert("LA")
    elif image.mode == "P" and "transparency" in image.info:  # Pillow warns about the direct conversion.
        image = image.convert("RGBA")
    return np.asarray(image.convert("RGB"))


def _read_exif(image: Image.Image) -> tuple[int | None, datetime | None]:
    """Return `(orientation, timestamp)`. A value that is missing or malformed is None, and is not an error."""
    orientation = timestamp = None
    with suppress(Exception):
        exif = image.getexif()
        orientation = int(exif.get(ExifTags.Base.Orientation, 1))
        timestamp = _read_exif_time(exif.get_ifd(ExifTags.IFD.Exif))
    return orientation, timestamp


def _read_exif_time(tags: Mapping[int, Any]) -> datetime | None:
    def get_text(tag_name: str) -> str:
        value = tags.get(ExifTags.Base[tag_name], "")
        return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip("\0 ")

    for kind in ("Original", "Digitized"):
        try:  # The standard writes 2027:01:31 18:04:05. Some cameras write ISO 8601 or use slashes.
            time = datetime.fromisoformat(
                re.sub(r"^(\d{4})\D(\d\d)\D(?=\d\d.\d)", r"\1-\2-", get_text(f"DateTime{kind}"))
            )
        except ValueError:
            continue
        if re.fullmatch("[0-9]+", digits := get_text(f"SubsecTime{kind}")):
            time = time.replace(microsecond=int(digits.ljust(6, "0")[:6]))
        with suppress(ValueError):
            time = time.replace(tzinfo=datetime.strptime(get_text(f"OffsetTime{kind}"), "%z").tzinfo)
        return time
    return None
