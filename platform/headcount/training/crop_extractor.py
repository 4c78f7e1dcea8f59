"""Geometric augmentation: resampling one region of an image, with its heads and its region of interest."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from headcount.inference.tiling import PADDING_VALUE
from headcount.training.crop_sampler import CropSource, compute_crop_origin, is_labelled
from headcount.training.recipe_tables import CropConfig

HEAD_FIELD_COUNT = 8  # x, y, sigma, weight, and the left, top, right and bottom of the head's region.
_TILT_STD_DEGREES = 8
_MIN_SIGMA = 0.5
_MIN_HEAD_WEIGHT = 1e-4


class Region(NamedTuple):
    pixels: NDArray[np.uint8]  # (height, width, 3)
    heads: NDArray[np.float64]  # (N, HEAD_FIELD_COUNT). The weight is the fraction of the head inside the region.
    mask: NDArray[np.float32]  # (height / stride, width / stride): the labelled fraction of each cell.


class Transform(NamedTuple):
    scale_xy: NDArray[np.float64]
    rotation: NDArray[np.float64]  # (2, 2), orthogonal. It includes any flip, and is applied after scaling.

    def get_output_size(self, size_hw: tuple[int, int]) -> tuple[float, float]:
        """Return the scaled image's (height, width), with the axes swapped after a quarter turn."""
        width, height = self.scale_xy * size_hw[::-1]
        return (height, width) if abs(self.rotation[0, 0]) > 0.7 else (width, height)


def sample_transform(crops: CropConfig, scale: float, rng: np.random.Generator) -> Transform:
    stretch = crops.max_stretch ** rng.uniform(-1, 1)
    degrees = 90 * int(rng.integers(1, 4)) if rng.random() < crops.rotation_probability else 0.0
    if rng.random() < crops.tilt_probability:
        degrees += rng.uniform(-45, 45) if degrees else rng.normal(0, _TILT_STD_DEGREES)
    cos, sin = round(math.cos(math.radians(degrees)), 12), round(math.sin(math.radians(degrees)), 12)
    sign = -1 if crops.flip and rng.random() < 0.5 else 1
    return Transform(np.array([scale * stretch, scale / stretch]), np.array([[sign * cos, -sin], [sign * sin, cos]]))


def extract_region(
    rgb: NDArray[np.uint8],
    roi: NDArray[np.uint8] | None,
    source: CropSource,
    transform: Transform,
    kind: str,
    size_hw: tuple[int, int],
    stride: int,
) -> Region:
    """Resample a region of `size_hw` output pixels. `roi` is 255 where the image is labelled, and 0 elsewhere."""
    size_xy, image_xy = np.array(size_hw[::-1]), np.array(rgb.shape[1::-1])
    # The axis-aligned box that contains the rotated region. cv2.resize antialiases it, which warpAffine cannot.
    unrotated_xy = np.abs(transform.rotation.T) @ size_xy
    box_xy = np.clip((unrotated_xy / transform.scale_xy).round(), 1, image_xy).astype(int)
    left, top = (round(compute_crop_origin(kind, source.position_xy[i], image_xy[i], box_xy[i])) for i in (0, 1))
    is_axis_aligned = bool((transform.rotation == 0).any())
    scaled_xy = (unrotated_xy if is_axis_aligned else box_xy * transform.scale_xy).round().clip(1).astype(int)
    offset_xy = size_xy / 2 - transform.rotation @ scaled_xy / 2
    # OpenCV puts pixel centers at integers, and heads_xy at half-integers.
    matrix = np.column_stack([transform.rotation, offset_xy + transform.rotation.sum(axis=1) / 2 - 0.5])

    def resample(image: NDArray[np.uint8], interpolation: int, border_value: int) -> NDArray[np.uint8]:
        box = image[top : top + box_xy[1], left : left + box_xy[0]]
        scaled = cv2.resize(box, scaled_xy.tolist(), interpolation=interpolation)
        flags = cv2.INTER_NEAREST if is_axis_aligned else cv2.INTER_LINEAR
        return np.asarray(cv2.warpAffine(scaled, matrix, size_xy.tolist(), flags=flags, borderValue=[border_value] * 3))

    pixels = resample(rgb, cv2.INTER_AREA if source.scale < 0.75 else cv2.INTER_CUBIC, PADDING_VALUE)
    mask = np.full((size_hw[0] // stride, size_hw[1] // stride), is_labelled(source.annotation), np.float32)
    if roi is not None:
        mask *= cv2.resize(resample(roi, cv2.INTER_LINEAR, 255), mask.shape[::-1], interpolation=cv2.INTER_AREA) / 255

    points_xy = (source.annotation.heads_xy - (left, top)) * (scaled_xy / box_xy) @ transform.rotation.T + offset_xy
    sigmas = np.maximum(source.annotation.sigmas.clip(*source.sigma_range) * source.scale, _MIN_SIGMA)[:, None]
    is_near = ((points_xy > -4 * sigmas) & (points_xy < size_xy + 4 * sigmas)).all(axis=1)
    points_xy, sigmas = points_xy[is_near], sigmas[is_near]
    # A head's Gaussian is normalized over its image, so a head at the image's border still has mass 1.
    image_mass = _integrate_gaussians(source.annotation.heads_xy[is_near], sigmas / source.scale, image_xy)
    weights = np.minimum(_integrate_gaussians(points_xy, sigmas, size_xy) / (image_mass + 1e-30), 1)
    heads = np.column_stack([points_xy, sigmas, weights, np.broadcast_to([0, 0, *size_xy], (len(weights), 4))])
    return Region(pixels, heads[weights > _MIN_HEAD_WEIGHT], mask)


def _integrate_gaussians(
    points_xy: NDArray[np.float64], sigmas: NDArray[np.float64], size_xy: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return each Gaussian's mass inside the box from (0, 0) to `size_xy`."""
    return np.asarray((ndtr((size_xy - points_xy) / sigmas) - ndtr(-points_xy / sigmas)).prod(axis=1))
