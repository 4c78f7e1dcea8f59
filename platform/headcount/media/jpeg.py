"""Detects missing data in a JPEG file.

libjpeg fills missing pixels with gray and only emits a warning, which Pillow discards. In strict mode it stops at its
first warning, so a camera's harmless deviation from the standard can mask a later data loss.
"""

import math
import re

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_DATA_LOSS_PATTERN = re.compile("premature end|bad huffman code|instead of rst", re.IGNORECASE)
_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xfe]")
_RESTART_MARKER_PATTERN = re.compile(rb"\xff([\xd0-\xd7])")
_SEQUENTIAL_FRAME_MARKERS = (0xC0, 0xC1)
_START_OF_SCAN, _RESTART_INTERVAL, _APP0 = 0xDA, 0xDD, 0xE0
_END_OF_IMAGE = b"\xff\xd9"
_MIN_ZERO_FILL_BYTES = 64


def decode_complete_jpeg(data: bytes) -> NDArray[np.uint8] | None:
    """Return RGB pixels, or None if `data` is complete but nonconforming. Raise ValueError if pixel data is missing."""
    if (rgb := _decode_strictly(data)) is not None:
        return rgb
    segments, scan = _split_header(data)
    frame = next((segment for segment in segments if segment[1] in _SEQUENTIAL_FRAME_MARKERS), None)
    if frame and scan:  # Some cameras write zeros for the scan's spectral selection, which a sequential JPEG ignores.
        segments[-1] = segments[-1][:-3] + b"\0\x3f\0"
    header = b"".join([data[:2], *segments])
    if _decode_strictly(header + scan) is None and scan:
        scan = scan.partition(_END_OF_IMAGE)[0]
        if frame and len(frame) > 9 and segments[-1][4:5] == frame[9:10]:  # One scan holds every component.
            _validate_restart_markers(frame, segments, scan)
        _validate_scan_end(header, scan)
    return None


def _decode_strictly(data: bytes) -> NDArray[np.uint8] | None:
    try:
        return np.asarray(simplejpeg.decode_jpeg(data, strict=True))
    except ValueError as error:
        if _DATA_LOSS_PATTERN.search(str(error)):
            raise
        return None


def _split_header(data: bytes) -> tuple[list[bytes], bytes]:
    """Return the segments up to the first scan header, without metadata or padding, and the data after them."""
    segments, offset = [], 2
    while marker := _MARKER_PATTERN.search(data, offset):
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0][1] < _APP0:
            segments.append(data[marker.start() : max(offset, marker.end())])
        if marker[0][1] == _START_OF_SCAN:
            return segments, data[offset:]
    return segments, b""


def _validate_restart_markers(frame: bytes, segments: list[bytes], scan: bytes) -> None:
    """Raise ValueError unless `scan` has every restart marker that the size in the `frame` header implies."""
    intervals = [int.from_bytes(segment[4:6]) for segment in segments if segment[1] == _RESTART_INTERVAL]
    if not intervals or not intervals[-1]:
        return
    height, width = int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9])
    sampling_factors = frame[11::3] if frame[9] > 1 else b"\x11"
    column_count = math.ceil(width / (8 * max(factor >> 4 for factor in sampling_factors)))
    row_count = math.ceil(height / (8 * max(factor & 15 for factor in sampling_factors)))
    expected_count = math.ceil(column_count * row_count / intervals[-1]) - 1
    if (marker_count := len(_RESTART_MARKER_PATTERN.findall(scan))) < expected_count:
        raise ValueError(f"it has {marker_count} of its {expected_count} restart markers")


def _validate_scan_end(header: bytes, scan: bytes) -> None:
    """Raise ValueError if the decoder reads past the end of `scan`, in which case appended bytes change the pixels."""
    if len(scan) - len(stripped_scan := scan.rstrip(b"\0")) >= _MIN_ZERO_FILL_BYTES:  # A preallocated buffer's rest.
        scan = stripped_scan + bytes(8)
    markers = [b"", *(bytes([0xFF, 0xD0 + index]) for index in range(8)), _END_OF_IMAGE]  # Every restart marker.
    try:
        first, second = (
            simplejpeg.decode_jpeg(header + scan + (padding * 256).join(markers), strict=False)
            for padding in (b"\x55", b"\x9a")
        )
    except ValueError:
        return  # Pillow decodes the file next, and reports the error if it is one.
    if not np.array_equal(first, second):
        raise ValueError("premature end of data segment")
