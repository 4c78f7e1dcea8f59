"""Scoring a Counter on labelled images."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from headcount.cameras.config import Camera, Cameras
from headcount.datasets.dataset import LabelledImage
from headcount.density.maps import sample_grid
from headcount.errors import ImageError
from headcount.evaluation.metrics import GAME_LEVELS, compute_game, compute_region_errors
from headcount.evaluation.results import ImageScore as ImageScore
from headcount.inference import Counter
from headcount.media.roi import Mask, load_mask
from headcount.tables.density_table import ImageAnnotation

if TYPE_CHECKING:
    from headcount.cameras.geometry import ZoneGeometry

_HASH_PREFIX_LENGTH = 12  # Hex digits in each of `Provenance.training_image_hashes`.


def score_images(
    counter: Counter, examples: Iterable[LabelledImage], cameras: Cameras | None = None
) -> Iterator[ImageScore]:
    """Yield the score of each example, in order. A camera's masks apply to the labels as well as the prediction."""
    manifest = counter.model.manifest
    training_hashes = frozenset(manifest.provenance.training_image_hashes or ())
    for annotation, image in examples:
        roi = None if annotation.roi is None else load_mask(annotation.roi)
        camera = None if cameras is None else cameras.match_camera(annotation.uri)
        try:
            result = counter.count(image, roi, camera=camera)
        except ImageError as error:
            raise ImageError(f"{annotation.uri}: {error}") from None
        heads_xy, true_count, true_zone_counts = select_scored_heads(annotation, roi, camera)
        zone_scores = [
            ImageScore(annotation.uri, f"{camera.name}/{name}", true_zone_counts[name], zone.count)
            for name, zone in result.zones.items()
            if camera
        ]
        stride = manifest.network.stride
        yield ImageScore(
            annotation.uri,
            annotation.group,
            true_count,
            result.count,
            tuple(compute_game(result.density, stride, heads_xy, annotation.size_hw, level) for level in GAME_LEVELS),
            result.interval,
            annotation.sha256[:_HASH_PREFIX_LENGTH] in training_hashes if training_hashes else None,
            tuple(zone_scores),
            compute_region_errors(result.density, stride, heads_xy, annotation.size_hw, GAME_LEVELS[-1]),
        )


def select_scored_heads(
    annotation: ImageAnnotation, roi: Mask | None, camera: Camera | None
) -> tuple[NDArray[np.float64], int, dict[str, int]]:
    """Return the heads inside `roi` and outside the camera's masks, the true count, and each zone's true count."""
    heads_xy = annotation.heads_xy
    if roi is not None:
        heads_xy = heads_xy[sample_grid(roi, heads_xy) > 0]
    if not (camera and camera.geometry):
        return heads_xy, annotation.count, {}
    is_counted, zone_counts = _assign_heads_to_zones(camera.geometry, heads_xy, annotation.size_hw)
    return heads_xy[is_counted], annotation.count - int((~is_counted).sum()), zone_counts


def _assign_heads_to_zones(
    geometry: ZoneGeometry, heads_xy: NDArray[np.float64], size_hw: tuple[int, int]
) -> tuple[NDArray[np.bool_], dict[str, int]]:
    """Return which heads are outside the camera's masks, and the number of heads in each zone.

    The heads are rasterized at stride 1, so that the same code divides the labels and the predictions.
    A head outside the image is assigned to the nearest pixel.
    """
    columns, rows = np.clip(heads_xy, 0, (size_hw[1] - 1, size_hw[0] - 1)).astype(np.intp).T
    head_map = np.zeros(size_hw, np.float32)
    np.add.at(head_map, (rows, columns), 1)
    masked_map, zone_counts = geometry.split_density(head_map, size_hw, 1)
    is_counted = masked_map[rows, columns] >= head_map[rows, columns] / 2
    return is_counted, {name: round(count) for name, count in zone_counts.items()}
