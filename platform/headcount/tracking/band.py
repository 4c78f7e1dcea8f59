"""The density map of the band around the lines, recomputed only where the image has changed."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from headcount.tracking.lines import CountingLine, build_grid_xy

CELL_SIZE = 4  # In pixels of the downscaled frame. Maps of another stride are resampled to it.
Density = NDArray[np.float32]
DensityFunction = Callable[[NDArray[np.uint8]], Density]
Box = tuple[slice, slice]  # Rows and columns.

_TILE_SIZE = 16
_TILE_CELLS = _TILE_SIZE // CELL_SIZE
_CROP_ALIGNMENT = 32
_MIN_CROP_SIZE = 128
_CONTEXT_SIZE = 16  # The minimum margin of a crop around the tiles that it updates.
_CROP_OVERHEAD_PIXELS = 5000  # The fixed cost of one inference call, as a pixel count.
_CHANGE_THRESHOLD = 10  # In gray levels, on a cell's mean.


class BandDensity:
    """Maintains `density`, in people per cell, for frames of `size_hw` that are downscaled by `downscale_factor`."""

    def __init__(
        self,
        predict_density: DensityFunction,
        stride: int,
        lines: Sequence[CountingLine],
        size_hw: tuple[int, int],
        downscale_factor: int,
    ) -> None:
        self._predict_density, self._stride, self.downscale_factor = predict_density, stride, downscale_factor
        self._size_hw = (max(1, size_hw[0] // downscale_factor), max(1, size_hw[1] // downscale_factor))
        self.cell_size = CELL_SIZE * downscale_factor  # In pixels of the video.
        tile_grid_hw = [-(-side // _TILE_SIZE) for side in self._size_hw]
        self._tile_distances = _compute_tile_distances(lines, tile_grid_hw, _TILE_SIZE * downscale_factor)
        self._is_valid = np.zeros(tile_grid_hw, bool)
        self.density: Density = np.zeros([side * _TILE_CELLS for side in tile_grid_hw], np.float32)
        self._reference = np.zeros(self.density.shape, np.uint8)  # Each cell's gray level at its last inference.
        self.is_duplicate = False  # Whether the last frame repeated the one before it, in the tiles that both covered.

    def downscale_image(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if self.downscale_factor == 1:
            return image
        image = image[: self._size_hw[0] * self.downscale_factor, : self._size_hw[1] * self.downscale_factor]
        return np.asarray(cv2.resize(image, self._size_hw[::-1], interpolation=cv2.INTER_AREA), np.uint8)

    def update_density(self, rgb: NDArray[np.uint8], half_width: float) -> bool:
        """Update `density` within `half_width` pixels of the video around each line. Return True if it changed."""
        rgb = self.downscale_image(rgb)
        gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        padding = [-side % _TILE_SIZE for side in gray.shape]
        padded = cv2.copyMakeBorder(gray, 0, padding[0], 0, padding[1], cv2.BORDER_REPLICATE)
        cell_means = cv2.resize(padded, self.density.shape[::-1], interpolation=cv2.INTER_AREA)
        is_cell_changed = cv2.absdiff(cell_means, self._reference) > _CHANGE_THRESHOLD
        is_changed = is_cell_changed.reshape(len(self._is_valid), _TILE_CELLS, -1, _TILE_CELLS).sum(axis=(1, 3)) >= 2
        is_in_band = self._tile_distances <= half_width
        self.is_duplicate = bool(self._is_valid.any() and not (is_changed & is_in_band & self._is_valid).any())
        # A head's density extends into the tiles next to those that changed.
        is_stale = is_in_band & (~self._is_valid | ndimage.binary_dilation(is_changed & is_in_band, np.ones((3, 3))))
        for tiles in _cover_tiles(is_stale):
            rows, columns = (_expand_to_crop(span, side) for span, side in zip(tiles, self._size_hw, strict=True))
            cells = _scale_box(tiles, _TILE_CELLS)
            top, left = cells[0].start - rows.start // CELL_SIZE, cells[1].start - columns.start // CELL_SIZE
            target = self.density[cells]
            source = self._predict_cells(rgb[rows, columns])[top : top + len(target), left : left + target.shape[1]]
            target[: source.shape[0], : source.shape[1]] = source
            self._reference[cells] = cell_means[cells]
        self._is_valid = is_in_band
        self.density *= is_in_band.repeat(_TILE_CELLS, 0).repeat(_TILE_CELLS, 1)
        return bool(is_stale.any())

    def _predict_cells(self, rgb: NDArray[np.uint8]) -> Density:
        density = self._predict_density(np.ascontiguousarray(rgb))
        if self._stride == CELL_SIZE:
            return density
        scale = self._stride / CELL_SIZE
        interpolation = cv2.INTER_LINEAR if scale > 1 else cv2.INTER_AREA
        return np.asarray(cv2.resize(density, None, fx=scale, fy=scale, interpolation=interpolation) / scale**2, "f4")


def _compute_tile_distances(
    lines: Sequence[CountingLine], grid_hw: Sequence[int], tile_size: int
) -> NDArray[np.float64]:
    """Return the distance from each tile's center to the nearest line."""
    centers_xy = (build_grid_xy(grid_hw) + 0.5) * tile_size
    distances = np.full(grid_hw, np.inf)
    for line in lines:
        positions, offsets = line.project_points(centers_xy)
        distances = np.minimum(distances, np.hypot(positions - positions.clip(0, line.length), offsets))
    return distances


def _cover_tiles(mask: NDArray[np.bool_], box: Box | None = None) -> Iterator[Box]:
    """Yield disjoint boxes that cover `mask` inside `box`. A box is bisected wherever that reduces the cost."""
    box = _shrink_box(mask, box or (slice(0, mask.shape[0]), slice(0, mask.shape[1])))
    if box is None:
        return
    window = mask[box]
    best_cost, best_halves = int(_estimate_cost(*window.shape)), None
    for axis in (0, 1):
        tiles = window if axis == 0 else window.T
        is_occupied = tiles.any(axis=1)
        indices = np.flatnonzero(is_occupied)
        starts, stops = tiles.argmax(axis=1)[indices], (tiles.shape[1] - tiles[:, ::-1].argmax(axis=1))[indices]
        if len(indices) < 2:
            continue
        prefix_widths = np.maximum.accumulate(stops) - np.minimum.accumulate(starts)
        suffix_widths = (np.maximum.accumulate(stops[::-1]) - np.minimum.accumulate(starts[::-1]))[::-1]
        costs = _estimate_cost(indices[:-1] + 1, prefix_widths[:-1])
        costs += _estimate_cost(len(tiles) - indices[1:], suffix_widths[1:])
        if costs.min() < best_cost:
            split, span = box[axis].start + int(indices[costs.argmin() + 1]), box[axis]
            spans = slice(span.start, split), slice(split, span.stop)
            best_cost, best_halves = (
                int(costs.min()),
                [(half, box[1]) if axis == 0 else (box[0], half) for half in spans],
            )
    if best_halves is None:
        yield box
    for half in best_halves or ():
        yield from _cover_tiles(mask, half)


def _shrink_box(mask: NDArray[np.bool_], box: Box) -> Box | None:
    """Return the bounding box of the true values of `mask` inside `box`, or None if there are none."""
    x, y, width, height = cv2.boundingRect(mask[box].astype(np.uint8))
    top, left = box[0].start + y, box[1].start + x
    return (slice(top, top + height), slice(left, left + width)) if width else None


def _get_crop_size[Count: (int, NDArray[np.intp])](tile_count: Count) -> NDArray[np.intp]:
    size = np.asarray(tile_count) * _TILE_SIZE + 2 * _CONTEXT_SIZE
    return np.asarray(np.maximum(size + -size % _CROP_ALIGNMENT, _MIN_CROP_SIZE))


def _estimate_cost[Count: (int, NDArray[np.intp])](row_count: Count, column_count: Count) -> NDArray[np.intp]:
    return _get_crop_size(row_count) * _get_crop_size(column_count) + _CROP_OVERHEAD_PIXELS


def _expand_to_crop(tiles: slice, image_size: int) -> slice:
    """Return the pixel range of the crop around the range `tiles`, shifted into the image."""
    size = int(_get_crop_size(tiles.stop - tiles.start))
    start = ((tiles.start + tiles.stop) * _TILE_SIZE - size) // 2
    start = max(0, min(start, image_size + -image_size % CELL_SIZE - size))
    return slice(start, min(start + size, image_size))


def _scale_box(box: Box, factor: int) -> Box:
    return slice(box[0].start * factor, box[0].stop * factor), slice(box[1].start * factor, box[1].stop * factor)
