"""Predicting density maps with a backend, under a model's resize policy."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headcount.inference.multiscale import get_max_downscale_factor, predict_multiscale
from headcount.inference.perspective import predict_with_perspective
from headcount.inference.tiling import Backend, predict_tiled, stack_images
from headcount.inference.upscaling import refine_by_upscaling
from headcount.media.image_decoder import DecodedImage, ImageSource
from headcount.media.roi import Mask, compute_cell_coverage, load_mask
from headcount.schemas.manifest import ModelConfig

RoiInput = ImageSource | Mask | None


def predict_density_maps(
    backend: Backend, config: ModelConfig, images: Sequence[DecodedImage], roi: RoiInput
) -> NDArray[np.float32]:
    """Return people per cell, of shape (images, rows, columns), for images of one size."""
    coverage = None if roi is None else compute_cell_coverage(load_mask(roi), images[0].size_hw, config.stride)
    predict = partial(predict_tiled, backend, config=config)
    arrays = [image.get_pixels(config.input_spec.channels) for image in images]
    if config.perspective:
        density = np.stack([predict_with_perspective(predict, pixels, config) for pixels in arrays])
    elif get_max_downscale_factor(config, images[0].size_hw) > 1:
        density = predict_multiscale(predict, arrays, config)
    else:
        density = predict(stack_images(arrays))
        if config.input_spec.upscale_factor > 1:
            pairs = zip(arrays, density, strict=True)
            density = np.stack([refine_by_upscaling(predict, pixels, item, config) for pixels, item in pairs])
    return density if coverage is None else density * coverage
