import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headcount.tracking.band import CELL_SIZE, BandDensity
from headcount.tracking.lines import CountingLine

FRACTIONS = st.floats(0, 1)


def sum_cells(rgb):
    starts = [np.arange(0, side, CELL_SIZE) for side in rgb.shape[:2]]
    return np.add.reduceat(np.add.reduceat(rgb[..., 0].astype(np.float32), starts[0], 0), starts[1], 1)


@given(st.integers(20, 500), st.integers(20, 500), FRACTIONS, FRACTIONS, st.integers(0, 2**16))
def test_crops_reproduce_the_whole_image_map_along_the_line(height, width, top_fraction, bottom_fraction, seed):
    line = CountingLine.from_points("door", [(top_fraction * width, 0), (bottom_fraction * width, height)])
    band, rng = BandDensity(sum_cells, CELL_SIZE, [line], (height, width), 1), np.random.default_rng(seed)
    rgb = rng.integers(0, 100, (height, width, 3), np.uint8)
    for _ in range(3):
        band.update_density(rgb, 40)
        expected = sum_cells(rgb)
        centers_xy = (np.stack(np.indices(expected.shape)[::-1], axis=-1) + 0.5) * CELL_SIZE
        positions, distances = line.project_points(centers_xy)
        is_near = (np.abs(distances) < 28) & (positions >= 0) & (positions <= line.length)
        np.testing.assert_array_equal(band.density[: len(expected), : expected.shape[1]][is_near], expected[is_near])
        assert not band.update_density(rgb, 40)
        top, left = rng.integers(0, [height, width]) // 8 * 8
        rgb[top : top + 24, left : left + 24] ^= 128
