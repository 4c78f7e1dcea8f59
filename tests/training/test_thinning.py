import numpy as np
import pytest

from headcount.training.crop_extractor import HEAD_FIELD_COUNT, Region
from headcount.training.thinning import thin_crowd

NEGATIVE_RGB = np.full((20, 30, 3), 90, np.uint8)


def create_region(spacing, size_hw):
    """Return a dark region with a grid of heads, each a white square."""
    points_yx = np.mgrid[10 : size_hw[0] - 5 : spacing, 10 : size_hw[1] - 5 : spacing].reshape(2, -1).T
    pixels = np.full((*size_hw, 3), 40, np.uint8)
    for y, x in points_yx:
        pixels[y - 2 : y + 2, x - 2 : x + 2] = 255
    heads = np.zeros((len(points_yx), HEAD_FIELD_COUNT))
    heads[:, :2] = points_yx[:, ::-1]
    return Region(pixels, heads, np.ones(np.floor_divide(size_hw, 4), np.float32))


@pytest.mark.parametrize("seed", range(8))
def test_exactly_the_visible_heads_keep_their_labels(seed):
    rng = np.random.default_rng(seed)
    region = create_region(int(rng.integers(12, 24)), tuple(4 * rng.integers(30, 110, 2)))
    thinned = thin_crowd(region, NEGATIVE_RGB, rng)
    x, y = region.heads[:, :2].astype(int).T
    np.testing.assert_array_equal(thinned.heads, region.heads[thinned.pixels[y, x, 0] > 200])
    assert 0 < len(thinned.heads) < len(region.heads)


@pytest.mark.parametrize("size_hw", [(4, 4), (40, 100), (256, 256)])
def test_isolated_people_are_kept(size_hw):
    region = create_region(60, size_hw)
    thinned = thin_crowd(region, NEGATIVE_RGB, np.random.default_rng(0))
    np.testing.assert_array_equal(thinned.heads, region.heads)
    np.testing.assert_array_equal(thinned.pixels, region.pixels)
