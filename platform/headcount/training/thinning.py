"""Thinning a crowd: replacing some of its people with pixels of a negative image.

Crowds in the public datasets have few gaps, so a network learns to count whatever lies between heads, such as the empty
seats of a hall.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from headcount.training.crop_extractor import Region

_NEIGHBOR_COUNT = 3
_MAX_SPACING = 48  # Pixels. The cell of a more isolated head would leave a whole body without a label.
_REMOVED_FRACTION_RANGE = (0.2, 0.75)
_CELL_SIZE = 2  # The resolution of the Voronoi diagram, in pixels.


def thin_crowd(region: Region, negative_rgb: NDArray[np.uint8], rng: np.random.Generator) -> Region:
    """Remove random heads that have near neighbors, and fill their Voronoi cells from `negative_rgb`."""
    points_xy = region.heads[:, :2]
    if len(points_xy) <= _NEIGHBOR_COUNT:
        return region
    tree = KDTree(points_xy)
    spacings = np.asarray(tree.query(points_xy, _NEIGHBOR_COUNT + 1)[0])[:, 1:].mean(axis=1)
    is_removed = (spacings < _MAX_SPACING) & (rng.random(len(points_xy)) < rng.uniform(*_REMOVED_FRACTION_RANGE))
    height, width = region.pixels.shape[:2]
    grid_yx = np.mgrid[_CELL_SIZE / 2 : height + 1 : _CELL_SIZE, _CELL_SIZE / 2 : width + 1 : _CELL_SIZE]
    distances, nearest = tree.query(grid_yx[::-1].transpose(1, 2, 0))
    is_covered = (is_removed[nearest] & (distances < spacings[nearest])).astype(np.float32)
    opacity = cv2.GaussianBlur(cv2.resize(is_covered, (width, height)), (0, 0), 1)
    pixels = cv2.blendLinear(_build_filler(region.pixels, negative_rgb, rng), region.pixels, opacity, 1 - opacity)
    return Region(np.asarray(pixels), region.heads[~is_removed], region.mask)


def _build_filler(
    pixels: NDArray[np.uint8], negative_rgb: NDArray[np.uint8], rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Shrink and tile `negative_rgb` to the size of `pixels`, and give it about their mean color."""
    height, width = pixels.shape[:2]
    side = int(rng.integers(96, 320))
    tile = cv2.resize(negative_rgb, (side, side), interpolation=cv2.INTER_AREA)
    filler = cv2.copyMakeBorder(tile, 0, height, 0, width, cv2.BORDER_REFLECT)[:height, :width]
    gains = np.divide(cv2.mean(pixels)[:3], np.add(cv2.mean(filler)[:3], 1)) * np.exp(rng.uniform(-0.6, 0.1))
    return np.asarray(cv2.transform(filler, np.diag(gains)))
