"""The "pyramid" resize policy: counting a large image at the scale that matches its head size.

Resolution alone does not determine that scale: an upscaled photo has the same people, and a large photo of a large
crowd has more. The image is counted downscaled, and then at twice the resolution while that finds more people. Each
block selects its own pyramid level, because one frame may contain both near and distant heads.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.inference.tiling import stack_images
from headcount.schemas.manifest import PYRAMID_BASE_PIXELS, ModelConfig

Density = NDArray[np.float32]
_BLOCK_SIZE = 256  # In pixels of the finer level.
# More pixels give more false positives, so a block takes its finer count only above ratio × coarser count + margin.
_ACCEPT_RATIO, _ACCEPT_MARGIN = 1.2, 1
_REFINE_RATIO, _REFINE_MARGIN = 1.3, 3  # Above this increase, a block is a candidate for the next finer level.
# Every image is counted at this downscale factor, because a distant crowd may be invisible at coarser levels.
_REQUIRED_DOWNSCALE_FACTOR = 2


class _Estimate(NamedTuple):
    density: Density
    downscale_factor: int
    is_candidate: NDArray[np.bool_]  # For each block, whether the next finer level may replace it.


def get_max_downscale_factor(config: ModelConfig, size_hw: tuple[int, ...]) -> int:
    """Return the downscale factor of the coarsest pyramid level, or 1 if the image is not resized."""
    is_single_scale = size_hw[0] * size_hw[1] <= config.input_spec.max_single_scale_pixels
    return 1 if is_single_scale else get_base_downscale_factor(config, size_hw)


def get_base_downscale_factor(config: ModelConfig, size_hw: tuple[int, ...]) -> int:
    """Return the power of two that brings the image within `PYRAMID_BASE_PIXELS`, or 1 under another policy."""
    factor = 1
    while config.resize_policy == "pyramid" and size_hw[0] * size_hw[1] > PYRAMID_BASE_PIXELS * factor**2:
        factor *= 2
    return factor


def predict_multiscale(
    predict_densities: Callable[[NDArray[np.uint8]], Density], images: Sequence[NDArray[np.uint8]], config: ModelConfig
) -> Density:
    """Return the density maps of `images`, which have one size, on their full-resolution cells.

    `predict_densities` is called once for each level, with the batch of images that need that level.
    """
    factor, block_cells = get_max_downscale_factor(config, images[0].shape), max(1, _BLOCK_SIZE // config.stride)
    pyramids = [_build_pyramid(pixels, factor) for pixels in images]
    estimates = [
        _Estimate(density, factor, np.ones(_sum_blocks(density, block_cells).shape, bool))
        for density in predict_densities(stack_images([pyramid[factor] for pyramid in pyramids]))
    ]
    while factor > 1 and (indices := [index for index, item in enumerate(estimates) if item.is_candidate.any()]):
        factor //= 2
        fine_densities = predict_densities(stack_images([pyramids[index][factor] for index in indices]))
        for index, fine_density in zip(indices, fine_densities, strict=True):
            estimates[index] = _refine_estimate(estimates[index], fine_density, block_cells)
    shape = tuple(-(-side // config.stride) for side in images[0].shape[:2])
    return np.stack([_upsample_density(item.density, item.downscale_factor, shape) for item in estimates])


def _build_pyramid(pixels: NDArray[np.uint8], max_factor: int) -> dict[int, NDArray[np.uint8]]:
    pyramid, image, factor = {1: pixels}, Image.fromarray(pixels), 1
    while factor < max_factor:
        image, factor = image.reduce(2), 2 * factor
        pyramid[factor] = np.asarray(image)
    return pyramid


def _refine_estimate(coarse: _Estimate, fine_density: Density, block_cells: int) -> _Estimate:
    density, factor = _upsample_density(coarse.density, 2, fine_density.shape), coarse.downscale_factor // 2
    coarse_counts, fine_counts = _sum_blocks(density, block_cells), _sum_blocks(fine_density, block_cells)
    is_candidate = _upsample_mask(coarse.is_candidate, 2, fine_counts.shape)
    is_accepted = is_candidate & (fine_counts > _ACCEPT_RATIO * coarse_counts + _ACCEPT_MARGIN)
    density = np.where(_upsample_mask(is_accepted, block_cells, fine_density.shape), fine_density, density)
    if factor <= _REQUIRED_DOWNSCALE_FACTOR:
        is_candidate &= fine_counts > _REFINE_RATIO * coarse_counts + _REFINE_MARGIN
    return _Estimate(density, factor, is_candidate)


def _sum_blocks(density: Density, block_cells: int) -> Density:
    row_starts, column_starts = (np.arange(0, side, block_cells) for side in density.shape)
    return np.add.reduceat(np.add.reduceat(density, column_starts, 1), row_starts, 0)


def _upsample_mask(mask: NDArray[np.bool_], factor: int, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    return mask.repeat(factor, 0).repeat(factor, 1)[: shape[0], : shape[1]]


def _upsample_density(density: Density, factor: int, shape: tuple[int, ...]) -> Density:
    """Upsample bilinearly by `factor`, crop to `shape`, and preserve the sum."""
    if factor == 1:
        return density
    box = (0, 0, shape[1] / factor, shape[0] / factor)
    upsampled = np.asarray(Image.fromarray(density).resize((shape[1], shape[0]), Image.Resampling.BILINEAR, box))
    return np.asarray(upsampled * np.float32(density.sum(dtype=np.float64) / (upsampled.sum(dtype=np.float64) or 1)))
