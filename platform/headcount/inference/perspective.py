"""Counting a camera's frames in horizontal bands, each resized to the scale that a patch network expects."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.inference.multiscale import Density
from headcount.schemas.manifest import ModelConfig


def iter_bands(config: ModelConfig, height: int) -> Iterator[tuple[slice, float]]:
    """Yield each band's rows of cells, and the factor that resizes it to one tile's height. Bands overlap by half."""
    spec, stride = config.input_spec, config.stride
    assert config.perspective
    assert spec.tile_size
    assert spec.pixels_per_meter
    row_count, start = -(-height // stride), 0
    while True:
        scale = 1.0
        for _ in range(3):  # The scale is that of the band's center, which depends on the scale.
            center = min(start * stride + spec.tile_size / scale / 2, height)
            scale = spec.pixels_per_meter / (height * float(np.interp(center / height, (0, 1), config.perspective)))
        band_rows = max(2, round(spec.tile_size / scale / stride))
        stop = min(start + band_rows, row_count)
        yield slice(max(0, stop - band_rows), stop), spec.tile_size / (band_rows * stride)
        if stop == row_count:
            return
        start += band_rows // 2


def predict_with_perspective(
    predict_densities: Callable[[NDArray[np.uint8]], Density], pixels: NDArray[np.uint8], config: ModelConfig
) -> Density:
    """Return one image's density map, as the mean of its bands' maps."""
    stride = config.stride
    total = np.zeros([-(-side // stride) for side in pixels.shape[:2]], np.float32)
    band_counts = np.zeros((len(total), 1), np.float32)
    for rows, scale in iter_bands(config, len(pixels)):
        band = Image.fromarray(pixels[rows.start * stride : rows.stop * stride])
        resized = band.resize((max(1, round(band.width * scale)), max(1, round(band.height * scale))))
        (density,) = predict_densities(np.asarray(resized)[None])
        restored = np.asarray(Image.fromarray(density).resize(total[rows].shape[::-1], Image.Resampling.BILINEAR))
        total[rows] += restored * (density.sum() / (restored.sum() or 1))
        band_counts[rows] += 1
    return total / band_counts
