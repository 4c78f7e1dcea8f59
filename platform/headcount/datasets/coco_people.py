"""COCO's official layout: ROOT/annotations/person_keypoints_SPLITYEAR.json, with images in ROOT/SPLITYEAR/."""

import json
from collections.abc import Iterator
from typing import Any

from headcount import storage
from headcount.datasets.file_listing import FileListing, get_match_root
from headcount.datasets.head_estimation import PersonLabels, estimate_heads_by_image, is_person_category
from headcount.datasets.types import MAX_COORDINATE, DatasetEntry, DatasetIssue
from headcount.errors import LabelError
from headcount.storage import FileInfo

PEOPLE_DATASET, NEGATIVES_DATASET = "coco-people", "coco-negatives"


def find_coco_entries(listing: FileListing, selected_uri: str | None = None) -> Iterator[DatasetEntry]:
    """Yield the images of each subset that has been downloaded, or only those of the label file `selected_uri`."""
    for file, match in listing.match_files(r"annotations/person_keypoints_((train|val)\d{4})\.json"):
        if selected_uri not in (None, file.uri):
            continue
        images = {
            image.uri.rpartition("/")[2]: image
            for image, image_match in listing.match_images(f"{match[1]}/[^/]+")
            if get_match_root(image_match) == get_match_root(match)
        }
        if images:  # COCO's annotations archive contains every subset, including those that were not downloaded.
            yield from _read_subset(listing, file.uri, match[2].lower(), images)


def _read_subset(listing: FileListing, uri: str, split: str, images: dict[str, FileInfo]) -> Iterator[DatasetEntry]:
    try:
        labels_by_name = _read_labels(uri)
    except KeyError as error:
        raise LabelError(f"{uri}: an entry lacks the field {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise LabelError(f"{uri} is truncated, or not a valid COCO keypoints file ({error!s:.100})") from None
    if not labels_by_name:
        return
    for name, image in images.items():
        if name not in labels_by_name:
            listing.report_unlabelled(image)
            continue
        dataset, labels = labels_by_name[name]
        if not labels.is_entirely_ignored():
            yield DatasetEntry(
                image, uri, labels.to_annotation, dataset, split, labels_version=labels.compute_version()
            )
    if missing_names := labels_by_name.keys() - images.keys():  # One issue in total: a partial download may lack most.
        summary = f"{len(missing_names):,} of {len(labels_by_name):,} images are missing, such as {min(missing_names)}"
        listing.issues.append(DatasetIssue("orphan", uri, f"{uri}: {summary}"))


def _read_labels(uri: str) -> dict[str, tuple[str, PersonLabels]]:
    """Map each file name to its dataset name and labels. Return {} unless the only category is a person category."""
    document = json.loads(storage.read_bytes(uri), object_hook=_drop_segmentation)
    if len(categories := document["categories"]) != 1 or not is_person_category(categories[0]):
        return {}
    estimates_by_image = estimate_heads_by_image(categories[0], document["annotations"])
    labels_by_name = {}
    for image in document["images"]:
        name, size_hw = str(image["file_name"]), (int(image["height"]), int(image["width"]))
        if min(size_hw) < 1 or max(size_hw) >= MAX_COORDINATE:
            raise ValueError(f"the image {name} has a width or height below 1, or an implausibly large one")
        if (estimates := estimates_by_image.pop(image["id"], None)) is None:
            labels_by_name[name] = NEGATIVES_DATASET, PersonLabels(size_hw)
        else:
            labels_by_name[name] = PEOPLE_DATASET, PersonLabels.from_estimates(size_hw, estimates)
    if estimates_by_image:
        raise ValueError(f"an annotation has the image_id {next(iter(estimates_by_image))!r}, which is not listed")
    return labels_by_name


def _drop_segmentation(value: dict[str, Any]) -> dict[str, Any]:
    """Free the segmentation polygons during parsing, because they are most of the file."""
    value.pop("segmentation", None)
    return value
