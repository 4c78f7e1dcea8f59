"""Training batches. Each crop is a pure function of the recipe, the data, its step and its slot in the batch."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from headcount.datasets.image_loader import load_annotated_image
from headcount.errors import HeadcountError
from headcount.inference.tiling import PADDING_VALUE
from headcount.media.roi import load_mask
from headcount.schemas.manifest import ModelConfig
from headcount.tables.density_table import ImageAnnotation
from headcount.training.augmentation import apply_photometric_augmentation, augment_negative_image, repeat_patch
from headcount.training.crop_extractor import HEAD_FIELD_COUNT, Region, extract_region, sample_transform
from headcount.training.crop_sampler import CACHE_BYTES, CropSampler, CropSource, is_labelled, is_negative
from headcount.training.recipe import Recipe
from headcount.training.textures import is_smooth, overlay_textures, scatter_discs
from headcount.training.thinning import thin_crowd

_MIN_MOSAIC_GAP = 32  # Pixels. A narrower remainder of the crop stays padding.
_SAME_DATASET_PROBABILITY = 0.7  # For each region of a mosaic after the first.
_CachedImage = tuple[NDArray[np.uint8], NDArray[np.uint8] | None]  # RGB, and the region of interest.


class Batch(NamedTuple):
    pixels: Tensor  # uint8 (crops, height, width, 3)
    heads: Tensor  # (crops, heads, HEAD_FIELD_COUNT), padded with heads of weight 0
    mask: Tensor  # (crops, 1, rows, columns): the labelled fraction of each cell
    weight: Tensor  # (crops,)
    teacher_pixels: Tensor  # The first crops, which the teacher sees, before photometric augmentation


class CropBatches(Dataset[Batch | HeadcountError]):
    """Maps a step to one rank's part of its batch."""

    def __init__(
        self,
        recipe: Recipe,
        config: ModelConfig,
        annotations: Sequence[ImageAnnotation],
        total_steps: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._recipe, self._crops, self._stride = recipe, recipe.crops, config.stride
        self._alignment = math.lcm(config.stride, config.input_spec.alignment)
        self._crop_size = config.input_spec.tile_size or max(1, recipe.crops.size // self._alignment) * self._alignment
        self._sampler = CropSampler(recipe, config, list(filter(is_labelled, annotations)), total_steps)
        self._negatives = list(filter(is_negative, annotations))
        self._teacher_sampler, self._teacher_slot_count = self._sampler, 0
        if recipe.distillation:
            self._teacher_sampler = CropSampler(recipe, config, annotations, total_steps)
            self._teacher_slot_count = math.ceil(recipe.distillation.batch_fraction * recipe.batch_size)
        self._slots = range(rank, recipe.batch_size, world_size)
        self._cache: OrderedDict[str, _CachedImage] = OrderedDict()
        self._cached_bytes = 0

    def __getitem__(self, step: int) -> Batch | HeadcountError:
        try:
            return self.build_batch(step)
        except HeadcountError as error:  # DataLoader would replace a raised error's message with a traceback.
            return error

    def build_batch(self, step: int) -> Batch:
        # A rank with no slot still takes part in DDP's reduction, with one crop of weight 0.
        slots = self._slots or [0]
        crops, weights, augmented = zip(*(self._build_augmented_crop(step, slot) for slot in slots), strict=True)
        height, width = (max(crop.pixels.shape[axis] for crop in crops) for axis in (0, 1))
        pixels = np.full((len(crops), height, width, 3), PADDING_VALUE, np.uint8)
        teacher_pixels = pixels[: sum(slot < self._teacher_slot_count for slot in slots)].copy()
        mask = np.zeros((len(crops), 1, height // self._stride, width // self._stride), np.float32)
        heads = np.zeros((len(crops), max(1, *(len(crop.heads) for crop in crops)), HEAD_FIELD_COUNT), np.float32)
        heads[..., 2] = 1  # A sigma that padding can be divided by.
        for index, crop in enumerate(crops):
            pixels[index, : crop.pixels.shape[0], : crop.pixels.shape[1]] = augmented[index]
            if index < len(teacher_pixels):
                teacher_pixels[index, : crop.pixels.shape[0], : crop.pixels.shape[1]] = crop.pixels
            mask[index, 0, : crop.mask.shape[0], : crop.mask.shape[1]] = crop.mask
            heads[index, : len(crop.heads)] = crop.heads
        weight = np.array(weights, np.float32) * bool(self._slots)
        return Batch(*map(torch.from_numpy, (pixels, heads, mask, weight, teacher_pixels)))

    def _build_augmented_crop(self, step: int, slot: int) -> tuple[Region, float, NDArray[np.uint8]]:
        """Return a crop, its loss weight, and its pixels after photometric augmentation."""
        sampler, crop_step = self._sampler, step
        if slot < self._teacher_slot_count:
            sampler, crop_step = self._teacher_sampler, self._recipe.get_teacher_step(step)
        rng = np.random.default_rng([self._recipe.seed, crop_step, slot])
        crop, weight = self._build_crop(sampler, crop_step, slot, rng)
        if crop_step != step:
            rng = np.random.default_rng([self._recipe.seed, step, slot])
        return crop, weight, apply_photometric_augmentation(crop.pixels, self._crops, rng)

    def _build_crop(self, sampler: CropSampler, step: int, slot: int, rng: np.random.Generator) -> tuple[Region, float]:
        crops = self._crops
        pool_index = sampler.sample_pool_index(rng)
        source, weight = sampler.sample_weighted_source(pool_index, step, slot, rng)
        size_hw = [self._crop_size] * 2
        if crops.kind == "nine-patches":
            size_hw = [max(1, side // 2 // self._alignment) * self._alignment for side in source.annotation.size_hw]
        pixels = np.full((*size_hw, 3), PADDING_VALUE, np.uint8)
        # The padding between a mosaic's regions is labelled as empty, since inference pads images in the same way.
        mask = np.full([side // self._stride for side in size_hw], crops.mosaic, np.float32)
        heads = []
        pending_boxes = [(0, 0, size_hw[0], size_hw[1])]
        while pending_boxes:
            top, left, height, width = pending_boxes.pop()
            region = self._build_region(source, (height, width), rng)
            bottom, right = top + region.pixels.shape[0], left + region.pixels.shape[1]
            pixels[top:bottom, left:right] = region.pixels
            mask[top // self._stride : bottom // self._stride, left // self._stride : right // self._stride] = (
                region.mask
            )
            heads.append(region.heads + np.array([left, top, 0, 0, left, top, left, top]))
            if crops.mosaic:
                remainders = (
                    (top, right, height, left + width - right),
                    (bottom, left, top + height - bottom, right - left),
                )
                pending_boxes += [box for box in remainders if min(box[2:]) >= _MIN_MOSAIC_GAP]
            if pending_boxes:
                is_same_dataset = rng.random() < _SAME_DATASET_PROBABILITY
                next_pool_index = pool_index if is_same_dataset else sampler.sample_pool_index(rng)
                source = sampler.sample_source(next_pool_index, step, slot, rng)
        if rng.random() < crops.texture_probability:
            background = cv2.resize(cv2.resize(pixels, (3, 3), interpolation=cv2.INTER_AREA), size_hw[::-1])
            pixels, mask, weight = overlay_textures(np.asarray(background), rng), np.ones_like(mask), 1.0
            heads = [heads[0][:0]]
        return Region(pixels, np.concatenate(heads), mask), weight

    def _build_region(self, source: CropSource, max_size_hw: tuple[int, int], rng: np.random.Generator) -> Region:
        crops, stride = self._crops, self._stride
        transform = sample_transform(crops, source.scale, rng)
        height, width = (
            min(limit, max(1, int(side / stride)) * stride)
            for limit, side in zip(max_size_hw, transform.get_output_size(source.annotation.size_hw), strict=True)
        )
        rgb, roi = self._load_image(source.annotation)
        region = extract_region(rgb, roi, source, transform, crops.kind, (height, width), stride)
        if not is_negative(source.annotation):
            if crops.thinning_probability and rng.random() < crops.thinning_probability:
                negative = self._negatives[rng.integers(len(self._negatives))]
                return thin_crowd(region, self._load_image(negative)[0], rng)
            return region
        pixels = augment_negative_image(region.pixels, rng) if crops.negative_weight > 1 else region.pixels
        if rng.random() < crops.repeat_probability:
            pixels = (repeat_patch, scatter_discs)[rng.integers(2)](pixels, rng)
        elif crops.texture_probability and is_smooth(pixels):
            pixels = overlay_textures(pixels, rng)
        return region._replace(pixels=pixels)

    def _load_image(self, annotation: ImageAnnotation) -> _CachedImage:
        if annotation.uri in self._cache:
            self._cache.move_to_end(annotation.uri)
            return self._cache[annotation.uri]
        roi = None if annotation.roi is None else load_mask(annotation.roi).astype(np.uint8) * np.uint8(255)
        rgb = np.ascontiguousarray(load_annotated_image(annotation).rgb)
        fits_in_spare_memory = self._cached_bytes + rgb.nbytes <= CACHE_BYTES and rgb.size > 3 * self._crop_size**2
        if fits_in_spare_memory or self._sampler.is_cached(annotation):
            self._cache[annotation.uri] = rgb, roi
            self._cached_bytes += rgb.nbytes
            while self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1][0].nbytes
        return rgb, roi


def iter_batches(batches: CropBatches, steps: range, device: torch.device, worker_count: int) -> Iterator[Batch]:
    """Yield the batches of `steps` on `device`. With `worker_count` > 0, subprocesses build them in advance."""
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        worker_init_fn=lambda _: cv2.setNumThreads(0),
        multiprocessing_context="fork" if worker_count else None,  # Other start methods rerun the caller's script.
    )
    for batch in loader:
        if isinstance(batch, HeadcountError):
            raise batch
        yield Batch(*(tensor.to(device, non_blocking=True) for tensor in batch))
