"""What a counting run would store for each URI: its camera, its model and its settings hash."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headcount import storage
from headcount.cameras.config import Camera, Cameras
from headcount.devices import Precision
from headcount.inference.count_options import CountOptions
from headcount.inference.counter_pool import CameraModels
from headcount.inference.row_hashes import compute_geometry_hash, compute_method_key, compute_settings_hash
from headcount.media.discovery import VIDEO_SUFFIX, is_video
from headcount.models.model_directory import Model
from headcount.tables.count_identity import encode_column
from headcount.tables.count_index import RowMatch


@dataclass(frozen=True)
class CountTarget:
    model: Model
    settings_hash: str
    geometry_hash: str | None
    equivalent_hashes: frozenset[str]  # `settings_hash`, and those that differ from it only in areas.

    @property
    def weights_hash(self) -> str:
        return self.model.manifest.weights_hash


@dataclass(frozen=True)
class CountTargets:
    """`equivalent_fingerprints` maps a camera's fingerprint to those of its versions with other areas."""

    models: CameraModels
    precision: Precision
    options: CountOptions
    equivalent_fingerprints: dict[str, set[str]] = field(default_factory=dict)
    _targets: dict[tuple[str | None, str, bool], CountTarget] = field(default_factory=dict)
    _method_keys: dict[str, bytes] = field(default_factory=dict)

    def get_target(self, uri: str, camera: Camera | None = None) -> CountTarget:
        """`camera` defaults to the one that `uri` matches."""
        camera = camera or self.options.cameras.match_camera(uri)
        return self.get_camera_target(camera, is_video_frame=is_video(uri) or storage.strip_frame_time(uri) != uri)

    def get_camera_target(self, camera: Camera, *, is_video_frame: bool) -> CountTarget:
        key = (camera.connection.model, camera.fingerprint, is_video_frame)
        if key not in self._targets:
            model = self.models.get_model(camera)
            if model.name not in self._method_keys:
                self._method_keys[model.name] = compute_method_key(model, self.precision, self.options.roi)
            interval = self.options.frame_interval_seconds if is_video_frame else None
            fingerprints = (camera.fingerprint, *self.equivalent_fingerprints.get(camera.fingerprint, ()))
            hashes = [compute_settings_hash(self._method_keys[model.name], text, interval) for text in fingerprints]
            self._targets[key] = CountTarget(model, hashes[0], compute_geometry_hash(camera), frozenset(hashes))
        return self._targets[key]

    def compare_rows(self, rows: pa.Table) -> NDArray[np.uint8]:
        """Return the `RowMatch` of each stored row. Each distinct combination of its inputs is evaluated once."""
        cameras, camera_codes = self._match_cameras(rows["uri"])
        is_frame = pc.match_substring_regex(rows["uri"], f"(?i){VIDEO_SUFFIX}$|{storage.FRAME_TIME_PATTERN}").to_numpy()
        keys = camera_codes * 2 + is_frame
        for name in ("camera", "timezone", "weights_hash", "settings_hash"):
            codes = encode_column(rows[name]) + 1
            keys = np.unique(keys * (codes.max(initial=0) + 1) + codes, return_inverse=True)[1]
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        matches = []
        samples = rows.select(["uri", "camera", "timezone", "weights_hash", "settings_hash"]).take(first_indices)
        for row, camera_code in zip(samples.to_pylist(), camera_codes[first_indices].tolist(), strict=True):
            camera = cameras[camera_code]
            if camera.name is None:  # A copy that matches no camera keeps the camera of its original.
                camera = self.options.cameras.get(row["camera"], camera)
            target = self.get_target(row["uri"], camera)
            loses_settings = (row["camera"] and not camera.name) or (row["timezone"] and not camera.settings.timezone)
            matches.append(
                RowMatch.SAME_MODEL * (row["weights_hash"] == target.weights_hash)
                | RowMatch.SAME_SETTINGS * (row["settings_hash"] in target.equivalent_hashes)
                | RowMatch.LOSES_SETTINGS * bool(loses_settings)
            )
        return np.array(matches, np.uint8)[inverse]

    def _match_cameras(self, uris: pa.ChunkedArray) -> tuple[Sequence[Camera], NDArray[np.int64]]:
        """Return the distinct cameras of `uris`, and each URI's index among them."""
        cameras = self.options.cameras
        if type(cameras) is Cameras and not cameras:
            return [cameras.fallback], np.zeros(len(uris), np.int64)
        paths = uris.to_pylist()
        if type(cameras) is Cameras and not any(camera.settings.match for camera in cameras.values()):
            paths = [path[: path.rfind("/") + 1] for path in paths]  # Only directories are matched.
        indices: dict[Camera, int] = {}
        codes = {path: indices.setdefault(cameras.match_camera(path), len(indices)) for path in set(paths)}
        return list(indices), np.fromiter(map(codes.__getitem__, paths), np.int64, len(paths))
