"""Converts 16-bit samples to 8 bits. Industrial and thermal cameras store 10, 12 or 14 bits in 16, unscaled."""

import numpy as np
from numpy.typing import NDArray

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)


def convert_to_8_bits(samples: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """Scale `samples` by the smallest sensor bit depth that holds their maximum.

    Values that were scaled up to 16 bits have low bits that are zero or repeat the high bits. Those keep the full
    range, so a dark frame stays dark.
    """
    bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if int(samples.max()) < 2**depth)
    if bit_depth < 16 and not ((samples % 257).any() and (samples & 3).any()):
        bit_depth = 16
    return (samples >> (bit_depth - 8)).astype(np.uint8)
