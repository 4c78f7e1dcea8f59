"""Expands source locations into the images, archives and videos that they contain."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from headcount import storage
from headcount.errors import ImageError, StorageError
from headcount.storage import FRAME_TIME_PATTERN, FileInfo

# JPEG XL is listed although it cannot be decoded: such a file gets an error row instead of being skipped silently.
IMAGE_SUFFIX = r"\.(?:jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[bgp]m|avif|hei[cf]|jxl)"
ARCHIVE_SUFFIX = r"\.(?:zip|tar|t[gx]z|tbz2?|tar\.(?:gz|bz2|xz))"
VIDEO_SUFFIX = (
    r"\.(?:mp4|m[124]v|mov|qt|f4v|ismv|3g[p2]|mj2|mkv|webm|avi|divx|ts|m2?ts|m2[tp]|tod|mpe?g|mp[ev]|vob|vro|flv|asf|wmv"
    r"|wtv|dh?av|ifv|mx[fg]|og[vm]|nut|nuv|nsv|rm|rmvb|amv|dv|y4m|ivf|obu|av1|apv|vc1|h26[13]|h?26[456]|avc|hevc|vvc"
    r"|mjpe?g)"
)
# One of the two groups is the container's URI in the URI of an archive member or a video frame. The other is empty.
MEMBER_PATTERN = rf"(?is)^(?:(?P<archive>.*?{ARCHIVE_SUFFIX})!/|(?P<video>.*){FRAME_TIME_PATTERN})"
HEATMAP_SUFFIX = ".heat.jpg"  # Files with this suffix are outputs, and are excluded from listings.
MAX_FILE_BYTES = 256_000_000
_IMAGE_PATTERN = re.compile(f"{IMAGE_SUFFIX}$", re.IGNORECASE)
_ARCHIVE_PATTERN = re.compile(f"{ARCHIVE_SUFFIX}$", re.IGNORECASE)
_VIDEO_PATTERN = re.compile(f"{VIDEO_SUFFIX}$", re.IGNORECASE)
# An explicitly named file is counted whatever its suffix, except for these, which a shell's `photos/*` also matches.
_SYSTEM_FILE_PATTERN = re.compile(r"/(thumbs\.db|desktop\.ini|\.ds_store|\._[^/]*)$", re.IGNORECASE)
# The directories in which a NAS or an operating system keeps thumbnails and deleted files.
_IGNORED_PATH_PATTERN = re.compile(
    r"(?:^|/)(?:@eadir|[#@]recycle|#snapshot|@recently-snapshot|\$recycle\.bin|__macosx)/", re.IGNORECASE
)
_MAX_SKIPPED_SUFFIXES = 100


@dataclass(frozen=True)
class FileFilter:
    """Selects files by path prefix and modification time."""

    prefix: str = ""  # Matched against the path relative to each source.
    since: float = -math.inf  # Unix time; `since` is inclusive and `until` is exclusive.
    until: float = math.inf


NO_FILTER = FileFilter()


def is_image(name: str) -> bool:
    return _IMAGE_PATTERN.search(name[-8:]) is not None


def is_video(name: str) -> bool:
    return _VIDEO_PATTERN.search(name[-8:]) is not None


def is_archive(name: str) -> bool:
    return _ARCHIVE_PATTERN.search(name[-8:]) is not None


def is_container(name: str) -> bool:
    """Return True if `name` has the suffix of an archive or a video, either of which contains many images."""
    return is_archive(name) or is_video(name)


def is_ignored(relative_path: str) -> bool:
    """Return True for a thumbnail, a deleted file or a heat map, which are never inputs."""
    return relative_path.endswith(HEATMAP_SUFFIX) or _is_ignored_directory(relative_path.rpartition("/")[0])


@lru_cache
def _is_ignored_directory(directory: str) -> bool:
    return _IGNORED_PATH_PATTERN.search(f"{directory}/") is not None


def record_skipped(skipped: Counter[str] | None, name: str) -> None:
    """Increment `skipped` under the lowercase suffix of `name`. The number of keys is bounded: `*` is any other."""
    if skipped is not None:
        suffix = storage.escape_non_utf8(posixpath.splitext(name)[1].lower()[:20])
        skipped[suffix if suffix in skipped or len(skipped) < _MAX_SKIPPED_SUFFIXES else "*"] += 1


def format_skipped(skipped: Mapping[str, int]) -> str:
    totals = ", ".join(f"{count:,} {suffix or 'with no suffix'}" for suffix, count in Counter(skipped).most_common(10))
    return f"Skipped files that are not images, videos or archives: {totals}{', ...' if len(skipped) > 10 else ''}"


def validate_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise ImageError(f"the file has {size_bytes / 1e6:,.0f} MB, over the limit of {MAX_FILE_BYTES // 10**6} MB")


def find_files(
    sources: Sequence[storage.Location],
    file_filter: FileFilter = NO_FILTER,
    *,
    sort_by_name: bool = False,
    skipped: Counter[str] | None = None,
) -> Iterator[FileInfo]:
    """Yield each image, archive and video in `sources` (files, directories and globs) once.

    Files are streamed in listing order unless `sort_by_name` is true. Raise StorageError for a source with no such
    files, unless `file_filter` excluded them. `skipped` is incremented for each other file, under its suffix.
    """
    seen_uris: set[str] = set()
    for source_index, source in enumerate(sources):
        source_uri, has_match = storage.resolve_uri(source), False
        directory, previous_parent, is_parent_ignored = f"{source_uri}/", None, False
        is_last_source, since, until = source_index == len(sources) - 1, file_filter.since, file_filter.until
        source_skipped = Counter[str]() if skipped is None else skipped
        listing = storage.expand_location(source, file_filter.prefix)
        for file in sorted(listing) if sort_by_name else listing:
            uri, is_selected = file.uri, since <= file.modified < until
            is_explicit = uri == source_uri
            if (parent := uri.rpartition("/")[0]) != previous_parent:
                while not uri.startswith(directory):  # The source is a file or a glob.
                    directory = directory[: directory.rfind("/", 0, -1) + 1]
                previous_parent, is_parent_ignored = parent, _is_ignored_directory(parent[len(directory) :])
            if not is_explicit and (is_parent_ignored or uri.endswith(HEATMAP_SUFFIX)):
                continue
            if not (uri.endswith(".jpg") or is_explicit or is_image(uri) or is_container(uri)):  # Fastest test first.
                record_skipped(source_skipped if is_selected else None, uri)
                continue
            has_match = True
            if is_explicit and len(sources) > 1 and _SYSTEM_FILE_PATTERN.search(source_uri):
                continue
            if is_selected and uri not in seen_uris:
                yield file
                if not is_last_source:  # Only a later source can repeat a URI.
                    seen_uris.add(uri)
        if not has_match and not file_filter.prefix:
            detail = f". {format_skipped(source_skipped)}" if source_skipped else ""
            raise StorageError(f"no images found in {storage.escape_non_utf8(source_uri)}{detail}")
