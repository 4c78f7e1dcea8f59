"""The cross-scene counter's adaptation: retrieving labelled patches that resemble those of an unlabelled camera."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import linear_regression

import numpy as np

from headcount.errors import SettingsError
from headcount.inference.perspective import iter_bands
from headcount.inference.result import CountResult
from headcount.models.model_directory import Model
from headcount.schemas.manifest import ModelConfig
from headcount.tables.density_table import ImageAnnotation
from headcount.training.crop_sampler import COUNT_BIN_COUNT, get_count_bin, get_pixels_per_meter

_SCENE_COUNT = 20
_PERSON_HEIGHT_M = 1.75


def set_perspective(model: Model, person_heights: tuple[float, float] | None) -> Model:
    """Return `model` for a camera where an adult is `person_heights` of the frame's height at its top and bottom."""
    if person_heights is None:
        return model
    config = model.manifest.network
    if not config.input_spec.pixels_per_meter:
        raise SettingsError(f"person_heights needs a patch network such as cross-scene, not {config.architecture}")
    if not all(0.01 <= height <= 2 for height in person_heights):
        raise SettingsError(
            f"person_heights are fractions of the frame's height, from 0.01 to 2, not {list(person_heights)}"
        )
    config = config.model_copy(update={"perspective": tuple(height / _PERSON_HEIGHT_M for height in person_heights)})
    return replace(model, manifest=model.manifest.model_copy(update={"network": config}))


def select_similar_scenes(annotations: Sequence[ImageAnnotation], config: ModelConfig) -> list[ImageAnnotation]:
    """Keep the 20 scenes whose perspective has the nearest vertical slope, which stands for the camera's tilt.

    Every image is kept if the camera or the data has no perspective.
    """
    heads_by_scene: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for item in annotations:
        if item.split != "test" and (pixels_per_meter := get_pixels_per_meter(item)) is not None:
            heads_by_scene[item.group] += zip(item.heads_xy[:, 1], pixels_per_meter, strict=True)
    slopes = {
        scene: linear_regression(*zip(*heads, strict=True)).slope
        for scene, heads in heads_by_scene.items()
        if len({y for y, _ in heads}) > 1
    }
    if not config.perspective or not slopes:
        return list(annotations)
    camera_slope = config.perspective[1] - config.perspective[0]
    scenes = sorted(slopes, key=lambda scene: abs(slopes[scene] - camera_slope))[:_SCENE_COUNT]
    return [item for item in annotations if item.group in scenes or item.split == "test"]


def compute_count_histogram(results: Sequence[CountResult], config: ModelConfig, crop_size: int) -> tuple[float, ...]:
    """Return the fraction of the frames' patches in each bin of predicted count."""
    histogram = np.zeros(COUNT_BIN_COUNT)
    for result in results:
        side = max(1, crop_size // config.stride)
        bands = [slice(top, top + side) for top in range(0, max(1, len(result.density) - side + 1), side)]
        if config.perspective:
            bands = [rows for rows, _ in iter_bands(config, result.size_hw[0])]
        for rows in bands:
            column_counts, width = result.density[rows].sum(axis=0), rows.stop - rows.start
            for left in range(0, max(1, len(column_counts) - width + 1), width):
                histogram[get_count_bin(float(column_counts[left : left + width].sum()))] += 1
    return tuple((histogram / histogram.sum()).round(4).tolist())
