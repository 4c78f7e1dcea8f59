"""Detects a camera that repeats one frame."""

import zlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.media.image_decoder import DecodedImage

_MAX_SERIES_COUNT = 256
_SAMPLED_SIDE = 640  # The subsampled frame's longer side is at most this.
_BLOCK_SIDE = 8
_MAX_BLOCK_DIFFERENCE = 2  # Intensity levels. Compressing a frame again changes a block's mean by less.
_OVERLAY_FRACTION = 0.12  # Of the height, at the top and at the bottom, where a recorder draws its clock.
_MAX_OVERLAY_BLOCK_FRACTION = 0.01
_MIN_CROWD_COUNT = 5


class _Signature(NamedTuple):
    checksum: int
    block_means: NDArray[np.int16]


class DuplicateDetector:
    """Compares each frame with the previous frame of its series."""

    def __init__(self) -> None:
        self._previous_by_series: dict[Hashable, _Signature] = {}

    def is_duplicate(self, series_key: Hashable, image: DecodedImage, count: float = 0) -> bool:
        """Return True if `image`, which has `count` people, repeats the previous frame with the same `series_key`.

        A frozen frame that was compressed again, or that has a running clock drawn on it, differs slightly. So does an
        empty scene, which is why such a frame is a duplicate only if it shows a crowd.
        """
        step = -(-max(image.size_hw) // _SAMPLED_SIDE)
        green = np.ascontiguousarray(image.rgb[::step, ::step, 1])
        current = _Signature(zlib.crc32(green), np.asarray(Image.fromarray(green).reduce(_BLOCK_SIDE), np.int16))
        previous = self._previous_by_series.pop(series_key, None)
        self._previous_by_series[series_key] = current
        if len(self._previous_by_series) > _MAX_SERIES_COUNT:
            del self._previous_by_series[next(iter(self._previous_by_series))]
        if previous is None or previous.block_means.shape != current.block_means.shape:
            return False
        if previous.checksum == current.checksum:
            return True
        is_changed = np.abs(current.block_means - previous.block_means) > _MAX_BLOCK_DIFFERENCE
        margin = round(len(is_changed) * _OVERLAY_FRACTION)
        is_scene_changed = is_changed[margin : len(is_changed) - margin].any()
        return bool(
            count >= _MIN_CROWD_COUNT and not is_scene_changed and is_changed.mean() <= _MAX_OVERLAY_BLOCK_FRACTION
        )
