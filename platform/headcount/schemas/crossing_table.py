"""The Arrow schema of the crossings table."""

import pyarrow as pa

from headcount.schemas.tables import TableFormat

INTERVAL_SECONDS = 10
_TIMESTAMP = pa.timestamp("us", tz="UTC")
_REQUIRED_COLUMNS = ("uri", "weights_hash", "model", "scored_at")
_COLUMNS = [
    ("uri", pa.string(), "The video's URI, or live://CAMERA for a live stream."),
    ("version", pa.string(), "The file's ETag, or its size and modification time; null for a live stream."),
    ("camera", pa.string(), "The camera's name."),
    ("line", pa.string(), "The line's name; null for an error."),
    ("captured_at", _TIMESTAMP, "The start of the interval, if the capture time and its time zone are known."),
    ("video_seconds", pa.float64(), "The start of the interval in the video; null for a live stream."),
    ("duration_seconds", pa.float64(), f"The time that was observed, at most {INTERVAL_SECONDS} seconds."),
    ("entries", pa.int32(), "The people who crossed in the direction `in`; null for an error."),
    ("exits", pa.int32(), "The people who crossed in the direction `out`; null for an error."),
    ("timezone", pa.string(), "The camera's time zone, if one was configured."),
    ("content_hash", pa.string(), "The hash of the video's first frame; null for a live stream."),
    ("weights_hash", pa.string(), "The hash of the model's weights."),
    ("settings_hash", pa.string(), "The hash of every other setting that affects the result; null for a live stream."),
    ("model", pa.string(), "A bundled model's name, or a model directory's URI."),
    ("error", pa.string(), "The error message, if the video was not counted to its end."),
    ("error_code", pa.string(), "The error's stable identifier."),
    ("scored_at", _TIMESTAMP, "The time at which the video was counted."),
]

CROSSING_TABLE = TableFormat(
    "crossings table",
    1,
    pa.schema(
        pa.field(name, data_type, nullable=name not in _REQUIRED_COLUMNS, metadata={"description": description})
        for name, data_type, description in _COLUMNS
    ),
)
