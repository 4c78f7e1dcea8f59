"""Validating a dataset entry against its image, and building its row of the density table."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from headcount import storage
from headcount.datasets.head_estimation import build_roi_from_ignored_boxes
from headcount.datasets.types import Annotation, DatasetEntry
from headcount.density.maps import (
    EDGE_TOLERANCE,
    compute_head_sigmas,
    is_inside_image,
    render_density,
    sample_grid,
    select_heads_inside,
)
from headcount.errors import ImageError, LabelError
from headcount.media.discovery import validate_file_size
from headcount.media.image_decoder import DecodedImage, decode_image
from headcount.media.roi import Mask, compute_cell_coverage, encode_mask
from headcount.schemas.kernel import KernelConfig

# For each EXIF orientation that transposes the image: whether x and y are reversed after the transposition.
_REVERSED_AXES = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def compute_inputs_hash(entry: DatasetEntry, kernel: KernelConfig) -> str:
    """Hash every input of an entry's row, without opening a file. Tables store it, so the value must not change."""
    labels = (entry.label_uri, *entry.auxiliary_uris, entry.labels_version, entry.dataset, entry.scene, entry.split)
    settings = (kernel.kernel, kernel.sigma, kernel.k, kernel.beta, kernel.stride)
    return xxh3_128_hexdigest(ascii((entry.image.uri, entry.image.version, *labels, *settings)).encode())


def build_density_row(entry: DatasetEntry, kernel: KernelConfig) -> tuple[dict[str, Any], DecodedImage]:
    """Return the entry's row, as values by column name, and its decoded image."""
    if entry.image.uri != (escaped_uri := storage.escape_non_utf8(entry.image.uri)):
        raise ImageError(f"{escaped_uri}: the name is not UTF-8, so it cannot be stored in a table")
    annotation = entry.read_annotation(entry.label_uri)
    try:
        validate_file_size(entry.image.size)
        data = storage.read_bytes(entry.image.uri)
        image = decode_image(data)
        size_hw = image.size_hw
        labelled_size_hw = _get_labelled_size(annotation, image)
        points_xy = _transform_to_image(annotation.points_xy, labelled_size_hw, image)
        _validate_coordinates(points_xy, size_hw)
        heads_xy = select_heads_inside(points_xy, size_hw)
        if annotation.sigmas is None:
            sigmas = compute_head_sigmas(heads_xy, size_hw, kernel, annotation.perspective)
        else:
            scale = math.sqrt(math.prod(size_hw) / math.prod(annotation.size_hw or size_hw))
            sigmas = scale * annotation.sigmas[is_inside_image(points_xy, size_hw)]
        density = render_density(heads_xy, sigmas, size_hw, kernel.stride)
        roi = _build_roi(replace(annotation, size_hw=labelled_size_hw), image, heads_xy, sigmas)
        if roi is not None:
            density *= compute_cell_coverage(roi, size_hw, kernel.stride)
            if not roi.any():
                raise LabelError("its region of interest is empty")
    except ImageError as error:
        raise type(error)(f"{entry.image.uri}: {error}") from None
    except LabelError as error:
        raise LabelError(f"{entry.label_uri}: {error}") from None
    row = {
        "uri": entry.image.uri,
        "version": entry.image.version,
        "sha256": hashlib.sha256(data).hexdigest(),
        "inputs_hash": compute_inputs_hash(entry, kernel),
        "dataset": entry.dataset,
        "scene": entry.scene,
        "split": entry.split,
        "width": size_hw[1],
        "height": size_hw[0],
        "count": len(points_xy),
        "points_outside": len(points_xy) - len(heads_xy),
        "points_xy": heads_xy.astype(np.float32).ravel(),
        "sigmas": sigmas.astype(np.float32),
        "density": density.ravel(),
        "density_height": density.shape[0],
        "density_width": density.shape[1],
        "roi": None if roi is None else encode_mask(roi),
        "roi_count": None if roi is None else int(sample_grid(roi, heads_xy).sum()),
    }
    return row, image


def _build_roi(
    annotation: Annotation, image: DecodedImage, heads_xy: NDArray[np.float64], sigmas: NDArray[np.float64]
) -> Mask | None:
    if annotation.roi_polygon_xy is not None:
        from skimage.draw import polygon2mask  # Slow to import.

        return np.asarray(polygon2mask(image.size_hw, annotation.roi_polygon_xy[:, ::-1] - 0.5))  # Pixel centers.
    if annotation.ignored_boxes_xyxy is not None and len(annotation.ignored_boxes_xyxy):
        corners_xy = _transform_to_image(annotation.ignored_boxes_xyxy.reshape(-1, 2), annotation.size_hw, image)
        boxes_xyxy = np.sort(corners_xy.reshape(-1, 2, 2), axis=1).reshape(-1, 4)  # A rotation swaps the corners.
        roi = build_roi_from_ignored_boxes(boxes_xyxy, heads_xy, sigmas, image.size_hw)
        return None if roi.all() else roi
    return annotation.roi


def _get_labelled_size(annotation: Annotation, image: DecodedImage) -> tuple[float, float] | None:
    """Return the size of the coordinate system of the points.

    Some exporters state the size of the stored pixels, although the points are on the upright image. The reader
    knows that for Label Studio. For any other tool, the evidence is a point that fits only the upright size.
    """
    size_hw = annotation.size_hw
    if size_hw is None or image.orientation not in _REVERSED_AXES:
        return size_hw
    if (size_hw[0] > size_hw[1]) == (image.size_hw[0] > image.size_hw[1]):
        return size_hw
    fits_stated, fits_upright = (
        ((annotation.points_xy <= np.add(size[::-1], EDGE_TOLERANCE)).all()) for size in (size_hw, size_hw[::-1])
    )
    return size_hw[::-1] if annotation.is_upright or (fits_upright and not fits_stated) else size_hw


def _transform_to_image(
    points_xy: NDArray[np.float64], labelled_size_hw: tuple[float, float] | None, image: DecodedImage
) -> NDArray[np.float64]:
    """Map points to the upright image, from a resized copy or from a display that ignored a 90° EXIF rotation."""
    if labelled_size_hw is None or labelled_size_hw == image.size_hw:
        return points_xy
    (labelled_height, labelled_width), (height, width) = labelled_size_hw, image.size_hw
    normalized_xy = points_xy / (labelled_width, labelled_height)
    aspect_ratio = width / height
    if math.isclose(labelled_width / labelled_height, aspect_ratio, rel_tol=0.01):
        return np.asarray(normalized_xy * (width, height))
    if image.orientation in _REVERSED_AXES and math.isclose(
        labelled_height / labelled_width, aspect_ratio, rel_tol=0.01
    ):
        transposed_xy = normalized_xy[:, ::-1]
        transposed_xy = np.where(_REVERSED_AXES[image.orientation], 1 - transposed_xy, transposed_xy)
        return np.asarray(transposed_xy * (width, height))
    raise LabelError(f"it labels a {labelled_width:g}×{labelled_height:g} image, but the image is {width}×{height}")


def _validate_coordinates(points_xy: NDArray[np.float64], size_hw: tuple[int, int]) -> None:
    """Raise `LabelError` if the points seem to be in another coordinate system. A few outliers are accepted."""
    point_count = len(points_xy)
    if point_count > 1 and points_xy.max() <= 1 and (points_xy % 1).any():
        raise LabelError("no coordinate is above 1, so they are probably normalized to fractions; expected pixels")
    outside_count = point_count - int(is_inside_image(points_xy, size_hw).sum())
    summary = f"{outside_count} of {point_count} points are outside the {size_hw[1]}×{size_hw[0]} image"
    if outside_count > max(1, point_count / 10) and is_inside_image(points_xy[:, ::-1], size_hw).all():
        raise LabelError(
            f"{summary}, and all would fit if transposed: x and y are probably swapped, "
            "or the labels were made on another image size"
        )
    if outside_count > max(2, point_count / 2):
        raise LabelError(
            f"{summary}: the image was probably resized or renamed, so the labels were made on another image size"
        )
