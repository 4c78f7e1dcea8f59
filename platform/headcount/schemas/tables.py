"""The Arrow schemas of the density table and the count table."""

from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class TableFormat:
    name: str
    version: int
    schema: pa.Schema


def _define_column(name: str, data_type: pa.DataType, description: str, *, nullable: bool = False) -> pa.Field:
    return pa.field(name, data_type, nullable=nullable, metadata={"description": description})


def _define_nullable_column(name: str, data_type: pa.DataType, description: str) -> pa.Field:
    return _define_column(name, data_type, description, nullable=True)


_FLOAT_LIST = pa.list_(pa.field("element", pa.float32()))
_STRING_LIST = pa.list_(pa.field("element", pa.string()))
_TIMESTAMP = pa.timestamp("us", tz="UTC")
_ZONE_LIST = pa.list_(
    pa.field("element", pa.struct([("name", pa.string()), ("count", pa.float64()), ("per_m2", pa.float64())]))
)
_IMAGE_COLUMNS = [
    _define_column("uri", pa.string(), "The image's URI: ARCHIVE!/NAME for a member, VIDEO#t=TIME for a frame."),
    _define_column("version", pa.string(), "The file's ETag, or its size and modification time."),
]

DENSITY_TABLE = TableFormat(
    "density table",
    1,
    pa.schema(
        [
            *_IMAGE_COLUMNS,
            _define_column("sha256", pa.string(), "The SHA-256 of the image file."),
            _define_nullable_column("inputs_hash", pa.string(), "The hash of the file versions, split and kernel."),
            _define_column("dataset", pa.string(), "The dataset's name."),
            _define_nullable_column("scene", pa.string(), "The camera or scene, if the dataset defines one."),
            _define_nullable_column("split", pa.string(), "train, val or test, if the dataset has splits."),
            _define_column("width", pa.int32(), "The width of the upright image, in pixels."),
            _define_column("height", pa.int32(), "The height of the upright image, in pixels."),
            _define_column("count", pa.int32(), "The number of labelled heads."),
            _define_column("points_outside", pa.int32(), "Heads over 2 px outside the image, excluded from the map."),
            _define_column("points_xy", _FLOAT_LIST, "x0, y0, x1, y1, ... of the heads in the map."),
            _define_column("sigmas", _FLOAT_LIST, "The Gaussian sigma of each of those heads, in pixels."),
            _define_column("density", _FLOAT_LIST, "People per cell, row-major; zero outside the region of interest."),
            _define_column("density_height", pa.int32(), "The height of the density map, in cells."),
            _define_column("density_width", pa.int32(), "The width of the density map, in cells."),
            _define_nullable_column("roi", pa.binary(), "The region of interest: a 1-bit PNG of the image's size."),
            _define_nullable_column("roi_count", pa.int32(), "The number of heads inside the region of interest."),
        ]
    ),
)

COUNT_TABLE = TableFormat(
    "count table",
    2,
    pa.schema(
        [
            *_IMAGE_COLUMNS,
            _define_column("weights_hash", pa.string(), "The hash of the model's weights."),
            _define_column("settings_hash", pa.string(), "The hash of every other setting that affects the result."),
            _define_column("model", pa.string(), "A bundled model's name, or a model directory's URI."),
            _define_nullable_column("count", pa.float64(), "The estimated number of people; null for an error."),
            _define_nullable_column("low", pa.float64(), "The interval's lower bound; null if the model has none."),
            _define_nullable_column("high", pa.float64(), "The interval's upper bound; null if the model has none."),
            _define_nullable_column("flags", _STRING_LIST, "Warnings that the count may be unreliable."),
            _define_nullable_column("error", pa.string(), "The error message, if the image was not counted."),
            _define_nullable_column("width", pa.int32(), "The width of the upright image, in pixels."),
            _define_nullable_column("height", pa.int32(), "The height of the upright image, in pixels."),
            _define_nullable_column("captured_at", _TIMESTAMP, "The capture time, if it and its time zone are known."),
            _define_nullable_column("timezone", pa.string(), "The camera's time zone, if one was configured."),
            _define_nullable_column("video_seconds", pa.float64(), "A frame's offset from its video's first frame."),
            _define_nullable_column("camera", pa.string(), "The camera's name, from the zones file or --camera."),
            _define_nullable_column("zones", _ZONE_LIST, "The count and the people per square meter in each zone."),
            _define_column("scored_at", _TIMESTAMP, "The time at which the image was counted."),
            _define_nullable_column("error_code", pa.string(), "The error's stable identifier."),
            _define_nullable_column("content_hash", pa.string(), "XXH3-64 of the file's bytes or the frame's pixels."),
            _define_nullable_column("geometry_hash", pa.string(), "The hash of the zones and the ignored regions."),
            _define_nullable_column("view_signature", pa.binary(), "A coarse signature of the view, with no pixels."),
        ]
    ),
)
