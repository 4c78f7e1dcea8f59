"""One file API for local paths and s3:// URIs."""

from headcount.storage.file_info import FRAME_TIME_PATTERN, FileInfo, escape_non_utf8, strip_frame_time
from headcount.storage.filesystem import (
    Location,
    expand_location,
    is_directory,
    list_files,
    open_file,
    read_bytes,
    remove,
    remove_stale_temp_files,
    resolve_uri,
    stat,
    translate_read_errors,
    validate_output_directory,
    validate_output_file,
    write_bytes,
)

__all__ = [
    "FRAME_TIME_PATTERN",
    "FileInfo",
    "Location",
    "escape_non_utf8",
    "expand_location",
    "is_directory",
    "list_files",
    "open_file",
    "read_bytes",
    "remove",
    "remove_stale_temp_files",
    "resolve_uri",
    "stat",
    "strip_frame_time",
    "translate_read_errors",
    "validate_output_directory",
    "validate_output_file",
    "write_bytes",
]
