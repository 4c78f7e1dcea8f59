"""Adds an int8 graph to a model, and measures the count drift of int8 and bfloat16."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.export.quantization.bfloat16_emulation import emulate_bfloat16
from headcount.export.quantization.int8_pass import quantize_graph
from headcount.inference.backends.openvino import OpenVinoBackend, list_cpu_precisions
from headcount.inference.multiscale import get_max_downscale_factor
from headcount.inference.prediction import predict_density_maps
from headcount.media.image_decoder import DecodedImage
from headcount.models.model_directory import Model
from headcount.schemas.manifest import ComputePrecision, ModelConfig

logger = logging.getLogger(__name__)

MAX_IMAGES = 16
MIN_CALIBRATION_PIXELS = 10**6
_CROP_SIZE = 1024  # Activations have rare peaks, which smaller crops miss and the int8 graph then clips.
_TILE_PIXELS_PER_IMAGE = 512**2


def quantize_model(
    model: Model, calibration_images: Iterable[DecodedImage], validation_images: Iterable[DecodedImage]
) -> Model:
    """Return `model` with a new int8 graph, and with the drift of int8 and bfloat16 in its manifest.

    At most `MAX_IMAGES` of each iterable are read. Without validation images, drift is measured on the calibration
    images. The result has no int8 graph if those total fewer than `MIN_CALIBRATION_PIXELS`.
    """
    calibration = list(islice(calibration_images, MAX_IMAGES))
    if not calibration:
        raise ValueError("calibration_images is empty; expected at least one image")
    validation = list(islice(validation_images, MAX_IMAGES)) or calibration
    config, int8_graph = model.manifest.network, None
    if (pixel_count := sum(image.size_hw[0] * image.size_hw[1] for image in calibration)) < MIN_CALIBRATION_PIXELS:
        logger.info(
            "Skipping int8: the calibration images have %d pixels; it needs %d", pixel_count, MIN_CALIBRATION_PIXELS
        )
    else:
        int8_graph = quantize_graph(model.graph, _iter_calibration_inputs(calibration, config))
    model = replace(model, int8_graph=int8_graph)
    update = {
        "int8_hash": hashlib.sha256(int8_graph).hexdigest() if int8_graph else None,
        "drift": _measure_drift(model, validation),
    }
    return replace(model, manifest=model.manifest.model_copy(update=update))


def _iter_calibration_inputs(images: list[DecodedImage], config: ModelConfig) -> Iterator[NDArray[np.uint8]]:
    """Yield graph inputs: random crops of each image, at the scale at which it is first counted."""
    rng, spec = np.random.default_rng(0), config.input_spec
    crop_size = spec.tile_size or _CROP_SIZE
    for image in images:
        factor = get_max_downscale_factor(config, image.size_hw)
        pixels = np.atleast_3d(np.asarray(Image.fromarray(image.get_pixels(spec.channels)).reduce(factor)))
        for _ in range(max(1, round(_TILE_PIXELS_PER_IMAGE / crop_size**2))):
            top, left = (rng.integers(max(0, side - crop_size) + 1) for side in pixels.shape[:2])
            crop = pixels[top : top + crop_size, left : left + crop_size]
            padding = [(0, -side % (spec.tile_size or spec.alignment)) for side in crop.shape[:2]]
            crop = np.pad(crop, [*padding, (0, 0)], mode="symmetric")
            yield crop[None] if spec.channels == 3 else crop[None, None, :, :, 0]


def _measure_drift(model: Model, images: list[DecodedImage]) -> dict[ComputePrecision, float]:
    """Return each reduced precision's total absolute count difference from float32, relative to the total count."""

    def predict_counts(variant: Model, precision: ComputePrecision) -> NDArray[np.float64]:
        backend, config = OpenVinoBackend(variant, precision, None), model.manifest.network
        return np.array(
            [predict_density_maps(backend, config, [image], None).sum(dtype=np.float64) for image in images]
        )

    expected = predict_counts(model, "float32")
    counts: dict[ComputePrecision, NDArray[np.float64]] = {}
    if model.int8_graph:
        counts["int8"] = predict_counts(model, "int8")
    if "bfloat16" in list_cpu_precisions():
        counts["bfloat16"] = predict_counts(model, "bfloat16")
    else:
        counts["bfloat16"] = predict_counts(replace(model, graph=emulate_bfloat16(model.graph)), "float32")
    return {name: float(np.abs(actual - expected).sum() / (expected + 1).sum()) for name, actual in counts.items()}
