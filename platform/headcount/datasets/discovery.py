"""Discovering the datasets under a directory, and selecting among their images."""

import posixpath
import re
from collections.abc import Sequence
from functools import cache
from typing import Protocol

from headcount import storage
from headcount.datasets.benchmarks import find_benchmark_entries
from headcount.datasets.coco_people import find_coco_entries
from headcount.datasets.duplicates import remove_duplicates
from headcount.datasets.file_listing import FileListing
from headcount.datasets.formats.image_resolver import get_image_root
from headcount.datasets.formats.loader import find_export_entries
from headcount.datasets.formats.reader import list_formats
from headcount.datasets.formats.yolo import YAML_NAME_PATTERN
from headcount.datasets.types import ClassSelection, DatasetEntry, DatasetIssue
from headcount.errors import LabelError, SettingsError
from headcount.media.discovery import is_ignored
from headcount.storage import FileInfo


class HasDatasetFields(Protocol):
    @property
    def dataset(self) -> str: ...
    @property
    def scene(self) -> str | None: ...
    @property
    def split(self) -> str | None: ...


def discover_dataset(
    source: storage.Location, label: ClassSelection = None
) -> tuple[list[DatasetEntry], list[DatasetIssue]]:
    """List the labelled images of `source`, and the issues found. No image is decoded.

    `source` is a directory, a glob, one export file, or YOLO's data.yaml. `label` names the classes of the heads, if
    the labels have several.
    """
    source_uri = storage.resolve_uri(source)
    suffixes = tuple(suffix for label_format in list_formats() for suffix in label_format.suffixes)
    is_file = storage.stat(source_uri) is not None
    yaml_uri = source_uri if is_file and YAML_NAME_PATTERN.fullmatch(source_uri) else None
    if yaml_uri:
        source = source_uri = posixpath.dirname(yaml_uri)
        is_file = False
    if is_file and not source_uri.lower().endswith(suffixes):
        raise LabelError(f"{source_uri} is a file; expected a dataset directory, or a CSV, XML or JSON file of labels")
    directory = get_image_root(source_uri) if is_file else _get_source_directory(source_uri)
    all_files = storage.expand_location(directory if is_file else source)
    files = sorted(file for file in all_files if not is_ignored(file.uri[len(directory) :]))
    if yaml_uri:
        files = [file for file in files if file.uri == yaml_uri or not YAML_NAME_PATTERN.fullmatch(file.uri)]
    listing = FileListing(files)

    if is_file:
        entries = list(find_coco_entries(listing, source_uri))
        export_uris = [] if entries else [source_uri]
    else:
        entries = [*_set_label_versions(list(find_benchmark_entries(listing)), files), *find_coco_entries(listing)]
        # Public datasets include JSON files that are not exports, such as COCO's captions.
        export_uris = [file.uri for file in files if file.uri.lower().endswith("/labels.csv" if entries else suffixes)]
    if export_uris:
        entries += find_export_entries(listing, export_uris, label, directory, is_explicit=is_file)
    if not entries:
        format_names = ", ".join(label_format.name for label_format in list_formats())
        raise LabelError(
            f"no labelled images found in {source_uri}: expected labels as {format_names}, or a public dataset such as "
            f"ShanghaiTech{_format_failure_hint(listing.issues, export_uris)}"
        )
    labelled_uris = {entry.image.uri for entry in entries}  # An image that one reader rejects may belong to another.
    issues = [
        issue
        for issue in dict.fromkeys(listing.issues)
        if issue.kind not in ("unlabelled", "orphan") or issue.uri not in labelled_uris
    ]
    entries, duplicate_issues = remove_duplicates(entries)
    return entries, issues + duplicate_issues


def select_entries[Item: HasDatasetFields](items: Sequence[Item], **filters: str | None) -> list[Item]:
    """Return the items whose `dataset`, `scene` and `split` equal `filters`, ignoring case and punctuation."""
    for field, name in filters.items():
        if name is not None:
            known_names = sorted({value for item in items if (value := getattr(item, field))})
            matching_names = {value for value in known_names if _normalize_name(value) == _normalize_name(name)}
            if not matching_names:
                raise SettingsError(
                    f"the data has no {field} {name!r}; it has {', '.join(known_names) or 'none'}; "
                    f"select one with --{field}"
                )
            items = [item for item in items if getattr(item, field) in matching_names]
    return list(items)


def _get_source_directory(source_uri: str) -> str:
    """Return the directory itself, or the part of a glob before its first wildcard, with a trailing slash."""
    if storage.is_directory(source_uri):
        return f"{source_uri}/"
    return re.split(r"[*?\[]", source_uri)[0].rpartition("/")[0] + "/"


def _set_label_versions(entries: list[DatasetEntry], files: list[FileInfo]) -> list[DatasetEntry]:
    """Set each entry's `labels_version` to the versions of the files that it reads."""
    files_by_uri = {file.uri: file for file in files}

    @cache
    def get_version(uri: str) -> str:
        file = files_by_uri.get(uri) or storage.stat(uri)  # A glob may exclude a file such as the region of interest.
        return file.version if file else ""

    return [
        entry._replace(labels_version=" ".join(map(get_version, (entry.label_uri, *entry.auxiliary_uris))))
        for entry in entries
    ]


def _format_failure_hint(issues: list[DatasetIssue], export_uris: list[str]) -> str:
    if issues:
        return f"; {min(issues, key=lambda issue: issue.kind != 'unread').message}"
    if export_uris:
        return f"; {posixpath.basename(export_uris[0])} is in none of those formats, or has only predictions"
    return ""


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
