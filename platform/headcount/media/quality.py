"""Detects blank, dark, blurred and corrupt frames, whose counts are unreliable.

The functions take a batch, because each NumPy call releases the GIL, and many calls stall the decoding threads.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headcount.schemas.flags import QualityFlag

_MAX_BLANK_RANGE = 3  # Intensity levels between the brightest and the darkest segment of a blank frame.
_DARK_THRESHOLD = 50  # A frame is dark if 95% of its pixels are below this intensity.
_MIN_SHARPNESS = 0.295  # A linear gradient scores 0.25, and a step edge 0.5.
_SCANLINE_COUNT = 48
# What decoders put where they have no reference frame: mid-gray in full and in limited range, and all-zero YUV.
_FILL_COLORS = np.array([(128, 128, 128), (130, 130, 130), (0, 135, 0), (0, 154, 0)], np.int16)
_FILL_TOLERANCE = 2
_MIN_FILL_FRACTION = 0.2


def detect_quality_flags(images: Sequence[NDArray[np.uint8]]) -> list[tuple[QualityFlag, ...]]:
    """Return the flags of each of the RGB `images`, which have one size.

    They come from about 48 rows and 48 columns, subsampled to a longer side of about 1,024 pixels.
    """
    height, width = images[0].shape[:2]
    step = max(1, round(max(height, width) / 1024))
    rows = _sample_intensity(images, max(1, height // _SCANLINE_COUNT), step)
    columns = _sample_intensity([rgb.swapaxes(0, 1) for rgb in images], max(1, width // _SCANLINE_COUNT), step)
    is_dark = (rows < _DARK_THRESHOLD).sum((1, 2), np.int32) >= 0.95 * rows[0].size
    is_blank = _detect_blank(rows)
    is_corrupt = ~is_blank & (_compute_fill_fractions(images) >= _MIN_FILL_FRACTION)
    sharpness = np.minimum(_compute_sharpness(rows), _compute_sharpness(columns))
    masks: dict[QualityFlag, NDArray[np.bool_]] = {
        "blank": is_blank,
        "corrupt": is_corrupt,
        "dark": is_dark,
        "blurred": ~is_blank & ~is_corrupt & (sharpness < _MIN_SHARPNESS),
    }
    return [tuple(flag for flag, mask in masks.items() if mask[index]) for index in range(len(images))]


def _sample_intensity(images: Sequence[NDArray[np.uint8]], y_step: int, x_step: int) -> NDArray[np.float32]:
    """Return the largest channel on a grid of pixels, of shape (images, rows, columns)."""
    samples = [rgb[::y_step, ::x_step] for rgb in images]
    intensities = np.empty((len(samples), *samples[0].shape[:2]), np.uint8)
    for rgb, intensity in zip(samples, intensities, strict=True):
        np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2], out=intensity)
    return intensities.astype(np.float32)


def _compute_fill_fractions(images: Sequence[NDArray[np.uint8]]) -> NDArray[np.float64]:
    """Return the fraction of a grid of pixels that have a decoder's fill color, as does the next pixel of the grid."""
    height, width = images[0].shape[:2]
    samples = np.stack([rgb[:: max(1, height // 24), :: max(1, width // 32)] for rgb in images])
    channels = np.ascontiguousarray(np.moveaxis(samples, -1, 0))
    is_fill = np.abs(channels - _FILL_COLORS[:, :, None, None, None]).max(axis=1).min(axis=0) <= _FILL_TOLERANCE
    return np.asarray((is_fill[..., 1:] & is_fill[..., :-1]).sum((1, 2)) / is_fill[0].size)


def _detect_blank(scanlines: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return True for an image if the means of its 16-pixel segments differ by no more than noise explains.

    The brightest and darkest 2% of the segments are ignored, which allows for a timestamp overlay.
    """
    length = min(16, scanlines.shape[2])
    segments = scanlines[..., : scanlines.shape[2] // length * length].reshape(len(scanlines), -1, length)
    means = np.einsum("nij->ni", segments) / length
    variances = np.einsum("nij,nij->ni", segments, segments) / length - means**2
    standard_errors = np.sqrt(np.maximum(np.sort(variances)[:, means.shape[1] // 2], 0) / length)
    means, outlier_count = np.sort(means), means.shape[1] // 50
    return np.asarray(means[:, -1 - outlier_count] - means[:, outlier_count] <= _MAX_BLANK_RANGE + 5 * standard_errors)


def _compute_sharpness(scanlines: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each image's median of |d2 - d1| / (d4 - d2), where dN is a scanline's squared difference at lag N.

    Noise adds the same amount at every lag, so it cancels. The median ignores a timestamp overlay, which is always
    sharp. The absolute value keeps interlaced video, where d1 > d2, from being classified as blurred. Only scanlines
    with d4 > d2 count, and an image without any has an infinite sharpness.
    """
    d1, d2, d4 = (np.einsum("nij,nij->ni", *[scanlines[..., lag:] - scanlines[..., :-lag]] * 2) for lag in (1, 2, 4))
    ratios = np.divide(np.abs(d2 - d1), d4 - d2, out=np.full_like(d1, np.inf), where=d4 > d2)
    return np.asarray(np.sort(ratios)[np.arange(len(ratios)), (d4 > d2).sum(axis=1) // 2])
