"""Padding, stitched tiles and blended fixed-size tiles."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headcount.inference.tiling import PADDING_VALUE, predict_tiled
from headcount.schemas.manifest import InputSpec, ModelConfig


def average_cells(pixels, stride):
    batch_size, height, width = pixels.shape
    return pixels.reshape(batch_size, height // stride, stride, width // stride, stride).mean((2, 4), np.float32)


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1, 3, 4, 8]), st.sampled_from([None, 48]))
def test_tiles_reproduce_a_local_function(height, width, stride, tile_size):
    spec = InputSpec(alignment=2 * stride, tile_size=tile_size, max_tile_size=40, context=5, channels=1)
    pixels = np.random.default_rng(0).integers(256, size=(2, height, width), dtype=np.uint8)

    def run_backend(tiles):
        assert all(side == (tile_size or side) and side % spec.alignment == 0 for side in tiles.shape[1:])
        return average_cells(tiles, stride)

    density = predict_tiled(run_backend, pixels, ModelConfig(architecture="test", stride=stride, input_spec=spec))
    padded = np.pad(pixels, [(0, 0), (0, -height % stride), (0, -width % stride)], constant_values=PADDING_VALUE)
    np.testing.assert_allclose(density, average_cells(padded, stride), rtol=1e-5)


def test_fixed_size_tiles_are_run_in_bounded_batches():
    config, batch_sizes = ModelConfig(architecture="test", stride=16, input_spec=InputSpec(tile_size=384)), []

    def run_backend(tiles):
        batch_sizes.append(len(tiles))
        return np.ones((len(tiles), 24, 24), np.float32)

    np.testing.assert_allclose(predict_tiled(run_backend, np.zeros((2, 1000, 1200, 3), np.uint8), config), 1)
    assert batch_sizes == [7, 7, 7, 3]
