"""Counting an image again at a larger scale if its heads are too small to separate, which makes a network overcount."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.inference.multiscale import Density
from headcount.inference.uncertainty import compute_unresolved_counts
from headcount.schemas.manifest import ModelConfig

# Bounds on the unresolved count, as a fraction of the count.
_MAX_RESOLVED_FRACTION = 0.4
_MAX_RESOLVABLE_FRACTION = 0.8  # Above this, the crowd is too dense for the larger scale to separate its heads.


def refine_by_upscaling(
    predict_densities: Callable[[NDArray[np.uint8]], Density],
    pixels: NDArray[np.uint8],
    density: Density,
    config: ModelConfig,
) -> Density:
    """Return the upscaled image's map on the cells of `density`, if only it separates the heads, or else `density`."""
    unresolved_count, count = compute_unresolved_counts(density, config.stride), float(density.sum())
    if not max(1, _MAX_RESOLVED_FRACTION * count) < unresolved_count < _MAX_RESOLVABLE_FRACTION * count:
        return density
    height, width = (round(side * config.input_spec.upscale_factor) for side in pixels.shape[:2])
    upscaled_pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))
    (fine_density,) = predict_densities(upscaled_pixels[None])
    if compute_unresolved_counts(fine_density, config.stride) >= _MAX_RESOLVED_FRACTION * fine_density.sum():
        return density
    row_count, column_count = density.shape
    resized = np.asarray(Image.fromarray(fine_density).resize((column_count, row_count), Image.Resampling.BILINEAR))
    return np.asarray(resized * np.float32(fine_density.sum(dtype=np.float64) / resized.sum(dtype=np.float64)))
