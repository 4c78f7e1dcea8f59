"""File metadata, and string operations on URIs."""

import re
from typing import NamedTuple

FRAME_TIME_PATTERN = r"#t=[0-9:.]+$"  # The fragment that a frame's URI appends to its video's URI.


class FileInfo(NamedTuple):
    uri: str
    version: str  # The ETag on S3; "SIZE-MTIME_NS" on a local filesystem.
    size: int  # In bytes.
    modified: float  # Unix time in seconds.
    is_archived: bool = False  # True for an S3 object in Glacier or Deep Archive that has not been restored.


def escape_non_utf8(uri: str) -> str:
    """Backslash-escape the bytes of a file name that are not valid UTF-8, which Parquet and JSON cannot store."""
    return uri if uri.isascii() else uri.encode(errors="surrogateescape").decode(errors="backslashreplace")


def strip_frame_time(uri: str) -> str:
    """Return the video's URI for a frame's URI. Any other URI is returned unchanged."""
    return re.sub(FRAME_TIME_PATTERN, "", uri) if "#" in uri else uri
