"""Random choice of the image, position and scale of each training crop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcount.density.maps import SIGMA_METERS
from headcount.inference.multiscale import get_max_downscale_factor
from headcount.schemas.manifest import ModelConfig
from headcount.tables.density_table import ImageAnnotation
from headcount.training.recipe import Recipe
from headcount.training.recipe_tables import CropConfig, DatasetConfig

UNLABELLED = "unlabelled"  # The dataset and split of the images in `distillation.unlabelled_images`.
CACHE_BYTES = 2**31  # The limit on decoded images in each loader process.
_MIN_SHARD_IMAGES = 8  # Shards are sampled equally often, so smaller ones would weight their images unevenly.
_MAX_SHARD_IMBALANCE = 1.2  # The limit on the ratio of two shards' pixel counts.
_GROUP_PASSES = 16  # Each of up to 16 loader processes decodes a group again, so it is used for that many passes.
_MAX_UNCACHED_CROP_AREAS = 8  # Decoding an image of this many crops costs about as much as augmenting one crop.
_CANDIDATE_COUNT = 16
COUNT_BIN_COUNT = 7
_MAX_RETRIEVAL_ATTEMPTS = 100
# Negative images are oversampled by `negative_weight ** 0.35`. The loss weight supplies the remaining factor.
_NEGATIVE_SAMPLING_EXPONENT = 0.35
_NEGATIVE_SCALE_MULTIPLIER = 0.5


class CropSource(NamedTuple):
    annotation: ImageAnnotation
    scale: float
    sigma_range: tuple[float, float]
    position_xy: tuple[float, float]  # Uniform in [0, 1). `compute_crop_origin` converts it to pixels.


@dataclass(frozen=True)
class _ImagePool:
    annotations: list[ImageAnnotation]  # Sorted by size and count, so that strided shards have similar distributions.
    scale_range: tuple[float, float]
    sigma_range: tuple[float, float]
    shard_count: int
    mean_crop_count: float


class CropSampler:
    """Samples crops for (step, slot) pairs, where a slot is an index into the global batch.

    Each slot draws from its own shard of the images, so a rank decodes only the shards of its slots, and the global
    batch does not depend on the number of ranks. Large images that exceed CACHE_BYTES are used one group at a time.
    """

    def __init__(
        self, recipe: Recipe, config: ModelConfig, annotations: Sequence[ImageAnnotation], total_steps: int
    ) -> None:
        self._crops, self._config = recipe.crops, config
        names = {item.dataset for item in annotations}
        datasets = {name: dataset for name, dataset in recipe.datasets.items() if dataset.weight and name in names}
        self._pools = [
            _build_pool(recipe, dataset, [item for item in annotations if item.dataset == name])
            for name, dataset in datasets.items()
        ] or [_build_pool(recipe, DatasetConfig(weight=1), annotations)]
        self._cumulative_weights = np.cumsum([dataset.weight for dataset in datasets.values()] or [1.0])
        # Groups bias a run toward the last one, so images that are cheap to decode must not cause them.
        fits_in_cache = sum(3 * math.prod(item.size_hw) for item in annotations) <= CACHE_BYTES
        self._max_uncached_pixels = recipe.crops.size**2 * (1 if fits_in_cache else _MAX_UNCACHED_CROP_AREAS)
        pool_bytes = [
            sum(3 * math.prod(item.size_hw) for item in pool.annotations if self.is_cached(item))
            for pool in self._pools
        ]
        max_group_bytes = CACHE_BYTES // (len(pool_bytes) if sum(pool_bytes) > CACHE_BYTES else 1)
        self._group_counts = [max(1, math.ceil(size / max_group_bytes)) for size in pool_bytes]
        steps_per_cache_pass = CACHE_BYTES // (3 * recipe.batch_size * recipe.crops.size**2)
        self._group_steps = max(1, min(_GROUP_PASSES * steps_per_cache_pass, total_steps // max(self._group_counts)))
        self._shards: dict[tuple[int, int, int], tuple[list[ImageAnnotation], NDArray[np.float64]]] = {}

    def is_cached(self, annotation: ImageAnnotation) -> bool:
        """Return True if the image must stay in memory after it is decoded."""
        return math.prod(annotation.size_hw) > self._max_uncached_pixels

    def sample_pool_index(self, rng: np.random.Generator) -> int:
        return int(self._cumulative_weights.searchsorted(rng.random() * self._cumulative_weights[-1]))

    def sample_source(self, pool_index: int, step: int, slot: int, rng: np.random.Generator) -> CropSource:
        pool = self._pools[pool_index]
        annotations, cumulative_pixels = self._get_shard(pool_index, step, slot)
        annotation = annotations[cumulative_pixels.searchsorted(rng.random() * cumulative_pixels[-1])]
        # A large image is shown at every scale that the resize policy may count it at.
        downscale_factor = get_max_downscale_factor(self._config, annotation.size_hw)
        min_scale, max_scale = pool.scale_range[0] / downscale_factor, pool.scale_range[1]
        if self._crops.kind == "nine-patches":
            scale = 1.0
        elif self._crops.kind == "multi-scale":
            levels = np.arange(pool.scale_range[0], max_scale + 1e-6, 0.1)
            scale = float(rng.choice(levels, p=levels**2 / np.sum(levels**2)))  # Larger levels have more patches.
        else:
            if self._crops.negative_weight > 1 and is_negative(annotation):
                min_scale *= _NEGATIVE_SCALE_MULTIPLIER
            scale = min_scale * (max_scale / min_scale) ** rng.random()
        sigma_range = (pool.sigma_range[0] * downscale_factor, pool.sigma_range[1] * downscale_factor)
        position_xy = rng.random(), rng.random()
        factor = self._get_perspective_scale(annotation, position_xy[1])
        return CropSource(annotation, scale * factor, (sigma_range[0] / factor, sigma_range[1] / factor), position_xy)

    def sample_weighted_source(
        self, pool_index: int, step: int, slot: int, rng: np.random.Generator
    ) -> tuple[CropSource, float]:
        """Return a source and its loss weight, by resampled importance sampling.

        Crowded crops are drawn more often and weighted less, so `importance_exponent` leaves the loss unbiased.
        `sparsity_exponent` is deliberately not compensated.
        """
        crops = self._crops
        if crops.count_histogram:
            return self._retrieve_source(pool_index, step, slot, rng), 1.0
        if not crops.importance_exponent and not crops.sparsity_exponent and crops.negative_weight == 1:
            return self.sample_source(pool_index, step, slot, rng), 1.0
        sources = [self.sample_source(pool_index, step, slot, rng) for _ in range(_CANDIDATE_COUNT)]
        smoothed_counts = np.array([count_heads(crops, source) for source in sources], np.float64)
        smoothed_counts += 0.3 * self._pools[pool_index].mean_crop_count + 1e-3
        class_weights = np.array([crops.negative_weight if is_negative(item.annotation) else 1 for item in sources])
        proposal = smoothed_counts**crops.importance_exponent * class_weights**_NEGATIVE_SAMPLING_EXPONENT
        cumulative = (proposal / smoothed_counts**crops.sparsity_exponent).cumsum()
        index = int(cumulative.searchsorted(rng.random() * cumulative[-1]))
        return sources[index], float(class_weights[index] * proposal.mean() / proposal[index])

    def _get_perspective_scale(self, annotation: ImageAnnotation, position_y: float) -> float:
        """Return the factor that resizes the row at `position_y` to the network's `pixels_per_meter`, or 1."""
        tile_pixels_per_meter, height = self._config.input_spec.pixels_per_meter, annotation.size_hw[0]
        if tile_pixels_per_meter and self._config.perspective:
            return tile_pixels_per_meter / (height * float(np.interp(position_y, (0, 1), self._config.perspective)))
        if tile_pixels_per_meter and (pixels_per_meter := get_pixels_per_meter(annotation)) is not None:
            nearest_index = np.abs(annotation.heads_xy[:, 1] - position_y * height).argmin()
            return tile_pixels_per_meter / max(float(pixels_per_meter[nearest_index]), 1)
        return 1

    def _retrieve_source(self, pool_index: int, step: int, slot: int, rng: np.random.Generator) -> CropSource:
        """Draw a bin from `count_histogram`, and return a crop in that bin, or else in the nearest bin found."""
        histogram = np.array(self._crops.count_histogram)
        expected_bin, sources_by_distance = rng.choice(len(histogram), p=histogram / histogram.sum()), {}
        for _ in range(_MAX_RETRIEVAL_ATTEMPTS):
            source = self.sample_source(pool_index, step, slot, rng)
            sources_by_distance[abs(get_count_bin(count_heads(self._crops, source)) - expected_bin)] = source
            if 0 in sources_by_distance:
                break
        return sources_by_distance[min(sources_by_distance)]

    def _get_shard(self, pool_index: int, step: int, slot: int) -> tuple[list[ImageAnnotation], NDArray[np.float64]]:
        pool, group_count = self._pools[pool_index], self._group_counts[pool_index]
        key = (pool_index, slot % pool.shard_count, step // self._group_steps % group_count)
        if key not in self._shards:
            shard = pool.annotations[key[1] :: pool.shard_count]
            shard = shard[key[2] % len(shard) :: group_count]
            is_uniform = self._crops.kind == "nine-patches"
            self._shards[key] = shard, np.cumsum([1.0 if is_uniform else math.prod(item.size_hw) for item in shard])
        return self._shards[key]


def get_count_bin(count: float) -> int:
    return min(COUNT_BIN_COUNT - 1, int(2 * math.log1p(count)))


def get_pixels_per_meter(annotation: ImageAnnotation) -> NDArray[np.float64] | None:
    """Return the perspective map's value at each head, or None if the table has no such map or the image no head."""
    is_known = annotation.kernel == "perspective" and len(annotation.sigmas)
    return annotation.sigmas / SIGMA_METERS if is_known else None


def is_labelled(annotation: ImageAnnotation) -> bool:
    return annotation.split != UNLABELLED


def is_negative(annotation: ImageAnnotation) -> bool:
    """Return True if the whole image is known to contain no people."""
    return not annotation.count and annotation.roi is None and is_labelled(annotation)


def compute_crop_origin(kind: str, position: float, image_length: float, crop_length: float) -> float:
    """Convert a uniform `position` in [0, 1) to a crop's start along one axis. Lengths are in image pixels."""
    max_origin = max(image_length - crop_length, 0)
    if kind == "nine-patches":
        return math.floor(int(3 * position) * max_origin / 2)
    if kind == "multi-scale":
        step = crop_length / 2
        return min(int(position * (math.ceil(max_origin / step) + 1)) * step, max_origin)
    # The range extends past the borders and is clamped. Otherwise border pixels would rarely be sampled.
    return min(max(position * (max_origin + crop_length / 2) - crop_length / 4, 0), max_origin)


def count_heads(crops: CropConfig, source: CropSource) -> int:
    (height, width), (x, y) = source.annotation.size_hw, source.annotation.heads_xy.T
    side = crops.size / source.scale
    crop_width, crop_height = (width // 2, height // 2) if crops.kind == "nine-patches" else (side, side)
    left = compute_crop_origin(crops.kind, source.position_xy[0], width, crop_width)
    top = compute_crop_origin(crops.kind, source.position_xy[1], height, crop_height)
    return int(np.count_nonzero((x >= left) & (x < left + crop_width) & (y >= top) & (y < top + crop_height)))


def _build_pool(recipe: Recipe, dataset: DatasetConfig, annotations: Sequence[ImageAnnotation]) -> _ImagePool:
    ordered = sorted(annotations, key=lambda item: (math.prod(item.size_hw), item.count, item.sha256))
    pixel_counts = [math.prod(item.size_hw) for item in ordered]

    def is_balanced(shard_count: int) -> bool:
        totals = [sum(pixel_counts[index::shard_count]) for index in range(shard_count)]
        return max(totals) <= _MAX_SHARD_IMBALANCE * min(totals)

    candidates = range(min(recipe.batch_size, max(1, len(ordered) // _MIN_SHARD_IMAGES)), 0, -1)
    shard_count = next(count for count in candidates if recipe.batch_size % count == 0 and is_balanced(count))
    people_per_pixel = sum(item.count for item in annotations) / sum(pixel_counts)
    return _ImagePool(
        ordered,
        dataset.scale_range or recipe.crops.scale_range,
        dataset.sigma_range or recipe.sigma_range,
        shard_count,
        people_per_pixel * recipe.crops.size**2,
    )
