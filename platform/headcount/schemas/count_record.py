"""The result for one image, as the CLI, the server and the count table report it.

This module is separate from `schemas.tables` so that counting without a table does not import pyarrow.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from headcount.errors import RETRYABLE_ERROR_CODES, ErrorCode


@dataclass(frozen=True, slots=True)
class ZoneRecord:
    """The count in one zone. `per_m2` is None if the zone's area is unknown."""

    name: str
    count: float
    per_m2: float | None

    def to_json_dict(self) -> dict[str, Any]:
        return {"name": self.name, "count": self.count, "per_m2": self.per_m2}


@dataclass(frozen=True, slots=True)
class CountRecord:
    """A count or an error for one image. The fields are documented as columns in `schemas.tables.COUNT_TABLE`.

    A record with neither is a tombstone: it marks the previous row for `uri` as deleted.
    """

    uri: str
    model: str
    count: float | None = None
    low: float | None = None
    high: float | None = None
    flags: tuple[str, ...] | None = None
    error: str | None = None
    error_code: ErrorCode | None = None
    width: int | None = None
    height: int | None = None
    captured_at: datetime | None = None
    timezone: str | None = None
    video_seconds: float | None = None
    camera: str | None = None
    zones: tuple[ZoneRecord, ...] | None = None
    version: str = ""
    content_hash: str | None = None
    view_signature: bytes | None = field(default=None, repr=False)
    size_bytes: int = 0  # Of the encoded image. Used for progress estimates; not stored.
    scored_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def is_tombstone(self) -> bool:
        return self.count is None and self.error is None

    @property
    def is_retryable(self) -> bool:
        """True if the record is an error that the next run retries."""
        return self.error_code in RETRYABLE_ERROR_CODES

    def to_json_dict(self) -> dict[str, Any]:
        """Return the object that `count --json` prints. `captured_at` remains a datetime."""
        return {
            "uri": self.uri,
            "count": self.count,
            "low": self.low,
            "high": self.high,
            "flags": None if self.flags is None else list(self.flags),
            "error": self.error,
            "error_code": None if self.error_code is None else self.error_code.value,
            "model": self.model,
            "width": self.width,
            "height": self.height,
            "captured_at": self.captured_at,
            "video_seconds": self.video_seconds,
            "camera": self.camera,
            "zones": None if self.zones is None else [zone.to_json_dict() for zone in self.zones],
        }

    def to_row(self, weights_hash: str, settings_hash: str, geometry_hash: str | None = None) -> dict[str, Any]:
        """Return the record as a row of the count table."""
        return self.to_json_dict() | {
            "version": self.version,
            "weights_hash": weights_hash,
            "settings_hash": settings_hash,
            "geometry_hash": geometry_hash,
            "content_hash": self.content_hash,
            "view_signature": self.view_signature,
            "timezone": self.timezone,
            "scored_at": self.scored_at,
        }
