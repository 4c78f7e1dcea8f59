"""COCO JSON: head boxes, one keypoint for each head, or people with the 17 body keypoints."""

from collections.abc import Iterator
from typing import Any

from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import (
    AnnotatedImage,
    Shape,
    find_split,
    make_box,
    make_point,
    normalize_class,
    parse_number,
    parse_size,
    parse_split,
)
from headcount.datasets.head_estimation import PersonLabels, estimate_heads_by_image, is_person_category
from headcount.errors import LabelError


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    uri, document = file.uri, file.json
    if not isinstance(document, dict) or not {"images", "annotations", "categories"} <= document.keys():
        return
    is_label_studio = isinstance(info := document.get("info"), dict) and info.get("contributor") == "Label Studio"
    images, annotations = _index_images(uri, document["images"], is_label_studio), document["annotations"]
    categories = {category["id"]: category for category in document["categories"]}
    labels = {category_id: str(category["name"]) for category_id, category in categories.items()}
    skeleton_ids = {
        annotation["category_id"] for annotation in annotations if len(annotation.get("keypoints") or ()) > 3
    }
    person_categories = {
        category_id: category
        for category_id, category in categories.items()
        if category_id in skeleton_ids and is_person_category(category)
    }
    for annotation in annotations:
        for key, known_ids in (("image_id", images), ("category_id", labels)):
            if annotation[key] not in known_ids:
                raise LabelError(f"{uri}: an annotation has the {key} {annotation[key]!r:.40}, which is not listed")
        label, shapes = labels[annotation["category_id"]], images[annotation["image_id"]].shapes
        if annotation["category_id"] in person_categories:
            shapes.append(Shape(label, "person"))
        else:
            shapes += _parse_shapes(label, annotation, categories[annotation["category_id"]])
    if is_label_studio or any(category.get("supercategory") == "default" for category in categories.values()):
        _mark_merged_keypoints(list(images.values()))
    for category_id, category in person_categories.items():
        label = normalize_class(labels[category_id])
        used_ids = {annotation["category_id"] for annotation in annotations}
        if any(normalize_class(labels[other_id]) == label for other_id in used_ids - {category_id}):
            raise LabelError(f"{uri}: two categories are named {label!r:.40}, and one has body keypoints; rename one")
        for image_id, estimates in estimate_heads_by_image(category, annotations).items():
            images[image_id].person_labels[label] = PersonLabels.from_estimates(images[image_id].size_hw, estimates)
    yield from images.values()


def _index_images(uri: str, records: list[dict[str, Any]], is_label_studio: bool) -> dict[Any, AnnotatedImage]:
    directory_name, file_name = uri.split("/")[-2:]  # As in instances_val2017.json, or valid/_annotations.coco.json.
    split = find_split(file_name) or parse_split(directory_name)
    images = {}
    for record in records:
        if record["id"] in images:
            raise LabelError(f"{uri}: two images have the id {record['id']!r:.40}")
        name, size_hw = record["file_name"], parse_size(record.get("height"), record.get("width"))
        image = AnnotatedImage(name, f"{uri}, image {name}", [], size_hw, split, may_be_unlabelled=True)
        # Label Studio takes the size from the stored pixels, and the coordinates from the upright image.
        image.is_upload = image.is_upright = is_label_studio
        images[record["id"]] = image
    return images


def _parse_shapes(label: str, annotation: dict[str, Any], category: dict[str, Any]) -> list[Shape]:
    keypoints = annotation.get("keypoints") or ()
    if annotation.get("iscrowd"):
        return [Shape(label, "a crowd region (iscrowd), which has no count")]
    # Several keypoints are separate heads if the category gives them all one name, and a skeleton otherwise.
    if len(keypoints) > 3 and len({str(name).casefold() for name in category.get("keypoints") or ()}) != 1:
        return [Shape(label, f"a skeleton of {len(keypoints) // 3} keypoints, not named as COCO's 17 body keypoints")]
    triples = zip(keypoints[::3], keypoints[1::3], keypoints[2::3], strict=True)
    points = [make_point(label, x, y) for x, y, visibility in triples if parse_number(visibility)]
    if points or len(keypoints) > 3:
        return points
    x, y, width, height = map(parse_number, annotation["bbox"])
    return [make_box(label, x, y, x + width, y + height)]


def _mark_merged_keypoints(images: list[AnnotatedImage]) -> None:
    """Mark the points as unsupported if Label Studio kept only each image's last keypoint of each label."""
    if all(sum(shape.kind == "point" for shape in image.shapes) <= 1 for image in images):
        cause = "one keypoint, because Label Studio's COCO export keeps only an image's last one; export it as JSON"
        for image in images:
            image.shapes = [shape._replace(kind=cause) if shape.kind == "point" else shape for shape in image.shapes]


FORMAT = LabelFormat("COCO", (".json",), read_images)
