"""Detects lost H.264 reference frames from gaps in `frame_num`, which FFmpeg conceals without reporting an error."""

import re
from collections.abc import Buffer, Iterator
from contextlib import suppress
from typing import NamedTuple

_NON_IDR_SLICE, _IDR_SLICE, _SPS, _PPS = 1, 5, 7, 8
_HIGH_PROFILES = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244})
_START_CODE_PATTERN = re.compile(rb"\x00\x00\x01")
_MAX_SLICE_HEADER_BYTES, _MAX_PARAMETER_SET_BYTES = 16, 1024


class _BitReader:
    """Reads the fields of a NAL unit's payload. Reading past its end raises ValueError."""

    def __init__(self, payload: memoryview) -> None:
        data = bytes(payload).replace(b"\0\0\3", b"\0\0")  # Remove the emulation prevention bytes.
        self._value, self._remaining_bits = int.from_bytes(data), 8 * len(data)

    def read_bits(self, bit_count: int) -> int:
        self._remaining_bits -= bit_count
        bits = self._value >> self._remaining_bits
        self._value &= (1 << self._remaining_bits) - 1
        return bits

    def read_unsigned(self) -> int:
        """Read an Exp-Golomb code."""
        return self.read_bits(2 * (self._remaining_bits - self._value.bit_length()) + 1) - 1

    def read_signed(self) -> int:
        code = self.read_unsigned()
        return (code + 1) // 2 if code % 2 else -code // 2


class _SequenceParameters(NamedTuple):
    frame_num_bits: int
    has_separate_color_planes: bool
    allows_gaps: bool


class H264GapDetector:
    def __init__(self, extradata: bytes | None) -> None:
        self._sequence_parameters: dict[int, _SequenceParameters] = {}
        self._sps_id_by_pps_id: dict[int, int] = {}
        self._previous_reference_number: int | None = None
        self.is_predicted = False  # True if the last packet holds a P or a B frame.
        self._length_bytes = 0  # The size of each NAL unit's length prefix, or 0 if start codes delimit them.
        if extradata and extradata[0] == 1 and len(extradata) > 6:
            self._read_avcc_record(memoryview(extradata))
        elif extradata:
            self.detect_gap(extradata)

    def detect_gap(self, packet: Buffer) -> bool:
        """Return True if a reference frame is missing before `packet`. Call it for each packet, in decode order."""
        with suppress(ValueError, KeyError):  # The decoder reports malformed headers and missing parameter sets.
            for unit in self._iter_nal_units(memoryview(packet)):
                if unit and unit[0] & 31 in (_NON_IDR_SLICE, _IDR_SLICE):
                    return self._read_slice_header(unit)
                self._read_parameter_set(unit)
        return False

    def _iter_nal_units(self, data: memoryview) -> Iterator[memoryview]:
        if not self._length_bytes:  # Only headers are read, so a unit's end is not needed.
            yield from (data[match.end() :] for match in _START_CODE_PATTERN.finditer(data))
            return
        offset = 0
        while (start := offset + self._length_bytes) < len(data):
            offset = start + int.from_bytes(data[offset:start])
            yield data[start:offset]

    def _read_avcc_record(self, record: memoryview) -> None:
        self._length_bytes, offset = (record[4] & 3) + 1, 5
        with suppress(ValueError, IndexError):
            for count_mask in (31, 255):  # The list of SPS, then the list of PPS.
                unit_count, offset = record[offset] & count_mask, offset + 1
                for _ in range(unit_count):
                    start, offset = offset + 2, offset + 2 + int.from_bytes(record[offset : offset + 2])
                    self._read_parameter_set(record[start:offset])

    def _read_parameter_set(self, unit: memoryview) -> None:
        if not unit or unit[0] & 31 not in (_SPS, _PPS):
            return
        reader = _BitReader(unit[1:_MAX_PARAMETER_SET_BYTES])
        if unit[0] & 31 == _SPS:
            profile, sps_id = reader.read_bits(24) >> 16, reader.read_unsigned()
            self._sequence_parameters[sps_id % 32] = _read_sequence_parameters(reader, profile)
        else:
            pps_id = reader.read_unsigned()
            self._sps_id_by_pps_id[pps_id % 256] = reader.read_unsigned()

    def _read_slice_header(self, unit: memoryview) -> bool:
        reader = _BitReader(unit[1:_MAX_SLICE_HEADER_BYTES])
        _first_macroblock, slice_type, pps_id = (reader.read_unsigned() for _ in range(3))
        self.is_predicted = slice_type % 5 < 2
        parameters = self._sequence_parameters[self._sps_id_by_pps_id[pps_id]]
        reader.read_bits(2 * parameters.has_separate_color_planes)
        number, modulus = reader.read_bits(parameters.frame_num_bits), 2**parameters.frame_num_bits
        previous_number, is_reference = self._previous_reference_number, bool(unit[0] >> 5)
        self._previous_reference_number = number if is_reference else (number - 1) % modulus
        if unit[0] & 31 == _IDR_SLICE or previous_number is None or parameters.allows_gaps:
            return False
        # The two fields of an interlaced frame have the same number.
        return bool((number - previous_number) % modulus > 1)


def _read_sequence_parameters(reader: _BitReader, profile: int) -> _SequenceParameters:
    """Parse an SPS from after its id to `gaps_in_frame_num_value_allowed_flag` (H.264, section 7.3.2.1.1)."""
    has_separate_color_planes = False
    if profile in _HIGH_PROFILES:
        is_444 = reader.read_unsigned() == 3
        has_separate_color_planes = is_444 and bool(reader.read_bits(1))
        _luma_depth, _chroma_depth, _bypass_flag = reader.read_unsigned(), reader.read_unsigned(), reader.read_bits(1)
        for list_index in range((12 if is_444 else 8) * reader.read_bits(1)):
            scale = 8
            for _ in range((16 if list_index < 6 else 64) * reader.read_bits(1)):
                if not (scale := (scale + reader.read_signed()) % 256):
                    break
    frame_num_bits, order_count_type = reader.read_unsigned() + 4, reader.read_unsigned()
    if frame_num_bits > 16:
        raise ValueError(f"frame_num has {frame_num_bits} bits")
    if order_count_type == 0:
        reader.read_unsigned()
    elif order_count_type == 1:
        _always_zero_flag, _offset, _field_offset = reader.read_bits(1), reader.read_signed(), reader.read_signed()
        for _ in range(reader.read_unsigned()):
            reader.read_signed()
    _max_reference_count = reader.read_unsigned()
    return _SequenceParameters(frame_num_bits, has_separate_color_planes, bool(reader.read_bits(1)))
