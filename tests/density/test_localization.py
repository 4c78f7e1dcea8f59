import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from headcount import density_map
from headcount.density.localization import localize_heads


@given(st.sets(st.tuples(st.integers(1, 9), st.integers(1, 6))), st.integers(1, 3))
def test_points_are_near_the_heads(grid_positions, copy_count):
    heads_xy = np.reshape(list(grid_positions) * copy_count, (-1, 2)) * 20.3
    points_xy = localize_heads(density_map(heads_xy, (141, 203), kernel="fixed", sigma=3), (141, 203))
    assert len(points_xy) == len(heads_xy)
    assert not grid_positions or KDTree(points_xy).query(heads_xy)[0].max() < 5


@pytest.mark.parametrize("stride", [1, 2, 4, 7, 8, 14, 16])
@pytest.mark.parametrize("is_stride_given", [True, False])
def test_positions_are_accurate_when_the_size_is_not_a_multiple_of_the_stride(stride, is_stride_given):
    size_hw, heads_xy = (337, 449), np.array([(60.3, 70.8), (390.6, 281.2), (230, 170.5)])
    density = density_map(heads_xy, size_hw, "fixed", max(2, 0.7 * stride), stride)
    points_xy = localize_heads(density, size_hw, stride if is_stride_given else None)
    assert len(points_xy) == 3
    assert KDTree(points_xy).query(heads_xy)[0].max() < 0.3


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 16), st.floats(0.1, 300), st.integers(0, 9))
def test_points_match_the_count_and_are_distinct_and_inside_the_image(height, width, stride, total, exponent):
    density = np.random.default_rng(exponent).random((-(-height // stride), -(-width // stride))) ** exponent
    density = (density * total / density.sum()).astype(np.float32)
    points_xy = localize_heads(density, (height, width), stride)
    assert points_xy.shape == (round(density.sum(dtype=float)), 2)
    assert len(np.unique(points_xy, axis=0)) == len(points_xy)
    assert ((points_xy >= 0) & (points_xy <= (width, height))).all()


def test_points_follow_the_mass_within_one_basin():
    points_xy = localize_heads(np.array([[9, 2, 1]], np.float32), (16, 48))
    assert np.bincount((points_xy[:, 0] // 16).astype(int)).tolist() == [9, 2, 1]


def test_negative_cells_reduce_the_count_and_get_no_points():
    density = np.zeros((8, 8), np.float32)
    density[1, 1], density[6, 6] = 3, -1
    assert (localize_heads(density, (32, 32)) // 4).tolist() == [[1, 1]] * 2
    assert localize_heads(-density, (32, 32)).shape == (0, 2)
