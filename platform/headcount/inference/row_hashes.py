"""The hashes that a count table stores. Any change to the hashed bytes of `settings_hash` recounts every image."""

import hashlib
import json

import numpy as np

from headcount.cameras.config import Camera
from headcount.devices import Precision
from headcount.inference.counter import METHOD_VERSION
from headcount.media.roi import Mask
from headcount.models.model_directory import Model


def compute_method_key(model: Model, precision: Precision, roi: Mask | None = None) -> bytes:
    """Return the input of `settings_hash` that is independent of the camera."""
    key = f"{METHOD_VERSION} {model.manifest.get_method_key()} {precision}".encode()
    return key if roi is None else key + hashlib.sha256(str(roi.shape).encode() + np.packbits(roi).tobytes()).digest()


def compute_settings_hash(method_key: bytes, fingerprint: str, frame_interval_seconds: float | None = None) -> str:
    """`fingerprint` is the camera's. `frame_interval_seconds` is None unless the image is a frame of a video file."""
    interval = frame_interval_seconds is not None and float(frame_interval_seconds)
    return hashlib.sha256(method_key + ascii((fingerprint, interval)).encode()).hexdigest()


def compute_geometry_hash(camera: Camera) -> str | None:
    """Hash the shapes that determine the camera's counts. Areas are excluded. Return None if there are no shapes."""
    settings = camera.settings
    if not settings.zones and not settings.ignore_xy:
        return None
    polygons = sorted((name, zone.polygon_xy) for name, zone in settings.zones.items())
    return hashlib.sha256(json.dumps([settings.frame_wh, polygons, settings.ignore_xy]).encode()).hexdigest()[:16]
