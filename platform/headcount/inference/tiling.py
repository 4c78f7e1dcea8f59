"""Running a network on images of any size, through padding and tiles."""

import math
from collections.abc import Callable, Sequence
from itertools import batched, pairwise, product

import numpy as np
from numpy.typing import NDArray

from headcount.schemas.manifest import ModelConfig

# From (images, height, width) luma or (images, height, width, 3) RGB to (images, rows, columns) people.
Backend = Callable[[NDArray[np.uint8]], NDArray[np.float32]]
PADDING_VALUE = 115
_MAX_TILE_BATCH_PIXELS = 2**20


def stack_images(images: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Return a batch of the images, without a copy if there is one image."""
    return np.stack(images) if len(images) > 1 else images[0][None]


def predict_tiled(backend: Backend, pixels: NDArray[np.uint8], config: ModelConfig) -> NDArray[np.float32]:
    """Return density maps of ceil(height / stride) × ceil(width / stride) cells."""
    spec, size_hw = config.input_spec, pixels.shape[1:3]
    alignment = math.lcm(spec.alignment, config.stride) if spec.tile_size else spec.alignment
    paddings = [(0, max(side + -side % alignment, spec.tile_size or 0) - side) for side in size_hw]
    if any(after for _, after in paddings):
        pixels = np.pad(pixels, [(0, 0), *paddings, (0, 0)][: pixels.ndim], constant_values=PADDING_VALUE)
    if spec.tile_size:
        density = _blend_fixed_tiles(backend, pixels, spec.tile_size, spec.tile_step, alignment, config.stride)
    else:
        density = _stitch_tiles(backend, pixels, config)
    return density[:, : -(-size_hw[0] // config.stride), : -(-size_hw[1] // config.stride)]


def _stitch_tiles(backend: Backend, pixels: NDArray[np.uint8], config: ModelConfig) -> NDArray[np.float32]:
    """Run each tile with a margin of `context`, which gives a convolutional network the whole image's result."""
    spec, stride = config.input_spec, config.stride
    grid = math.lcm(spec.alignment, spec.tile_alignment, stride)
    margin = -(-spec.context // grid) * grid
    height, width = pixels.shape[1:3]
    density = np.empty((len(pixels), -(-height // stride), -(-width // stride)), np.float32)
    spans = (_split_axis(side, grid, spec.max_tile_size) for side in (height, width))
    for (top, bottom), (left, right) in product(*spans):
        y, x = max(top - margin, 0), max(left - margin, 0)
        tile = backend(pixels[:, y : bottom + margin, x : right + margin])
        interior = tile[:, (top - y) // stride : (bottom - y) // stride, (left - x) // stride : (right - x) // stride]
        density[:, top // stride : bottom // stride, left // stride : right // stride] = interior
    return density


def _split_axis(length: int, grid: int, max_tile_size: int) -> list[tuple[int, int]]:
    unit_count = -(-length // grid)
    tile_count = -(-unit_count // max(1, max_tile_size // grid))
    return list(pairwise(unit_count * index // tile_count * grid for index in range(tile_count + 1)))


def _blend_fixed_tiles(
    backend: Backend, pixels: NDArray[np.uint8], tile_size: int, tile_step: int | None, alignment: int, stride: int
) -> NDArray[np.float32]:
    """Cover the images with evenly spaced tiles, and blend overlaps with weights that fall toward a tile's border."""
    offsets = [_compute_tile_offsets(side, tile_size, tile_step or tile_size, alignment) for side in pixels.shape[1:3]]
    cell_count = tile_size // stride
    ramp = np.minimum(np.arange(cell_count), np.arange(cell_count)[::-1]).astype(np.float32) + 1
    window = np.outer(ramp, ramp)
    total, weight = np.zeros((2, len(pixels), pixels.shape[1] // stride, pixels.shape[2] // stride), np.float32)
    for batch in batched(product(range(len(pixels)), *offsets), max(1, _MAX_TILE_BATCH_PIXELS // tile_size**2)):  # noqa: B911
        tiles = np.stack([pixels[index, y : y + tile_size, x : x + tile_size] for index, y, x in batch])
        for (index, y, x), density in zip(batch, backend(tiles), strict=True):
            cells = index, slice(y // stride, y // stride + cell_count), slice(x // stride, x // stride + cell_count)
            total[cells] += density * window
            weight[cells] += window
    return np.asarray(total / weight)


def _compute_tile_offsets(length: int, tile_size: int, tile_step: int, alignment: int) -> list[int]:
    tile_count = -(-(length - tile_size) // tile_step) + 1
    denominator = max(tile_count - 1, 1) * alignment
    return [round(index * (length - tile_size) / denominator) * alignment for index in range(tile_count)]
