"""Validating the element tree of a version 5 to 7 MATLAB file.

SciPy trusts the type tags and the dimensions in a file. A corrupt tag crashes the process with a segmentation fault,
and corrupt dimensions allocate without limit.
"""

import math
import struct
import zlib
from collections.abc import Iterator

_HEADER_BYTES = 128
_MAX_DECOMPRESSED_BYTES = 2**29
_MATRIX, _COMPRESSED = 14, 15
_DATA_TYPES = frozenset({1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18})
_CELL_CLASS, _STRUCT_CLASS, _OBJECT_CLASS, _SPARSE_CLASS, _FUNCTION_CLASS, _OPAQUE_CLASS = 1, 2, 3, 5, 16, 17
_COMPLEX_FLAG = 0x800


def validate_structure(data: bytes) -> None:
    """Raise `ValueError`, `struct.error` or `zlib.error` unless each variable is a well-formed matrix."""
    if 0 in data[:4]:  # Version 4, which SciPy parses in Python.
        return
    byte_order = "<" if data[126:_HEADER_BYTES] == b"IM" else ">"
    for data_type, content in _iter_elements(memoryview(data)[_HEADER_BYTES:], byte_order):
        if data_type == _COMPRESSED:
            decompressed = memoryview(zlib.decompressobj().decompress(content, _MAX_DECOMPRESSED_BYTES))
            data_type, content = next(_iter_elements(decompressed, byte_order), (0, content))
        if data_type != _MATRIX:
            raise ValueError(f"expected a matrix, not the data type {data_type}")
        _validate_matrix(content, byte_order)


def _iter_elements(data: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the data type and the content of each element."""
    while data:
        data_type, size = struct.unpack_from(f"{byte_order}II", data)
        start = 8
        if data_type >> 16:  # A small element packs its size and content into the tag.
            data_type, size, start = data_type & 0xFFFF, data_type >> 16, 4
        if start + size > (len(data) if start == 8 else 8):
            raise ValueError("an element is truncated")
        yield data_type, data[start : start + size]
        data = data[start + size if data_type == _COMPRESSED else (start + size + 7) // 8 * 8 :]


def _validate_matrix(content: memoryview, byte_order: str) -> None:
    if not content:
        return
    elements = list(_iter_elements(content, byte_order))
    data_types = [data_type for data_type, _ in elements]
    flags, _ = struct.unpack(f"{byte_order}II", elements[0][1])
    array_class, is_complex = flags & 0xFF, bool(flags & _COMPLEX_FLAG)
    # The elements that precede the nested matrices: the flags, the dimensions, the name, and those of the class.
    header_counts = {_CELL_CLASS: 3, _STRUCT_CLASS: 5, _OBJECT_CLASS: 6, _FUNCTION_CLASS: 3, _OPAQUE_CLASS: 4}
    header_count = header_counts.get(array_class, (6 if array_class == _SPARSE_CLASS else 4) + is_complex)
    if len(elements) < header_count or not _DATA_TYPES.issuperset(data_types[:header_count]):
        raise ValueError("a matrix has an invalid header")
    nested_count = int(array_class in (_FUNCTION_CLASS, _OPAQUE_CLASS))
    if array_class != _OPAQUE_CLASS:
        item_count = math.prod(size for (size,) in struct.iter_unpack(f"{byte_order}I", elements[1][1]))
        if array_class != _SPARSE_CLASS and item_count > len(content):
            raise ValueError(f"a matrix of {len(content):,} bytes declares {item_count:,} items")
        if array_class == _CELL_CLASS:
            nested_count = item_count
        elif array_class in (_STRUCT_CLASS, _OBJECT_CLASS):
            (name_length,) = struct.unpack(f"{byte_order}I", elements[header_count - 2][1])
            nested_count = item_count * (len(elements[header_count - 1][1]) // max(1, name_length))
    if len(elements) != header_count + nested_count or set(data_types[header_count:]) - {_MATRIX}:
        raise ValueError(f"expected {nested_count:,} nested matrices")
    for _, nested in elements[header_count:]:
        _validate_matrix(nested, byte_order)
