"""Label Studio's JSON: a list of tasks, with coordinates in percent of the image's size."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

from headcount.datasets.formats.reader import LabelFile, LabelFormat
from headcount.datasets.formats.shapes import PREDICTION_MARKER, AnnotatedImage, Shape, parse_number, parse_size
from headcount.errors import LabelError
from headcount.media.discovery import IMAGE_SUFFIX

_LOCAL_FILES_PREFIX = "/data/local-files/?d="
_BUCKET_SCHEMES = ("s3://", "gs://")
_NON_SHAPE_TYPES = ("relation", "choices", "textarea", "rating", "number", "taxonomy", "datetime", "labels")


def read_images(file: LabelFile) -> Iterator[AnnotatedImage]:
    uri, document = file.uri, file.json
    for task in document if isinstance(document, list) else [document]:
        if not isinstance(task, dict):
            return
        if "annotation_id" in task:
            raise LabelError(f"{uri} is Label Studio's JSON-MIN, which omits skipped tasks; export it as JSON")
        annotations = task.get("annotations", ()) if isinstance(task.get("data"), dict) else ()
        # A task that was skipped, or that has only predictions, is unlabelled.
        if submitted := [annotation for annotation in annotations if not annotation.get("was_cancelled")]:
            ground_truth = [annotation for annotation in submitted if annotation.get("ground_truth")]
            yield _parse_task(uri, task["data"], ground_truth or submitted)


def _parse_task(uri: str, data: dict[str, Any], annotations: list[Any]) -> AnnotatedImage:
    url = _find_image_url(uri, data)
    upload = re.search(r"(?:^|/)upload/\d+/([^/?]+)", url) if not url.startswith(_BUCKET_SCHEMES) else None
    name, *aliases = [unquote(upload[1])] if upload else _list_candidate_names(url)
    image = AnnotatedImage(name, f"{uri}, task {name}", aliases=tuple(aliases), is_upload=bool(upload))
    if len(annotations) > 1:
        raise LabelError(
            f"{image.source_location}: it has {len(annotations)} annotations; keep one, or mark one as ground truth"
        )
    results = annotations[0]["result"]
    labels_by_id = {result["id"]: result["value"]["labels"] for result in results if result["type"] == "labels"}
    for result in results:
        if result["type"] in _NON_SHAPE_TYPES:
            continue
        if result.get("image_rotation"):
            raise LabelError(
                f"{image.source_location}: the image was rotated in Label Studio; undo the rotation, and submit again"
            )
        image.size_hw = parse_size(result["original_height"], result["original_width"])
        for label in result["value"].get(result["type"]) or labels_by_id.get(result.get("id")) or [""]:
            image.shapes.append(_parse_shape(str(label), result))
    return image


def _find_image_url(uri: str, data: dict[str, Any]) -> str:
    """Return the task's image. The labelling interface chooses its key, and the export does not state which."""
    if "image" in data or len(data) == 1:
        return str(data.get("image", next(iter(data.values()))))
    pattern = re.compile(rf"{IMAGE_SUFFIX}(\?|$)", re.IGNORECASE)
    urls = {value for value in data.values() if isinstance(value, str) and pattern.search(value)}
    if len(urls) > 1:  # A bare file name is metadata.
        urls = {url for url in urls if "/" in url}
    if len(urls) != 1:
        raise LabelError(
            f"{uri}: expected one image among a task's data keys {list(data)!s:.100}; name its key 'image'"
        )
    return urls.pop()


def _list_candidate_names(url: str) -> list[str]:
    """List the file names that the URL of an image that was not uploaded may refer to."""
    if url.startswith(_BUCKET_SCHEMES):
        return ["/" + url.partition("://")[2]]
    path = url.partition(_LOCAL_FILES_PREFIX)[2] or re.sub(r"^\w+://[^/]*|\?.*", "", url)
    return ["/" + unquote(path).lstrip("/"), "/" + path.lstrip("/")]


def _parse_shape(label: str, result: dict[str, Any]) -> Shape:
    shape_type, value = result["type"].removesuffix("labels"), result["value"]
    if shape_type not in ("keypoint", "ellipse", "rectangle"):
        return Shape(label, f"a {shape_type}")
    scale_x, scale_y = parse_number(result["original_width"]) / 100, parse_number(result["original_height"]) / 100
    x, y = parse_number(value["x"]) * scale_x, parse_number(value["y"]) * scale_y
    if shape_type != "rectangle":
        return Shape(label, "point", x, y)
    width, height = parse_number(value["width"]) * scale_x, parse_number(value["height"]) * scale_y
    angle = math.radians(parse_number(value.get("rotation", 0)))  # Clockwise, about the top-left corner.
    cos, sin = math.cos(angle) / 2, math.sin(angle) / 2
    return Shape(label, "box", x + width * cos - height * sin, y + width * sin + height * cos, width, height)


def get_local_files_prefix(directory: str) -> str:
    """Return the URL prefix of the images in `directory`: its S3 URI, or a local files URL relative to its parent."""
    if directory.startswith("s3://"):
        return f"{directory}/"
    return f"{_LOCAL_FILES_PREFIX}{quote(directory.rpartition('/')[2])}/"


def write_predictions(images: Sequence[AnnotatedImage], label: str, image_prefix: str) -> bytes:
    """Serialize `images` as tasks whose predictions are keypoints of class `label`."""
    tasks = []
    for image in images:
        height, width = image.size_hw or (0, 0)
        common_fields = {"type": "keypointlabels", "from_name": "heads", "to_name": "image", "image_rotation": 0}
        common_fields |= {"original_width": width, "original_height": height}
        values = (
            {"x": 100 * shape.x / width, "y": 100 * shape.y / height, "width": 0.5, "keypointlabels": [label]}
            for shape in image.shapes
        )
        result = [{"id": f"head{index}", **common_fields, "value": value} for index, value in enumerate(values)]
        url = image_prefix + (image.name if image_prefix.startswith("s3://") else quote(image.name))
        tasks.append({"data": {"image": url}, "predictions": [{"model_version": PREDICTION_MARKER, "result": result}]})
    return json.dumps(tasks).encode()


FORMAT = LabelFormat("Label Studio", (".json",), read_images)
