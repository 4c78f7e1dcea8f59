"""Detects a frame that repeats an earlier one, even if a recorder has encoded the frozen image anew."""

import numpy as np
from numpy.typing import NDArray

from headcount.media.view_signature import crop_overlay_rows

_SAMPLED_ROW_COUNT = 120
# In intensity levels. In H.264, noise with σ = 1 gives a mean of 0.7 or more, and a moving person a high maximum.
_MAX_MEAN_DIFFERENCE, _MAX_PIXEL_DIFFERENCE = 0.35, 16


class RepeatDetector:
    def __init__(self) -> None:
        self.is_repeating = False
        self._reference: NDArray[np.int16] | None = None

    def add_frame(self, rgb: NDArray[np.uint8]) -> bool:
        """Return True if `rgb` repeats the last frame that was not itself a repeat, so that slow changes add up."""
        step = max(1, rgb.shape[0] // _SAMPLED_ROW_COUNT)
        pixels = crop_overlay_rows(rgb)[::step, ::step, 1].astype(np.int16)
        self.is_repeating = self._reference is not None and _are_similar(pixels, self._reference)
        if not self.is_repeating:
            self._reference = pixels
        return self.is_repeating


def _are_similar(first: NDArray[np.int16], second: NDArray[np.int16]) -> bool:
    if first.shape != second.shape:
        return False
    difference = np.abs(first - second)
    return bool(difference.mean() <= _MAX_MEAN_DIFFERENCE and difference.max() <= _MAX_PIXEL_DIFFERENCE)
