"""Photometric augmentation of uint8 RGB crops, and augmentation of negative images."""

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from headcount.inference.tiling import PADDING_VALUE
from headcount.training.recipe_tables import CropConfig

Pixels = NDArray[np.uint8]
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def apply_photometric_augmentation(pixels: Pixels, crops: CropConfig, rng: np.random.Generator) -> Pixels:
    """Jitter lighting and color, then apply blur, noise and JPEG compression, each with `degradation_probability`."""
    levels = np.arange(256.0)[:, None].repeat(3, axis=1)
    contrast = np.exp(rng.uniform(-1, 1) * crops.lighting_jitter)
    brightness = rng.uniform(-100, 100) * crops.lighting_jitter
    levels = ((levels - PADDING_VALUE) * contrast + PADDING_VALUE + brightness).clip(0, 255)
    color_matrix = np.eye(3)
    if rng.random() < crops.recolor_probability:
        levels = _remap_shadows(levels, rng)
        color_matrix = color_matrix[rng.permutation(3)] if rng.random() < 0.5 else color_matrix
    if jitter := crops.color_jitter:
        saturation = 0 if rng.random() < jitter / 2 else np.exp(rng.uniform(-2, 1.5) * jitter)
        color_matrix = saturation * color_matrix + (1 - saturation) * np.array(_LUMA_WEIGHTS)
        gains, gamma = np.exp(rng.uniform(-0.4, 0.4, 3) * jitter), np.exp(rng.uniform(-1.5, 1.5) * jitter)
        levels = 255 * gains * (levels / 255) ** gamma
    if jitter or crops.recolor_probability:
        pixels = np.asarray(cv2.transform(pixels, color_matrix))
    pixels = np.asarray(cv2.LUT(pixels, levels.round().clip(0, 255).astype(np.uint8)[None]))
    return _apply_degradation(pixels, crops.degradation_probability, rng)


def augment_negative_image(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Flip the image vertically, permute its channels and increase its contrast. No label can be invalidated."""
    pixels = pixels[:: rng.choice([-1, 1]), :, rng.permutation(3) if rng.random() < 0.5 else slice(None)]
    levels = (np.arange(256) - pixels.mean()) * np.exp(rng.uniform(0, 0.7)) + pixels.mean()
    return np.asarray(cv2.LUT(np.ascontiguousarray(pixels), levels.round().clip(0, 255).astype(np.uint8)))


def repeat_patch(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Shrink one patch of a negative image and repeat it in receding rows, like seats or stacked goods."""
    height, width = pixels.shape[:2]
    patch_height, patch_width = (max(1, int(side * rng.uniform(0.15, 1))) for side in (height, width))
    top, left = rng.integers(height - patch_height + 1), rng.integers(width - patch_width + 1)
    tile_size = np.exp(rng.uniform(np.log(10), np.log(90)))
    tile_xy = np.ceil(tile_size * rng.uniform(0.7, 1.4, 2)).astype(int).tolist()
    patch = pixels[top : top + patch_height, left : left + patch_width]
    tile = cv2.resize(patch, tile_xy, interpolation=cv2.INTER_AREA)
    homography = np.eye(3)  # From output pixels to the tiled plane.
    homography[:2, :2] += rng.normal(0, 0.15, (2, 2))
    homography[2, 1] = rng.uniform(0, 0.6) / height
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpPerspective(tile, homography, (width, height), flags=flags, borderMode=cv2.BORDER_WRAP))


def _remap_shadows(levels: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """Invert the levels or lighten the darkest ones, so that the network cannot rely on dark hair."""
    choice = rng.random()
    if choice < 0.25:
        return 255 - levels
    if choice < 0.8:
        black_levels = rng.uniform(60, 200) * np.exp(rng.normal(0, 0.15, 3))
        return np.asarray((levels + black_levels * (1 - levels / rng.uniform(60, 160)).clip(0)).clip(0, 255))
    return levels


def _apply_degradation(pixels: Pixels, probability: float, rng: np.random.Generator) -> Pixels:
    size_xy = pixels.shape[1::-1]
    if rng.random() < probability:
        reduced_xy = np.ceil(size_xy / rng.uniform(1, 2, 2)).astype(int).tolist()
        reduced = cv2.resize(pixels, reduced_xy, interpolation=cv2.INTER_LINEAR)
        pixels = np.asarray(cv2.resize(reduced, size_xy, interpolation=cv2.INTER_CUBIC))
    if rng.random() < probability:  # Uniform bytes are several times faster to generate than Gaussian floats.
        noise = np.frombuffer(rng.bytes(pixels.size), np.uint8).reshape(pixels.shape)
        gain = rng.uniform(0, 8) / 74  # 74 is the standard deviation of a uniform byte.
        pixels = np.asarray(cv2.addWeighted(pixels, 1, noise, gain, -127.5 * gain))
    if rng.random() < probability:
        pixels = simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(pixels, int(rng.integers(25, 90)), "RGB", "420"))
    return pixels
