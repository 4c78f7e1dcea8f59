"""Builds the `CountRecord` of an image, and adds it to a run's summary."""

from functools import partial

import numpy as np
from xxhash import xxh3_64_hexdigest

from headcount import storage
from headcount.cameras.config import Camera, Cameras
from headcount.errors import HeadcountError
from headcount.inference.result import CountResult
from headcount.media.image_decoder import DecodedImage
from headcount.media.timestamps import resolve_capture_time
from headcount.schemas.count_record import CountRecord, ZoneRecord
from headcount.schemas.summary import Failure, RunSummary


def build_count_record(
    uri: str,
    model_name: str,
    result: CountResult | HeadcountError | None,
    camera: Camera,
    video_seconds: float | None = None,
    *,
    version: str = "",
    size_bytes: int = 0,
    content_hash: str | None = None,
) -> CountRecord:
    """Convert a count or an error to a record. `result=None` produces a tombstone."""
    create_record = partial(
        CountRecord,
        uri=storage.escape_non_utf8(uri),
        model=model_name,
        camera=camera.name,
        timezone=camera.settings.timezone,
        video_seconds=video_seconds,
        version=version,
        size_bytes=size_bytes,
    )
    if result is None:
        return create_record()
    if isinstance(result, HeadcountError):
        return create_record(
            error=storage.escape_non_utf8(str(result)),
            error_code=result.code,
            captured_at=resolve_capture_time(camera.settings, uri, None, video_seconds).utc,
        )
    height, width = result.size_hw
    low, high = result.interval or (None, None)
    return create_record(
        count=result.count,
        low=low,
        high=high,
        flags=tuple(result.flags),
        width=width,
        height=height,
        captured_at=result.captured_at,
        content_hash=content_hash,
        zones=tuple(ZoneRecord(name, zone.count, zone.per_m2) for name, zone in result.zones.items()),
    )


def compute_content_hash(content: bytes | DecodedImage) -> str:
    """Hash an image file's bytes, or a video frame's pixels. Count tables store the result."""
    return xxh3_64_hexdigest(content if isinstance(content, bytes) else np.ascontiguousarray(content.rgb).data)


def add_to_summary(summary: RunSummary, record: CountRecord, cameras: Cameras, *, is_retry: bool = False) -> None:
    summary.without_camera += bool(cameras) and record.camera is None
    if record.error is not None:
        failure = Failure(uri=record.uri, error=record.error, error_code=record.error_code)
        summary.add_failure(failure, is_retry=is_retry)
        return
    summary.add_success(record.count or 0, is_retry=is_retry)
    if record.captured_at is None:
        capture_time = resolve_capture_time(cameras.get_settings(record.uri), record.uri, None, record.video_seconds)
        if capture_time.problem:
            summary.add_time_problem(capture_time.problem, record.uri)
