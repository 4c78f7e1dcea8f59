"""Dense optical flow (Kroeger et al., 2016, "DIS") on the part of a frame that a set of points covers."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

_MARGIN = 56
# DIS builds fewer pyramid levels for a smaller image, and then loses displacements above 10 pixels.
_MIN_SHORT_SIDE, _MIN_LONG_SIDE = 128, 384


class DenseFlow:
    """Measures motion in a sequence of frames of one size. Each result is the next call's initial estimate."""

    def __init__(self) -> None:
        self._estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._estimator.setFinestScale(1)
        self._velocities_xy: NDArray[np.float32] | None = None

    def set_velocities(
        self, size_hw: tuple[int, ...], points_xy: NDArray[np.intp], velocities_xy: NDArray[np.float64]
    ) -> None:
        """Set each pixel's initial estimate to the velocity of the nearest of `points_xy`."""
        columns, rows = np.minimum(points_xy, np.array(size_hw[::-1]) - 1).T
        indices = np.full(size_hw, -1)
        indices[rows, columns] = np.arange(len(points_xy))
        nearest = ndimage.distance_transform_edt(indices < 0, return_distances=False, return_indices=True)
        self._velocities_xy = velocities_xy.astype(np.float32)[indices[tuple(nearest)]]

    def get_velocities(self, points_xy: NDArray[np.intp]) -> NDArray[np.float32]:
        assert self._velocities_xy is not None
        columns, rows = np.minimum(points_xy, np.array(self._velocities_xy.shape[1::-1]) - 1).T
        return np.asarray(self._velocities_xy[rows, columns], np.float32)

    def measure_motion(
        self, previous_gray: NDArray[np.uint8], gray: NDArray[np.uint8], interval: float, points_xy: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        """Return the displacement, over the last `interval` seconds, of the pixels of `gray` at `points_xy`."""
        if self._velocities_xy is None:
            self._velocities_xy = np.zeros((*gray.shape, 2), np.float32)
        points_xy = np.minimum(points_xy, np.array(gray.shape[::-1]) - 1)
        (left, top), (right, bottom) = (points_xy.min(axis=0) - _MARGIN).clip(0), points_xy.max(axis=0) + _MARGIN
        box = slice(top, bottom), slice(left, right)
        size_hw = np.array(gray[box].shape)
        min_size_hw = np.where(np.arange(2) == size_hw.argmax(), _MIN_LONG_SIDE, _MIN_SHORT_SIDE)
        padding_y, padding_x = (min_size_hw - size_hw).clip(0).tolist()
        source, target, initial_flow = (
            cv2.copyMakeBorder(array, 0, padding_y, 0, padding_x, cv2.BORDER_REPLICATE)
            for array in (gray[box], previous_gray[box], self._velocities_xy[box] * -interval)
        )
        flow = self._estimator.calc(source, target, initial_flow)[: size_hw[0], : size_hw[1]]
        self._velocities_xy[box] = flow / -interval
        return np.asarray(self.get_velocities(points_xy) * interval, np.float32)
