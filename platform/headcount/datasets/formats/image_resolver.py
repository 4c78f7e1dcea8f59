"""Finding the image file that an export names."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from headcount.datasets.formats.shapes import AnnotatedImage, find_split
from headcount.errors import LabelError
from headcount.media.discovery import IMAGE_SUFFIX
from headcount.storage import FileInfo

_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(?:-|__)")  # Label Studio adds it to uploads and downloads.
_TRAILING_TEXT_PATTERN = re.compile(rf"{IMAGE_SUFFIX}[^\w./\\-][^.]*\Z", re.IGNORECASE)
_LABEL_DIRECTORY_NAMES = ("annotations", "labels")  # The images of an export in one of these are under its parent.


def get_image_root(export_uri: str) -> str:
    """Return the directory that is searched for an export's images, with a trailing slash."""
    directory = posixpath.dirname(export_uri)
    if posixpath.basename(directory).lower() in _LABEL_DIRECTORY_NAMES:
        directory = posixpath.dirname(directory)
    return f"{directory}/"


class ImageResolver:
    """Resolves an image name as a path relative to its export, or else as a case-insensitive path suffix.

    The name may lack its extension. An external path is absolute or starts with "../". It may come from another
    machine, so its leading components are dropped until it matches.
    """

    def __init__(self, files: Iterable[FileInfo]) -> None:
        self._files_by_uri = {file.uri: file for file in files}
        self._external_paths: dict[tuple[str, FileInfo], str] = {}

    def resolve_image(self, image: AnnotatedImage, export_uri: str) -> FileInfo | None:
        """Return None if no file matches. Raise `LabelError` if the match is ambiguous."""
        matches = (self._resolve_name(image, name, export_uri) for name in (image.name, *image.aliases))
        file = next(filter(None, matches), None) or self._resolve_upload(image, get_image_root(export_uri))
        # Otherwise, such a row of a CSV file would be an orphan, and its image would lose a head.
        if not file and _TRAILING_TEXT_PATTERN.search(image.name):
            raise LabelError(
                f"{image.source_location}: the image's name {image.name!r:.80} has text after its extension"
            )
        return file

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[tuple[FileInfo, str]]]:
        """Map the last one or two components of each normalized URI, with and without its extension, to the URI."""
        index = defaultdict(list)
        for uri, file in self._files_by_uri.items():
            for path in (normalized_uri := normalize_path(uri), normalized_uri.rpartition(".")[0]):
                for depth in (1, 2):
                    index["/".join(path.split("/")[-depth:])].append((file, path))
        return index

    @cached_property
    def _files_by_upload_name(self) -> dict[str, list[FileInfo]]:
        index = defaultdict(list)
        for uri, file in self._files_by_uri.items():
            index[sanitize_upload_name(posixpath.basename(uri))].append(file)
        return index

    def _resolve_name(self, image: AnnotatedImage, name: str, export_uri: str) -> FileInfo | None:
        directory, root = posixpath.dirname(export_uri), get_image_root(export_uri)
        path = posixpath.normpath(name.replace("\\", "/"))
        if file := self._files_by_uri.get(posixpath.normpath(f"{directory}/{path}").replace("s3:/", "s3://", 1)):
            return file
        normalized_path, is_external = normalize_path(path), path.startswith(("/", "../")) or path[1:3] == ":/"
        match = _select_match(image, path, root, self._match_suffix(normalized_path, root, is_external=is_external))
        if match and is_external:
            first_path = self._external_paths.setdefault((directory, match), normalized_path)
            if first_path != normalized_path:
                raise LabelError(f"{image.source_location}: {match.uri} could be {path} or {first_path}")
        return match

    def _resolve_upload(self, image: AnnotatedImage, root: str) -> FileInfo | None:
        """Match a name that Label Studio gave to an uploaded file with the user's own copy of that file."""
        name = image.name.replace("\\", "/").rpartition("/")[2]
        original_name = _UPLOAD_PREFIX_PATTERN.sub("", name) if image.is_upload else strip_upload_prefix(name)
        if original_name == name and not image.is_upload:
            return None
        files = self._files_by_upload_name.get(sanitize_upload_name(original_name), ())
        return _select_match(image, name, root, [file for file in files if file.uri.startswith(root)])

    def _match_suffix(self, normalized_path: str, root: str, *, is_external: bool) -> list[FileInfo]:
        """List the files under `root` that end with the path. A file at exactly `root` + path takes precedence."""
        components = [component for component in normalized_path.split("/") if component not in ("", "..")] or [""]
        for start in range(max(0, len(components) - 64), len(components)) if is_external else (0,):
            suffix = "/" + "/".join(components[start:])
            candidates = self._files_by_suffix.get("/".join(components[start:][-2:]), ())
            if matches := {file: uri for file, uri in candidates if uri.endswith(suffix) and file.uri.startswith(root)}:
                exact_uri = normalize_path(root[:-1]) + suffix
                return [file for file, uri in matches.items() if uri == exact_uri] or list(matches)
        return []


def normalize_path(path: str) -> str:
    return unicodedata.normalize("NFKC", path).casefold()


def _select_match(image: AnnotatedImage, path: str, root: str, matches: list[FileInfo]) -> FileInfo | None:
    """Return the only match, preferring those in a directory of the image's split."""
    if image.split and len(matches) > 1:
        matches = [file for file in matches if find_split(file.uri[len(root) :]) == image.split] or matches
    if len(matches) > 1:
        raise LabelError(f"{image.source_location}: {path} could be {matches[0].uri} or {matches[1].uri}")
    return next(iter(matches), None)


def strip_upload_prefix(name: str) -> str:
    """Remove Label Studio's prefix from a name of unknown origin. Eight decimal digits are more likely a date."""
    return name if name[:8].isdecimal() else _UPLOAD_PREFIX_PATTERN.sub("", name)


def sanitize_upload_name(name: str) -> str:
    """Apply Django's rule for uploaded names: spaces become underscores, and other punctuation is removed."""
    return re.sub(r"[^-\w.]", "", normalize_path(name).strip().replace(" ", "_"))
