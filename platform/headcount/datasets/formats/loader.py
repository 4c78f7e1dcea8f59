"""Reading label files in any format, and joining their labels with the image files."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xxhash import xxh3_64_hexdigest

from headcount.datasets.file_listing import FileListing, get_common_directory
from headcount.datasets.formats.head_selection import (
    extract_heads,
    remove_degenerate_boxes,
    select_head_classes,
    validate_head_boxes,
    validate_labelling_complete,
)
from headcount.datasets.formats.image_resolver import ImageResolver, get_image_root, normalize_path
from headcount.datasets.formats.pairing import ImagePairer
from headcount.datasets.formats.reader import LabelFile, LabelFormat, read_label_file
from headcount.datasets.formats.shapes import AnnotatedImage, normalize_class
from headcount.datasets.formats.split_inference import SplitResolver
from headcount.datasets.types import Annotation, ClassSelection, DatasetEntry, DatasetIssue, UnrecognizedFileError
from headcount.errors import LabelError
from headcount.storage import FileInfo
from headcount.storage.prefetch import prefetch_map


@dataclass(frozen=True)
class _Export:
    uri: str
    label_format: LabelFormat
    images: list[AnnotatedImage]
    paired_images: tuple[FileInfo, ...]  # Empty unless the format has one file for each image.

    def get_root(self) -> str:
        """Return the directory that contains both the export and its images, with a trailing slash."""
        if not self.paired_images:
            return get_image_root(self.uri)
        return get_common_directory(self.uri, self.paired_images[0].uri)


def find_export_entries(
    listing: FileListing, uris: Sequence[str], label: ClassSelection, source_directory: str, *, is_explicit: bool
) -> Iterator[DatasetEntry]:
    """Yield an entry for each image that the files at `uris` label.

    `is_explicit` means that the user named the files, so one that cannot be parsed is an error and not an issue.
    """
    files = [file for file, _ in listing.match_images("[^/]+")]
    exports = _read_exports(listing, uris, ImagePairer(files), is_explicit=is_explicit)
    validate_labelling_complete([image for export in exports for image in export.images])
    labels_by_file = _match_labels_to_files(listing, exports, ImageResolver(files))
    if not labels_by_file:
        return
    images = [image for _, image in labels_by_file.values()]
    head_classes = select_head_classes(images, label)
    removed_counts = dict(zip(labels_by_file, remove_degenerate_boxes(images, head_classes), strict=True))
    validate_head_boxes(images, head_classes)
    split_resolver = SplitResolver(listing, source_directory)
    _infer_splits(labels_by_file, split_resolver)
    roots = tuple({export.get_root() for export in exports})
    for file in files:
        if file in labels_by_file:
            export, image = labels_by_file[file]
            listing.issues += _list_image_issues(file, image, head_classes, removed_counts[file])
            dataset = split_resolver.get_dataset_name(export.get_root(), spans_scenes=export.label_format.is_per_image)
            if entry := _build_entry(file, export.uri, dataset, image, head_classes):
                yield entry
        elif file.uri.startswith(roots):
            listing.report_unlabelled(file)


def _read_exports(
    listing: FileListing, uris: Sequence[str], pairer: ImagePairer, *, is_explicit: bool
) -> list[_Export]:
    """Read the files that are in a supported format, and report the unpaired files among per-image ones."""
    paired_images = {uri: pairer.find_images(uri) for uri in uris}

    def read_export(uri: str) -> _Export | DatasetIssue | None:
        try:
            result = read_label_file(LabelFile(uri, listing, paired_images[uri]))
        except UnrecognizedFileError as error:
            if is_explicit or uri.lower().endswith("/labels.csv"):
                raise
            return DatasetIssue("unread", uri, str(error))
        return result and _Export(uri, *result, paired_images[uri] if result[0].is_per_image else ())

    results = list(prefetch_map(read_export, uris))
    exports = [result for result in results if isinstance(result, _Export)]
    listing.issues += [result for result in results if isinstance(result, DatasetIssue)]
    per_image_kinds = {_get_directory_and_suffix(export.uri) for export in exports if export.paired_images}
    for uri, result in zip(uris, results, strict=True):
        is_auxiliary = posixpath.basename(uri).lower() in ("classes.txt", "labels.txt") or "readme" in uri.lower()[-20:]
        if result is None and _get_directory_and_suffix(uri) in per_image_kinds and not is_auxiliary:
            if paired_images[uri]:
                listing.issues.append(DatasetIssue("unread", uri, f"{uri} is in no supported format"))
            else:
                listing.issues.append(DatasetIssue("orphan", uri, f"{uri} labels an image that is missing"))
    # Per-image files come last, because `_merge_labels` drops them if they are conversions of an earlier export.
    return sorted(
        exports, key=lambda export: (export.label_format.is_per_image, export.label_format.requires_paired_image)
    )


def _get_directory_and_suffix(uri: str) -> tuple[str, str]:
    return posixpath.dirname(uri), uri.rpartition(".")[2].lower()


def _match_labels_to_files(
    listing: FileListing, exports: list[_Export], resolver: ImageResolver
) -> dict[FileInfo, tuple[_Export, AnnotatedImage]]:
    """Map each labelled file to its export and its labels, and record the labels that match no file."""
    labels_by_file: dict[FileInfo, tuple[_Export, AnnotatedImage]] = {}
    for export in exports:
        for image in export.images:
            if export.paired_images:
                file: FileInfo | None = _select_paired_image(listing, export, image)
            else:
                file = resolver.resolve_image(image, export.uri)
            if file is None:
                missing_uri = f"{get_image_root(export.uri)}{image.name.lstrip('/')}"
                message = f"{export.uri} labels {missing_uri}, which is missing"
                listing.issues.append(DatasetIssue("orphan", missing_uri, message))
            elif file in labels_by_file:
                first_export, first = labels_by_file[file]
                labels_by_file[file] = first_export, _merge_labels(file, first_export, first, export, image)
            else:
                labels_by_file[file] = export, image
    return labels_by_file


def _select_paired_image(listing: FileListing, export: _Export, image: AnnotatedImage) -> FileInfo:
    """Return the image that has the export's stem. The name inside the export goes stale if the pair is renamed."""
    stated_name, files = normalize_path(image.name.replace("\\", "/").rpartition("/")[2]), export.paired_images
    named_files = [file for file in files if normalize_path(file.uri).endswith(f"/{stated_name}")]
    if len(files) > 1 and (len(named_files) != 1 or export.label_format.requires_paired_image):
        raise LabelError(f"{export.uri} could label {files[0].uri} or {files[1].uri}")
    file = (named_files or files)[0]
    stem = normalize_path(posixpath.basename(file.uri)).rpartition(".")[0]
    if stem not in (stated_name, stated_name.rpartition(".")[0]):
        message = f"{export.uri} names the image {image.name}, but is paired with {file.uri}, which has its stem"
        listing.issues.append(DatasetIssue("renamed", file.uri, message))
    return file


def _merge_labels(
    file: FileInfo, first_export: _Export, first: AnnotatedImage, second_export: _Export, second: AnnotatedImage
) -> AnnotatedImage:
    """Merge the rows of one CSV file that refer to `file` by different names, and drop a converted copy of labels.

    Any other duplicate is an error.
    """
    if first_export is not second_export:
        is_conversion = second_export.paired_images and (
            first_export.label_format != second_export.label_format
            or _get_directory_and_suffix(first_export.uri)[1] != _get_directory_and_suffix(second_export.uri)[1]
        )
        if is_conversion and len(first.shapes) == len(second.shapes):
            return first
        raise LabelError(
            f"{file.uri} is labelled in both {first_export.uri} and {second_export.uri}; "
            "remove one, or pass the path of one"
        )
    if not first_export.uri.lower().endswith((".csv", ".tsv")):
        raise LabelError(f"{first_export.uri} labels {file.uri} twice")
    for column in ("split", "scene"):
        if len({value.lower() for image in (first, second) if (value := getattr(image, column))}) > 1:
            raise LabelError(f"{second.source_location}: this image's rows differ in {column}")
    shapes = first.shapes + second.shapes
    return replace(first, shapes=shapes, split=first.split or second.split, scene=first.scene or second.scene)


def _infer_splits(labels_by_file: dict[FileInfo, tuple[_Export, AnnotatedImage]], resolver: SplitResolver) -> None:
    """Set the split of each image whose export states none, from a list of images or else from its directories."""
    directory_splits = {file: resolver.get_directory_split(file.uri) for file in labels_by_file}
    if set(directory_splits.values()) == {"train", None}:  # Such as cameras named "train" and "bus".
        directory_splits.clear()
    for file, (export, image) in labels_by_file.items():
        if image.split is None and export.label_format.is_per_image:
            image.split = resolver.get_listed_split(file.uri)
        image.split = image.split or directory_splits.get(file)


def _list_image_issues(
    file: FileInfo, image: AnnotatedImage, head_classes: frozenset[str], removed_count: int
) -> Iterator[DatasetIssue]:
    if removed_count:
        message = f"{image.source_location} has boxes with no width or height, which are not counted: {removed_count}"
        yield DatasetIssue("degenerate", file.uri, message)
    has_heads = any(normalize_class(shape.label) in head_classes for shape in image.shapes)
    if not has_heads and (image.may_be_unlabelled or image.shapes):
        cause = "only shapes of other classes" if image.shapes else "no shapes, and may not have been labelled"
        yield DatasetIssue("empty", file.uri, f"{image.source_location} has {cause}")


def _build_entry(
    file: FileInfo, export_uri: str, dataset: str, image: AnnotatedImage, head_classes: frozenset[str]
) -> DatasetEntry | None:
    """Return None if the entire image is an ignored region."""
    make_entry = partial(DatasetEntry, file, export_uri, dataset=dataset, split=image.split, scene=image.scene)
    used_classes = head_classes & {normalize_class(shape.label) for shape in image.shapes}
    if len(used_classes) == 1 and (person_labels := image.person_labels.get(min(used_classes))):
        if person_labels.is_entirely_ignored():
            return None
        return make_entry(person_labels.to_annotation, labels_version=person_labels.compute_version())
    annotation = Annotation(extract_heads(image, head_classes), size_hw=image.size_hw, is_upright=image.is_upright)
    # The version covers this image's labels alone, so that editing the export invalidates no other row.
    version = xxh3_64_hexdigest(
        annotation.points_xy.tobytes() + str(image.size_hw).encode() + b" upright" * image.is_upright
    )
    read_annotation = partial(_get_parsed_annotation, annotation)
    return make_entry(read_annotation, labels_version=version, points_hash=version if used_classes else "")


def _get_parsed_annotation(annotation: Annotation, label_uri: str) -> Annotation:
    return annotation
