"""Finds the times at which a camera's model or geometry changed, which can shift its counts."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headcount.reports.buckets import IntArray
from headcount.reports.timeseries import BoolArray

HASH_COLUMNS = ("weights_hash", "geometry_hash", "settings_hash")


class CountVersion(NamedTuple):
    """How a camera's frames were counted, from `time` on."""

    time: int
    is_video: bool
    model: str
    weights_hash: str
    geometry_hash: str | None
    settings_hash: str


class Change(NamedTuple):
    time: int  # Of the first frame after the change.
    kind: str  # "model", "zone" or "settings".
    text: str
    zone: str | None = None  # None if it affects the whole frame and every zone.


def list_versions(
    rows: pa.Table, row_indices: IntArray, times: IntArray, is_video: BoolArray, version_codes: IntArray
) -> list[CountVersion]:
    """Return a version for each run of equal `version_codes`. The arrays describe one camera's frames, in order."""
    first_indices = np.flatnonzero(np.diff(version_codes, prepend=-1)).tolist()
    values_by_code: dict[int, list[Any]] = {}
    for index in first_indices:
        if version_codes[index] not in values_by_code:
            row_index = int(row_indices[index])
            values_by_code[version_codes[index]] = [rows[name][row_index].as_py() for name in ("model", *HASH_COLUMNS)]
    return [
        CountVersion(int(times[index]), bool(is_video[index]), *values_by_code[version_codes[index]])
        for index in first_indices
    ]


def iter_changes(versions: list[CountVersion], settings_by_hash: Mapping[str, Mapping[str, Any]]) -> Iterator[Change]:
    """Compare consecutive `versions`. `settings_by_hash` has the stored camera settings of each geometry hash."""
    latest_by_kind: dict[bool, CountVersion] = {}
    for index, version in enumerate(versions):
        previous = versions[max(index - 1, 0)]
        # `settings_hash` differs between stills and video frames, so it is compared within each kind.
        previous_of_kind = latest_by_kind.get(version.is_video, version)
        latest_by_kind[version.is_video] = version
        if version.weights_hash != previous.weights_hash:
            yield Change(version.time, "model", _describe_model_change(previous.model, version.model))
        if previous.geometry_hash and version.geometry_hash:
            if previous.geometry_hash != version.geometry_hash:
                old, new = (settings_by_hash.get(item.geometry_hash or "") for item in (previous, version))
                yield from _iter_geometry_changes(version.time, old, new)
        elif (
            version.weights_hash == previous_of_kind.weights_hash
            and version.settings_hash != previous_of_kind.settings_hash
        ):
            yield Change(version.time, "settings", "the zones or other settings changed")


def _describe_model_change(old_model: str, new_model: str) -> str:
    old_name, new_name = (model.rpartition("/")[2] for model in (old_model, new_model))
    if old_name == new_name:
        old_name, new_name = old_model, new_model
    if old_name == new_name:
        return f"the weights of the model {new_name} changed"
    return f"the model changed from {old_name} to {new_name}"


def _iter_geometry_changes(time: int, old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> Iterator[Change]:
    if old is None or new is None:
        yield Change(time, "zone", "the zones changed")
        return
    if old.get("frame_wh") != new.get("frame_wh"):
        yield Change(time, "zone", "the frame size of the zones changed")
    elif (old.get("ignore_xy") or None) != (new.get("ignore_xy") or None):
        yield Change(time, "zone", "the ignored regions changed")
    old_polygons, new_polygons = (
        {name: zone["polygon_xy"] for name, zone in settings.get("zones", {}).items()} for settings in (old, new)
    )
    for name in old_polygons | new_polygons:
        if old_polygons.get(name) != new_polygons.get(name):
            action = "added" if name not in old_polygons else "redrawn" if name in new_polygons else "removed"
            yield Change(time, "zone", f"the zone {name} was {action}", name)
