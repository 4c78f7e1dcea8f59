"""Which rows of a count table are current. docs/formats.md has the same rules as an SQL view.

A row's location is its `uri` and `captured_at`. All rows that can supersede each other have the same `captured_at`,
so the rules apply to any time range separately.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

IDENTITY_COLUMNS = ("uri", "captured_at", "content_hash", "camera", "count", "error", "error_code", "scored_at")
_NULL_CODE = -1
_NULL_TIME = np.iinfo(np.int64).min
_DUPLICATE_FLAG = "duplicate-frame"
Mask = NDArray[np.bool_]
Codes = NDArray[np.int64]


def select_current_rows(rows: pa.Table, *, with_original_uri: bool = False, keep_copies: bool = False) -> pa.Table:
    """Return each frame's newest count, and each error that is the newest row of a location with no count.

    `with_original_uri` adds the column `original_uri`: the `uri` under which the frame was first counted.
    `keep_copies` returns a frame's newest count under each of its URIs.
    """
    times = rows["captured_at"].cast(pa.int64()).fill_null(_NULL_TIME).to_numpy()
    scored_at = rows["scored_at"].cast(pa.int64()).to_numpy()
    uris, cameras = encode_column(rows["uri"]), encode_column(rows["camera"])
    contents = np.where(times == _NULL_TIME, _NULL_CODE, encode_column(rows["content_hash"]))
    is_count, is_error = (rows[name].is_valid().to_numpy() for name in ("count", "error"))
    is_tombstone = ~is_count & ~is_error & rows["error_code"].is_null().to_numpy()  # With a code, it is for an error.

    def find_newest(mask: Mask, *keys: Codes) -> Mask:
        return mask_group_minima(mask, -scored_at, *keys)

    can_supersede, has_content = is_count | is_tombstone, contents != _NULL_CODE
    is_current = is_count & np.where(
        has_content, find_newest(can_supersede, uris, times, contents), find_newest(can_supersede, uris, times)
    )
    if is_error.any():
        all_rows = np.ones(len(rows), bool)
        has_count = is_count[find_group_argmin(all_rows, ~is_count, uris, times)]
        is_error = is_error & ~has_count & find_newest(all_rows, uris, times)

    if keep_copies:
        return rows.filter(is_current | is_error)

    # Copies of a frame. One that no camera matches is the same frame as one that a camera matches.
    is_copy, is_unassigned = is_current & has_content, cameras == _NULL_CODE
    is_copy &= is_unassigned == is_unassigned[find_group_argmin(is_copy, is_unassigned, contents, times)]
    is_current &= ~has_content | find_newest(is_copy, contents, times, cameras)

    if with_original_uri:
        oldest_indices = find_group_argmin(can_supersede & has_content, scored_at, contents, times, cameras)
        indices = np.where(oldest_indices < 0, np.arange(len(rows)), oldest_indices)
        rows = rows.append_column("original_uri", rows["uri"].take(indices))
    if "flags" in rows.column_names:
        rows = _flag_repeated_frames(rows, is_current & has_content, contents, times)
    return rows if (keep_mask := is_current | is_error).all() else rows.filter(keep_mask)


def encode_column(column: pa.ChunkedArray) -> Codes:
    """Return a small non-negative integer for each distinct value, and -1 for null."""
    return np.asarray(column.combine_chunks().dictionary_encode().indices.fill_null(_NULL_CODE), np.int64)


def find_group_argmin(mask: Mask, ranks: Codes | Mask, *keys: Codes) -> Codes:
    """For each row in `mask`, return the index of the row with the lowest rank among those with equal `keys`.

    Other rows get -1. The first key must come from `encode_column`: rows in which it is unique need no sorting.
    """
    first_indices = np.where(mask, np.arange(len(mask)), -1)
    indices = np.flatnonzero(mask)
    first_key = keys[0][indices] - _NULL_CODE
    indices = indices[np.bincount(first_key)[first_key] > 1]
    indices = indices[np.lexsort([ranks[indices], *(key[indices] for key in keys)])]
    is_first = np.ones(len(indices), bool)
    is_first[1:] = np.any([key[indices[1:]] != key[indices[:-1]] for key in keys], axis=0)
    first_indices[indices] = indices[is_first][np.cumsum(is_first) - 1]
    return first_indices


def mask_group_minima(mask: Mask, ranks: Codes, *keys: Codes) -> Mask:
    """Return True for the one row of each group that `find_group_argmin` selects."""
    return np.asarray(find_group_argmin(mask, ranks, *keys) == np.arange(len(mask)))


def _flag_repeated_frames(rows: pa.Table, mask: Mask, contents: Codes, times: Codes) -> pa.Table:
    """Flag each frame whose content equals that of its camera's previous frame, which another task may have counted."""
    indices = np.flatnonzero(mask)
    if np.bincount(contents[indices]).max(initial=0) < 2:
        return rows
    directories = pc.replace_substring_regex(rows["uri"], "(#t=)?[^/#]*$", "")
    series = encode_column(pc.coalesce(rows["camera"], directories))
    indices = indices[np.lexsort((times[indices], series[indices]))]
    later, earlier = indices[1:], indices[:-1]
    is_repeat = np.zeros(len(rows), bool)
    is_repeat[later[(series[later] == series[earlier]) & (contents[later] == contents[earlier])]] = True
    flags = rows["flags"].combine_chunks()
    updated_flags = [
        list(dict.fromkeys([*(row or ()), _DUPLICATE_FLAG])) for row in flags.filter(is_repeat).to_pylist()
    ]
    take_indices = np.where(is_repeat, len(rows) + np.cumsum(is_repeat) - 1, np.arange(len(rows)))
    flags = pa.concat_arrays([flags, pa.array(updated_flags, flags.type)]).take(take_indices)
    return rows.set_column(rows.column_names.index("flags"), rows.field("flags"), flags)
