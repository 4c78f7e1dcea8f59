"""Preprocessing labelled datasets, and predicting initial labels for new ones."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from headcount import storage
from headcount.api.validation import ExcessFailuresError, validate_range
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.types import ClassSelection, DatasetIssue
from headcount.devices import Device
from headcount.errors import ImageError, SettingsError, StorageError
from headcount.media.discovery import find_files, is_image
from headcount.progress import Progress, ProgressCallback, ignore_progress
from headcount.schemas.kernel import KernelConfig
from headcount.storage import Location

if TYPE_CHECKING:
    from headcount.pipelines.preprocess import PreprocessResult

logger = logging.getLogger(__name__)

_ISSUE_HEADINGS = {
    "broken": "Images excluded because they or their labels cannot be read",
    "unlabelled": "Images excluded because they have no labels",
    "orphan": "Label files without an image",
    "unread": "Files that were not read as labels",
    "empty": "Images assumed to contain no people",
    "duplicate": "Copies of other labelled images, which are excluded",
    "degenerate": "Images with boxes that have no area, which are not counted",
    "renamed": "Label files that name another image than the one with their stem",
    "leak": "Copies of test images, which training excludes",
    "outside": "Images with out-of-bounds points, which count as heads but are not in the density map",
}


@dataclass(frozen=True)
class PrelabelResult:
    """The images that `prelabel_images` labelled, of `available_image_count`, and the total of predicted heads."""

    image_uris: list[str]
    available_image_count: int
    head_count: int


def preprocess_dataset(
    source: Location,
    output_uri: Location,
    *,
    kernel: Literal["adaptive", "fixed", "perspective"] = "adaptive",
    sigma: float | None = None,
    k: int = 3,
    beta: float = 0.3,
    stride: int = 4,
    dataset: str | None = None,
    scene: str | None = None,
    label: ClassSelection = None,
    overwrite: bool = False,
    max_failed_fraction: float = 0.05,
    dry_run: bool = False,
    address: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> PreprocessResult:
    """Convert a labelled dataset to the density table at `output_uri`, on Ray Data.

    A later call processes only the images and labels that changed.
    Raises `ExcessFailuresError` if more than `max_failed_fraction` of the images fail.
    """
    from headcount.pipelines.preprocess import run_preprocessing  # Evaluation imports this module, and needs no Ray.

    validate_range("max_failed_fraction", max_failed_fraction, 0, 1)
    kernel_settings = {"kernel": kernel, "sigma": sigma, "k": k, "beta": beta, "stride": stride}
    result = run_preprocessing(
        source,
        output_uri,
        KernelConfig.validate_settings(kernel_settings, "preprocess"),
        dataset=dataset,
        scene=scene,
        label=label,
        overwrite=overwrite,
        max_failed_fraction=max_failed_fraction,
        dry_run=dry_run,
        address=address,
        progress=progress,
    )
    _log_dataset_issues(result.issues)
    if result.issues and not dry_run:
        logger.info("Every issue is listed in the table's _table.json.")
    if result.summary.error:
        raise ExcessFailuresError(result.summary.error, result)
    return result


def prelabel_images(
    image_directory: Location,
    output_uri: Location,
    *,
    model: Location = "default",
    max_images: int | None = None,
    label: str = "head",
    image_prefix: str | None = None,
    overwrite: bool = False,
    device: Device = "auto",
    progress: ProgressCallback = ignore_progress,
) -> PrelabelResult:
    """Write predicted head positions to a .xml file for CVAT, or a .json file for Label Studio.

    `max_images` selects evenly spaced images in name order. `image_prefix` is what Label Studio prepends to an
    image's relative path to load it. An unreadable image is logged and skipped.
    """
    from headcount.datasets.formats import cvat, label_studio
    from headcount.datasets.formats.shapes import AnnotatedImage, make_point
    from headcount.inference import Counter

    validate_range("max_images", max_images, 1)
    root, uri = storage.resolve_uri(image_directory), storage.resolve_uri(output_uri)
    if not uri.lower().endswith((".xml", ".json")):
        raise SettingsError(f"expected a .xml file for CVAT or a .json file for Label Studio, not {output_uri}")
    storage.validate_output_file(uri, overwrite=overwrite)
    image_uris = [file.uri for file in find_files([root], sort_by_name=True) if is_image(file.uri)]
    if not image_uris or not storage.is_directory(root):
        raise StorageError(f"expected a directory of image files in {root}")
    selected_count = min(max_images or len(image_uris), len(image_uris))
    counter, images = Counter(model, device=device), []
    for index in range(selected_count):
        image_uri = image_uris[int((index + 0.5) * len(image_uris) / selected_count)]
        try:
            result = counter.count(image_uri)
        except ImageError as error:
            logger.warning("skipped an image: %s", error)
        else:
            shapes = [make_point(label, x, y) for x, y in result.points_xy]
            relative_path = storage.escape_non_utf8(image_uri[len(root) + 1 :])
            images.append(AnnotatedImage(relative_path, image_uri, shapes, result.size_hw))
        progress(Progress(index + 1, selected_count, "images"))
    if not images:
        raise ImageError(f"none of the images in {root} can be read")
    if uri.lower().endswith(".xml"):
        storage.write_bytes(uri, cvat.write_predictions(images, label), overwrite=overwrite)
    else:
        prefix = label_studio.get_local_files_prefix(root) if image_prefix is None else image_prefix
        storage.write_bytes(uri, label_studio.write_predictions(images, label, prefix), overwrite=overwrite)
    head_count = sum(len(image.shapes) for image in images)
    return PrelabelResult([image.source_location for image in images], len(image_uris), head_count)


def open_labelled_images(
    data: Location, dataset: str | None, scene: str | None, label: ClassSelection
) -> LabelledImages:
    """Open a density table or a labelled dataset, filter it, and log its issues."""
    examples = LabelledImages.open(data, label).filter_entries(dataset=dataset, scene=scene)
    _log_dataset_issues(examples.issues)
    return examples


def _log_dataset_issues(issues: Sequence[DatasetIssue]) -> None:
    for kind, heading in _ISSUE_HEADINGS.items():
        if messages := [issue.message for issue in issues if issue.kind == kind]:
            max_logged = 20 if kind == "broken" else 3
            logger.warning("%s: %s", heading, f"{len(messages):,}")
            for message in messages[:max_logged]:
                logger.warning("  %s", message)
            if len(messages) > max_logged:
                logger.warning("  and %s more", f"{len(messages) - max_logged:,}")
