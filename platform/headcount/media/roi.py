"""Regions of interest: boolean masks of the image's size that select the pixels to count."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.errors import ImageError
from headcount.media.image_decoder import DecodedImage, ImageSource, load_image

Mask = NDArray[np.bool_]
_MAX_BLACK_LEVEL = 63


def load_mask(source: ImageSource | Mask) -> Mask:
    """Load a mask from a 2-D array, or from an image that is bright or opaque inside the region."""
    values = source if isinstance(source, np.ndarray) and source.ndim == 2 else _read_mask_values(load_image(source))  # type: ignore[arg-type]
    # A threshold of half the maximum handles 0/1 masks, 0/255 masks and JPEG ringing.
    mask = np.asarray(values > values.max(initial=0) / 2)
    if not mask.any():
        raise ImageError("the region of interest is empty: its mask has no nonzero pixel")
    return mask


def _read_mask_values(image: DecodedImage) -> NDArray[np.uint8]:
    """Return the brightness of `image`, with its transparent pixels at 0. Black paint on transparency is bright."""
    if image.alpha is None or image.alpha.min() > image.alpha.max() / 2 or not image.alpha.any():
        return image.to_gray()
    is_opaque = image.alpha > image.alpha.max() / 2
    brightness: NDArray[np.uint8] = image.rgb.max(axis=2) * is_opaque
    return brightness if brightness.max() > _MAX_BLACK_LEVEL else is_opaque.astype(np.uint8)


def encode_mask(mask: Mask) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(mask).save(stream, "PNG")
    return stream.getvalue()


def validate_mask_size(mask: Mask, size_hw: tuple[int, int]) -> None:
    if mask.shape != size_hw:
        raise ImageError(
            f"the image is {size_hw[1]}×{size_hw[0]}, but its region of interest is {mask.shape[1]}×{mask.shape[0]}"
        )


def compute_cell_coverage(mask: Mask, size_hw: tuple[int, int], stride: int) -> NDArray[np.float32]:
    """Return the fraction of each `stride` × `stride` density cell that is inside `mask`."""
    validate_mask_size(mask, size_hw)
    return np.asarray(Image.fromarray(mask.astype(np.float32)).reduce(stride))
