"""Detects lost MPEG-1 and MPEG-2 frames from gaps in `temporal_reference`, which FFmpeg does not check."""

import re
from fractions import Fraction
from typing import Any

_PICTURE_HEADER_PATTERN = re.compile(rb"\x00\x00\x01\x00(..)", re.DOTALL)
_I_FRAME, _B_FRAME = 1, 3
_MODULUS = 1024
_MAX_FRAME_PERIODS = 1.75  # A frame with a repeated field lasts 1.5.


class Mpeg2GapDetector:
    """A frame's number is its display index in its GOP. B frames are stored after the reference frame they precede."""

    def __init__(self, frame_rate: Fraction) -> None:
        self._frame_rate = frame_rate
        self._previous_dts: int | None = None
        self._reference_number = 0  # Of the last I or P frame.
        self._next_number: int | None = None  # Of the next frame to display, or None at the start of a GOP.

    def detect_gap(self, packet: Any) -> bool:
        """Return True if a frame is missing before the av.Packet `packet`. Call it for each one, in decode order."""
        previous_dts, self._previous_dts = self._previous_dts, packet.dts
        if not (header := _PICTURE_HEADER_PATTERN.search(packet)):
            return False
        number, frame_type = divmod(int.from_bytes(header[1]) >> 3, 8)
        if frame_type == _I_FRAME:
            has_gap = self._next_number not in (None, self._reference_number)
            self._reference_number, self._next_number = number, None
            return has_gap
        if frame_type == _B_FRAME:
            has_gap = self._next_number not in (None, number)
            self._next_number = (number + 1) % _MODULUS
            return has_gap
        # Every frame that is displayed before the previous reference frame must have been stored by now.
        has_gap = self._next_number not in (None, self._reference_number)
        self._next_number, self._reference_number = (self._reference_number + 1) % _MODULUS, number
        if has_gap or number == self._next_number or None in (previous_dts, packet.dts):
            return has_gap
        # The skipped numbers belong to the B frames that follow, unless the timestamps skip a frame too.
        return bool((packet.dts - previous_dts) * packet.time_base * self._frame_rate > _MAX_FRAME_PERIODS)
