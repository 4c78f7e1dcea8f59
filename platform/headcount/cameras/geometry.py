"""A camera's zones and ignored regions: their floor areas, and their exact overlap with a density map's cells."""

import math
from functools import partial
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from headcount.errors import ImageError, SettingsError
from headcount.schemas.cameras import CameraGeometry, GroundPlane, Point, Polygon


class ZoneGeometry:
    def __init__(self, settings: CameraGeometry, frame_wh: tuple[int, int]) -> None:
        self._frame_wh, self._frame = frame_wh, shapely.box(0, 0, *frame_wh)
        ignored_shapes = [
            self._build_shape(polygon, f"ignore_xy.{index}") for index, polygon in enumerate(settings.ignore_xy)
        ]
        self._counted_region = self._frame.difference(shapely.union_all(ignored_shapes)) if ignored_shapes else None
        if self._counted_region is not None and self._counted_region.is_empty:
            raise SettingsError("ignore_xy covers the whole frame")
        self._zone_shapes: dict[str, shapely.Geometry] = {}
        self._cell_grid: _CellGrid | None = None  # Of the last frame, since a camera's frames have one size.
        self.areas_m2: dict[str, float | None] = {}
        for name, zone in settings.zones.items():
            shape = self._build_shape(zone.polygon_xy, f"the zone {name!r}")
            if self._counted_region is not None:
                shape = shape.intersection(self._counted_region)
            if not shape.area:
                raise SettingsError(f"ignore_xy covers all of the zone {name!r}")
            area_m2 = zone.area_m2
            if area_m2 is None and (ground := settings.ground):
                if not (plane_area_m2 := compute_plane_area(shape, ground)):
                    raise SettingsError(f"the zone {name!r} reaches the floor's horizon; draw it lower, or set area_m2")
                area_m2 = ground.head_plane_scale and plane_area_m2 * ground.head_plane_scale**2
            self._zone_shapes[name], self.areas_m2[name] = shape, area_m2
        for name, line in settings.lines.items():
            self._validate_position(shapely.LineString(line.line_xy), f"the line {name!r}")

    def validate_image_size(self, size_hw: tuple[int, int]) -> None:
        """Raise ImageError unless `size_hw` has the aspect ratio of `frame_wh`, within 1%."""
        (height, width), (frame_width, frame_height) = size_hw, self._frame_wh
        if not math.isclose(width / height, frame_width / frame_height, rel_tol=0.01):
            raise ImageError(
                f"the image is {width}×{height}, but its camera's zones are drawn on {frame_width}×{frame_height}"
            )

    def split_density(
        self, density: NDArray[np.float32], size_hw: tuple[int, int], stride: int
    ) -> tuple[NDArray[np.float32], dict[str, float]]:
        """Return `density` with the ignored regions masked out, and the count of each zone.

        A cell that a polygon covers partially contributes in proportion to the covered area.
        """
        self.validate_image_size(size_hw)
        grid = self._cell_grid  # Read once, because another thread may replace it.
        if grid is None or (grid.size_hw, grid.stride) != (size_hw, stride):
            grid = self._cell_grid = self._build_cell_grid(size_hw, stride, density.shape)
        # The last row and column extend past the image. Normalize their values to the area of a full cell.
        normalized = density.copy()
        normalized[-1] *= stride / (size_hw[0] % stride or stride)
        normalized[:, -1] *= stride / (size_hw[1] % stride or stride)
        row_cumsum = normalized.cumsum(axis=1, dtype=np.float64)
        zone_counts = {
            name: boundary.integrate_density(normalized, row_cumsum) for name, boundary in grid.zones.items()
        }
        if grid.counted_region is not None:
            density = normalized * grid.counted_region.compute_coverage(density.shape)
        return density, zone_counts

    def _build_cell_grid(self, size_hw: tuple[int, int], stride: int, grid_hw: tuple[int, ...]) -> _CellGrid:
        scale_xy = (size_hw[1] / self._frame_wh[0] / stride, size_hw[0] / self._frame_wh[1] / stride)
        split_boundary = partial(_BoundarySegments.from_shape, scale_xy=scale_xy, grid_hw=grid_hw)
        zones = {name: split_boundary(shape) for name, shape in self._zone_shapes.items()}
        region = None if self._counted_region is None else split_boundary(self._counted_region)
        return _CellGrid(size_hw, stride, zones, region)

    def _build_shape(self, points_xy: Polygon, description: str) -> shapely.Geometry:
        """Validate a polygon and clip it to the frame. `description` identifies it in error messages."""
        if not (polygon := shapely.Polygon(points_xy)).is_valid:
            raise SettingsError(f"{description} is self-intersecting or has no area; list its vertices in order")
        self._validate_position(polygon, description)
        return polygon.intersection(self._frame)

    def _validate_position(self, shape: shapely.Geometry, description: str) -> None:
        frame = f"the {self._frame_wh[0]}×{self._frame_wh[1]} frame"
        visible_part = shape.intersection(self._frame)
        if not (visible_part.area if shape.area else visible_part.length):
            raise SettingsError(f"{description} is outside {frame}; its points must be in pixels of frame_wh")
        if max(shape.bounds) <= 1:
            raise SettingsError(f"{description} covers at most one pixel of {frame}; its points must be in pixels")


class _BoundarySegments(NamedTuple):
    """A shape's edges, split at cell borders, for integration by Green's theorem in time linear in the perimeter.

    Each segment contributes the signed area between itself and the left border of the grid.
    """

    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    delta_y: NDArray[np.float64]  # Signed, in cells.
    offset_x: NDArray[np.float64]  # From the left border of the cell to the segment's midpoint.

    @classmethod
    def from_shape(cls, shape: shapely.Geometry, scale_xy: tuple[float, float], grid_hw: tuple[int, ...]) -> Self:
        """Split the boundary of `shape`, whose coordinates `scale_xy` converts to cells."""
        rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(shape)))
        points, ring_indices = shapely.get_coordinates(rings, return_index=True)
        points, is_edge = points * scale_xy, ring_indices[1:] == ring_indices[:-1]
        edge_starts, edge_vectors = points[:-1][is_edge], np.diff(points, axis=0)[is_edge]
        # The boundary is parameterized by t = edge index + fraction along that edge.
        split_parameters = [np.arange(len(edge_starts) + 1, dtype=np.float64)]
        for start, delta in zip(edge_starts.T, edge_vectors.T, strict=True):  # Once for x, and once for y.
            first_gridline = np.floor(np.minimum(start, start + delta)) + 1
            crossing_counts = (np.ceil(np.maximum(start, start + delta)) - first_gridline).clip(0).astype(np.int64)
            edge_indices = np.repeat(np.arange(len(start)), crossing_counts)
            first_crossings = np.repeat(crossing_counts.cumsum() - crossing_counts, crossing_counts)
            gridlines = first_gridline[edge_indices] + np.arange(len(edge_indices)) - first_crossings
            split_parameters.append(edge_indices + (gridlines - start[edge_indices]) / delta[edge_indices])
        parameters = np.sort(np.concatenate(split_parameters))
        midpoints = (parameters[1:] + parameters[:-1]) / 2
        edge_indices = midpoints.astype(np.int64).clip(max=len(edge_starts) - 1)
        x, y = (edge_starts[edge_indices] + edge_vectors[edge_indices] * (midpoints - edge_indices)[:, None]).T
        rows, columns = y.astype(np.int64).clip(0, grid_hw[0] - 1), x.astype(np.int64).clip(0, grid_hw[1] - 1)
        return cls(rows, columns, np.diff(parameters) * edge_vectors[edge_indices, 1], x - columns)

    def integrate_density(self, density: NDArray[np.float32], row_cumsum: NDArray[np.float64]) -> float:
        """Integrate `density` over the shape. `row_cumsum` is its cumulative sum along each row."""
        cells = self.rows, self.columns
        return max(0.0, float(self.delta_y @ (row_cumsum[cells] - density[cells] * (1 - self.offset_x))))

    def compute_coverage(self, grid_hw: tuple[int, ...]) -> NDArray[np.float32]:
        """Return the fraction of each cell that the shape covers."""
        differences = np.zeros((grid_hw[0], grid_hw[1] + 1))  # Between horizontally adjacent cells.
        np.add.at(differences, (self.rows, self.columns), self.delta_y * (self.offset_x - 1))
        np.add.at(differences, (self.rows, self.columns + 1), -self.delta_y * self.offset_x)
        return differences.cumsum(axis=1)[:, :-1].round(7).clip(0, 1).astype(np.float32)


class _CellGrid(NamedTuple):
    """A camera's boundaries on the cells of one image size."""

    size_hw: tuple[int, int]
    stride: int
    zones: dict[str, _BoundarySegments]
    counted_region: _BoundarySegments | None


def compute_plane_area(shape: shapely.Geometry, ground: GroundPlane) -> float | None:
    """Return the area of `shape` on the plane of `ground`, in square meters, or None if it reaches the horizon."""
    basis_to_floor = _compute_basis_transform(ground.meters_xy, "metres_xy")
    homography = basis_to_floor @ np.linalg.inv(_compute_basis_transform(ground.image_xy, "image_xy"))
    if (_to_homogeneous(ground.image_xy) @ homography[2] <= 0).any():
        raise SettingsError("ground: image_xy and metres_xy must list the four points in the same order")
    if (_to_homogeneous(shapely.get_coordinates(shape)) @ homography[2] <= 1e-9).any():
        return None

    def project_points(points_xy: NDArray[np.float64]) -> NDArray[np.float64]:
        projected = _to_homogeneous(points_xy) @ homography.T
        return np.asarray(projected[:, :2] / projected[:, 2:])

    return float(shapely.transform(shape, project_points).area)


def _to_homogeneous(points_xy: ArrayLike) -> NDArray[np.float64]:
    return np.pad(np.asarray(points_xy, np.float64), ((0, 0), (0, 1)), constant_values=1)


def _compute_basis_transform(points_xy: tuple[Point, ...], key: str) -> NDArray[np.float64]:
    """Return the homography that maps the standard projective basis to the four `points_xy`."""
    hull_area = shapely.MultiPoint(points_xy).convex_hull.area
    if any(shapely.Polygon(triangle).area <= 1e-4 * hull_area for triangle in combinations(points_xy, 3)):
        raise SettingsError(f"ground: three of the points in {key} are collinear")
    points = _to_homogeneous(points_xy).T
    return np.asarray(points[:, :3] * np.linalg.solve(points[:, :3], points[:, 3]))
