"""A 200-byte signature of a frame, from which health checks detect a frozen or moved camera.

It holds a hash of the pixels, and the dominant edge direction in each cell of a 16×12 grid. It holds no intensity or
color, so no image can be recovered from it.
"""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

_HASH_BYTES = 8
_GRID_HW = (12, 16)
_CELL_SIDE = 10  # In pixels of the downsampled frame.
_DIRECTION_COUNT, _STRENGTH_COUNT = 32, 8  # A cell's byte is direction * 8 + strength.
_OVERLAY_FRACTION = 0.12  # Of the height, at the top and the bottom, where a clock runs even on a frozen frame.
_NOISE_ENERGY = 4.0  # The squared gradient below which a cell's direction is mostly noise.


def compute_view_signature(rgb: NDArray[np.uint8]) -> bytes:
    pixel_hash = xxhash.xxh3_64_digest(np.ascontiguousarray(crop_overlay_rows(rgb)).data)
    (row_count, column_count), side = _GRID_HW, _CELL_SIDE
    step = max(1, rgb.shape[0] // (3 * row_count * side))
    green = Image.fromarray(np.ascontiguousarray(rgb[::step, ::step, 1]))
    size_wh = (column_count * side + 2, row_count * side + 2)
    pixels = np.asarray(green.resize(size_wh, Image.Resampling.BOX), np.float32)
    smoothed_x, smoothed_y = (
        pixels[:, :-2] + 2 * pixels[:, 1:-1] + pixels[:, 2:],
        pixels[:-2] + 2 * pixels[1:-1] + pixels[2:],
    )
    gradient = ((smoothed_y[:, 2:] - smoothed_y[:, :-2]) + 1j * (smoothed_x[2:] - smoothed_x[:-2])) / 4
    # Squaring doubles the angle, so that an edge keeps its direction when infrared light inverts its contrast.
    squared = gradient * gradient
    normalized = squared / (np.abs(squared) + 4 * _NOISE_ENERGY)
    cells = normalized.reshape(row_count, side, column_count, side).mean(axis=(1, 3))
    direction = np.rint(np.angle(cells) / (2 * np.pi) * _DIRECTION_COUNT).astype(np.int64) % _DIRECTION_COUNT
    strength = np.rint(np.sqrt(np.abs(cells)) * (_STRENGTH_COUNT - 1)).astype(np.int64)
    return pixel_hash + bytes((direction * _STRENGTH_COUNT + strength).astype(np.uint8))


def crop_overlay_rows(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    margin = int(rgb.shape[0] * _OVERLAY_FRACTION)
    return rgb[margin : rgb.shape[0] - margin]


def get_pixel_hash(signature: bytes) -> bytes:
    """Return the part of `signature` that is equal only for frames that are identical, apart from a clock overlay."""
    return signature[:_HASH_BYTES]


def compute_view_similarities(signatures: Sequence[bytes]) -> NDArray[np.float32]:
    """Return the correlation of each pair's edge directions: near 1 for one view, near 0 for unrelated views."""
    cells = np.stack([np.frombuffer(signature, np.uint8, offset=_HASH_BYTES) for signature in signatures])
    direction, strength = np.divmod(cells, _STRENGTH_COUNT)
    vectors = (strength * np.exp(2j * np.pi * direction / _DIRECTION_COUNT)).astype(np.complex64)
    vectors -= vectors.mean(axis=1, keepdims=True)  # Most scenes have many horizontal and vertical edges.
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
    return np.asarray((vectors @ vectors.conj().T).real, np.float32)
