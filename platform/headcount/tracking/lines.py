"""Counting lines in image coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from headcount.schemas.cameras import CameraSettings
from headcount.schemas.crossings import Direction


@dataclass(frozen=True, eq=False)
class CountingLine:
    """The part of a line that is inside the frame, in pixels of the video."""

    name: str
    start_xy: NDArray[np.float64]
    tangent_xy: NDArray[np.float64]  # A unit vector.
    length: float

    @classmethod
    def from_points(cls, name: str, points_xy: ArrayLike) -> Self:
        start_xy, end_xy = np.asarray(points_xy, np.float64)
        length = float(np.hypot(*(end_xy - start_xy)))
        return cls(name, start_xy, (end_xy - start_xy) / length, length)

    @property
    def normal_xy(self) -> NDArray[np.float64]:
        """The unit vector of the direction "in"."""
        return np.array([-self.tangent_xy[1], self.tangent_xy[0]])

    @property
    def end_xy(self) -> NDArray[np.float64]:
        return self.start_xy + self.length * self.tangent_xy

    def project_points(self, points_xy: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each point's position along the line, and its signed distance, which is positive on the "in" side."""
        offsets_xy = np.asarray(points_xy, np.float64) - self.start_xy
        return offsets_xy @ self.tangent_xy, offsets_xy @ self.normal_xy


def build_lines(settings: CameraSettings, size_hw: tuple[int, int]) -> list[CountingLine]:
    """Scale the camera's lines from `frame_wh` to `size_hw`, and clip them to the frame."""
    assert settings.frame_wh is not None  # The schema requires it beside coordinates.
    scale_xy, frame = np.divide(size_hw[::-1], settings.frame_wh), shapely.box(0, 0, *settings.frame_wh)
    return [
        CountingLine.from_points(name, shapely.get_coordinates(shapely.LineString(line.line_xy) & frame) * scale_xy)
        for name, line in settings.lines.items()
    ]


def build_grid_xy(grid_hw: Sequence[int]) -> NDArray[np.intp]:
    """Return the column and the row of each element of a grid, of shape (rows, columns, 2)."""
    return np.moveaxis(np.indices(grid_hw)[::-1], 0, -1)


def get_direction(sign: float) -> Direction:
    return "in" if sign > 0 else "out"
