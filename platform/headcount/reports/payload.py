"""Encodes the data of one section of the HTML report. templates/payload.js decodes it.

The payload is zlib-compressed and then base64-encoded. It holds a JSON document, a newline, and the bytes of the
document's columns. A column is stored as byte planes of unsigned integers, which compress far better than decimal text.
"""

import json
import zlib
from base64 import b64encode
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcount.reports.buckets import IntArray


class Column(NamedTuple):
    """Numbers that are stored with `decimals` decimal places. NaN is decoded as null, unless `is_delta_encoded`."""

    values: NDArray[Any]
    decimals: int = 0
    is_delta_encoded: bool = False


def pack_times(times: IntArray) -> Column:
    """Return sorted microsecond `times` as a column of milliseconds, which is JavaScript's unit."""
    return Column(times // 1000, is_delta_encoded=True)


def pack_durations(durations: IntArray) -> Column:
    return Column(durations // 1000)


def encode_payload(document: dict[str, Any]) -> str:
    """Encode `document`, whose values may be JSON values, columns, or lists and dictionaries of those."""
    planes = bytearray()

    def replace_columns(value: Any) -> Any:
        if isinstance(value, Column):
            return _append_column(value, planes)
        if isinstance(value, dict):
            return {key: replace_columns(item) for key, item in value.items()}
        return [replace_columns(item) for item in value] if isinstance(value, list) else value

    header = json.dumps(replace_columns(document), separators=(",", ":"), allow_nan=False)
    return b64encode(zlib.compress(header.encode() + b"\n" + planes, level=3)).decode()


def _append_column(column: Column, planes: bytearray) -> dict[str, list[int]]:
    """Append the byte planes of `column` to `planes`, and return the description that the decoder needs.

    Code 0 is null. Code n is `base + (n - 1) * step`, in units of the last decimal place.
    """
    is_valid = ~np.isnan(column.values)
    integers = np.rint(column.values[is_valid] * 10**column.decimals).astype(np.int64)
    origin = 0
    if column.is_delta_encoded and len(integers):
        origin = int(integers[0])
        integers = np.diff(integers, prepend=origin)
    base = int(integers.min()) if len(integers) else 0
    step = int(np.gcd.reduce(integers - base)) or 1
    codes = np.zeros(len(is_valid), "<u8")
    codes[is_valid] = (integers - base) // step + 1
    offset, plane_count = len(planes), (int(codes.max(initial=0)).bit_length() + 7) // 8
    planes += codes.view(np.uint8).reshape(-1, 8)[:, :plane_count].T.tobytes()
    return {"$column": [offset, len(codes), plane_count, base, step, column.decimals, column.is_delta_encoded, origin]}
