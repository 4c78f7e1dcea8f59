import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.stats import norm

from headcount import HeadcountError, density_map
from headcount.density.maps import compute_head_sigmas
from headcount.schemas.kernel import KernelConfig

CLUSTER_XY = [(30, 50), (31, 50), (30, 52), (33, 51), (32, 49)]


@pytest.mark.parametrize("kernel", [{}, {"kernel": "fixed", "sigma": 15}])
@pytest.mark.parametrize("stride", [1, 4, 8])
@pytest.mark.parametrize(
    ("points_xy", "size_hw"),
    [
        ([], (64, 64)),
        ([(5, 5)], (64, 64)),
        ([(5, 5), (40, 9)], (64, 64)),
        ([(5, 5), (40, 9), (20, 60)], (64, 64)),
        ([(8, 8)] * 4, (64, 64)),
        ([(0, 0), (63, 0), (0, 63), (64, 64), (20, 20), (20, 20)], (64, 64)),
        (CLUSTER_XY, (67, 101)),
        ([(100.9, 3), (3, 66.9), (101, 67)], (67, 101)),
        ([(101, 67)] * 5, (67, 101)),
        ([(-2, 10), (103, 69)], (67, 101)),
        ([(0.5, 0.5)], (1, 1)),
    ],
)
def test_each_head_has_unit_mass(points_xy, size_hw, stride, kernel):
    density = density_map(points_xy, size_hw, stride=stride, **kernel)
    assert density.dtype == np.float32
    assert density.shape == (-(-size_hw[0] // stride), -(-size_hw[1] // stride))
    assert density.min() >= 0
    assert density.sum() == pytest.approx(len(points_xy), rel=1e-5)


@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 40), st.integers(2, 9), st.integers(0, 99))
def test_coarse_map_equals_block_sums_of_fine_map(height, width, head_count, stride, seed):
    points_xy = np.random.default_rng(seed).uniform(0, (width, height), (head_count, 2)).round(seed % 3)
    fine, coarse = (density_map(points_xy, (height, width), stride=cell_size) for cell_size in (1, stride))
    sums = np.add.reduceat(np.add.reduceat(fine, range(0, height, stride)), range(0, width, stride), axis=1)
    np.testing.assert_allclose(coarse, sums, atol=1e-5)
    assert coarse.sum() == pytest.approx(head_count, rel=1e-5)


def test_cell_equals_integral_of_gaussian_truncated_to_the_image():
    y_masses, x_masses = np.diff(norm.cdf([0, 4, 8, 10], 9, 3)), np.diff(norm.cdf(range(0, 41, 4), 2.5, 3))
    expected = np.outer(y_masses / y_masses.sum(), x_masses / x_masses.sum())
    np.testing.assert_allclose(density_map([(2.5, 9)], (10, 40), "fixed", 3), expected, atol=2e-5)


@pytest.mark.parametrize(("k", "beta", "sigma"), [(3, 0.3, 0.3 * 70 / 3), (1, 0.3, 3), (2, 1, 15), (50, 1, 70 / 3)])
def test_adaptive_sigma_is_beta_times_the_mean_distance_to_k_neighbors(k, beta, sigma):
    heads_xy = np.array([(0, 0), (10, 0), (0, 20), (40, 0)], dtype=float)
    assert compute_head_sigmas(heads_xy, (50, 50), KernelConfig(k=k, beta=beta))[0] == pytest.approx(sigma)


@given(st.integers(2, 300), st.integers(1, 6), st.integers(-2, 1), st.sampled_from([0, 300]))
def test_neighbor_search_matches_kd_tree(head_count, k, decimals, width):
    k = min(k, head_count - 1)
    heads_xy = np.random.default_rng(head_count).uniform(0, (width, 200), (head_count, 2)).round(decimals)
    expected = KDTree(heads_xy).query(heads_xy, k + 1)[0][:, 1:].mean(axis=1)
    np.testing.assert_allclose(compute_head_sigmas(heads_xy, (200, 300), KernelConfig(k=k, beta=1)), expected)


def test_perspective_sigma_is_a_fifth_of_a_meter():
    pixels_per_meter = np.tile(np.arange(64.0)[:, None], 80)
    density = density_map([(60, 25.5)], (64, 80), "perspective", perspective=pixels_per_meter)
    np.testing.assert_array_equal(density, density_map([(60, 25.5)], (64, 80), "fixed", 5))


def test_point_beyond_edge_tolerance_is_omitted():
    np.testing.assert_array_equal(density_map([*CLUSTER_XY, (104, 5)], (67, 101)), density_map(CLUSTER_XY, (67, 101)))


def test_mass_is_preserved_for_ten_thousand_heads():
    points_xy = np.random.default_rng(0).uniform(0, (4000, 3000), (10_000, 2))
    assert density_map(points_xy, (3000, 4000)).sum(dtype=float) == pytest.approx(10_000, rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"points_xy": [(1, 2, 3)]}, r"\(1, 3\)"),
        ({"points_xy": [(1, np.nan)]}, "NaN"),
        ({"points_xy": [(1, 2), (3,)]}, "numbers"),
        ({"size_hw": (0, 5)}, "size_hw"),
        ({"size_hw": (5, 5, 3)}, "size_hw"),
        ({"kernel": "adaptve"}, "adaptive"),
        ({"kernel": "fixed"}, "needs sigma"),
        ({"sigma": 4}, "applies only to the fixed kernel"),
        ({"kernel": "perspective"}, "requires a perspective map"),
        ({"stride": 0}, "stride"),
    ],
)
def test_invalid_argument_raises_with_the_cause(overrides, message_pattern):
    with pytest.raises(HeadcountError, match=message_pattern):
        density_map(**{"points_xy": [(1, 1)], "size_hw": (8, 8)} | overrides)
