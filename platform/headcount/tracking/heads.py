"""Detecting heads as the peaks of a density map, and measuring their motion with block matching."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from headcount.tracking.band import Density
from headcount.tracking.lines import build_grid_xy

Points = NDArray[np.float64]

_SMOOTHING_SIGMA = 2.4  # This and the other distances are in pixels at scale 1.
_PEAK_RADIUS = 18.0  # A peak's mass is the density within this distance that is nearer to no other peak.
_MIN_PEAK_MASS = 0.08
_BLOCK_WH = (13, 25)
_BLOCK_OFFSET_Y = 7  # The block is centered below the head: the shoulders move with it, and the background does not.
_MIN_SEARCH_RADIUS = 6
_MAX_SPEED = 80  # Per second.
_DISPLACEMENT_PENALTY = 0.1  # Subtracted from the correlation at the search radius, so that a flat block stays still.


class Heads(NamedTuple):
    points_xy: Points  # In pixels of the video.
    masses: NDArray[np.float64]  # People in each peak: 2 if it merges two heads, and below 1 if the model is uncertain.


def detect_heads(density: Density, cell_size: int, scale: float) -> Heads:
    """Return the centroid and the mass of each peak of `density`, whose cells are `cell_size` pixels wide."""
    left, top, width, height = cv2.boundingRect((density > 0).astype(np.uint8))
    if not width:
        return Heads(np.empty((0, 2)), np.empty(0))
    density = density[top : top + height, left : left + width]
    sigma, radius = _SMOOTHING_SIGMA * scale / cell_size, _PEAK_RADIUS * scale / cell_size
    smoothed = cv2.GaussianBlur(density, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
    is_peak = smoothed >= cv2.dilate(smoothed, np.ones((3, 3), np.uint8))
    is_peak &= smoothed > _MIN_PEAK_MASS / (np.pi * radius**2)
    if not is_peak.any():
        return Heads(np.empty((0, 2)), np.empty(0))
    distances, label_map = cv2.distanceTransformWithLabels((~is_peak).astype(np.uint8), cv2.DIST_L2, 5)
    rows, columns = np.nonzero(distances <= radius)
    labels, weights = label_map[rows, columns].astype(np.intp), density[rows, columns].astype(np.float64)
    masses = np.bincount(labels, weights)
    is_kept = masses >= _MIN_PEAK_MASS
    # Squared weights keep the centroid at the peak when a neighbor's tail is in its region.
    weights = weights**2
    moments = np.column_stack([np.bincount(labels, weights * indices) for indices in (columns, rows)])
    centroids = moments[is_kept] / np.bincount(labels, weights)[is_kept, None]
    return Heads((centroids + np.array([left, top]) + 0.5) * cell_size, masses[is_kept])


def measure_displacements(
    source: NDArray[np.uint8], target: NDArray[np.uint8], points_xy: Points, interval: float, scale: float
) -> Points:
    """Return the motion of the heads at `points_xy` between two gray images that are `interval` seconds apart.

    Block matching follows a small person across a textured background further than gradient methods do.
    """
    radius = round(_MIN_SEARCH_RADIUS + _MAX_SPEED * interval)
    offsets_xy = build_grid_xy((2 * radius + 1,) * 2).reshape(-1, 2) - radius
    penalties = _DISPLACEMENT_PENALTY * (offsets_xy**2).sum(axis=1) / radius**2
    window_wh = (_BLOCK_WH[0] + 2 * radius, _BLOCK_WH[1] + 2 * radius)
    displacements_xy = np.zeros((len(points_xy), 2))
    for index, (x, y) in enumerate(points_xy.tolist()):
        center_xy = (round(x), round(y + _BLOCK_OFFSET_Y * scale))
        block = _extract_block(source, center_xy, _BLOCK_WH, scale)
        scores = cv2.matchTemplate(_extract_block(target, center_xy, window_wh, scale), block, cv2.TM_CCOEFF_NORMED)
        displacements_xy[index] = offsets_xy[(scores.ravel() - penalties).argmax()] * scale
    return displacements_xy


def measure_change(source: NDArray[np.uint8], target: NDArray[np.uint8], point_xy: Points, scale: float) -> float:
    """Return the mean absolute difference of two gray images in the block of the head at `point_xy`."""
    center_xy = (round(point_xy[0]), round(point_xy[1] + _BLOCK_OFFSET_Y * scale))
    source, target = (_extract_block(image, center_xy, _BLOCK_WH, scale) for image in (source, target))
    return float(cv2.absdiff(source, target).mean())


def _extract_block(
    image: NDArray[np.uint8], center_xy: tuple[int, int], size_wh: tuple[int, int], scale: float
) -> NDArray[np.uint8]:
    """Return the region of `scale` × `size_wh` around `center_xy`, resized to `size_wh`."""
    block = cv2.getRectSubPix(image, (round(size_wh[0] * scale), round(size_wh[1] * scale)), center_xy)
    return np.asarray(cv2.resize(block, size_wh, interpolation=cv2.INTER_AREA), np.uint8)
