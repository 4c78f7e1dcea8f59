"""Listing, importing, exporting and quantizing models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headcount import storage
from headcount.datasets.types import ClassSelection
from headcount.errors import LabelError, SettingsError
from headcount.models.model_directory import (
    BUNDLED_MODELS,
    DEFAULT_MODEL,
    load_model,
    save_model,
    validate_model_directory,
)
from headcount.progress import Progress, ProgressCallback, ignore_progress
from headcount.schemas.manifest import Manifest
from headcount.storage import Location

if TYPE_CHECKING:
    from headcount.media.image_decoder import DecodedImage
    from headcount.tables.density_table import ImageAnnotation

_MAX_QUANTIZATION_IMAGES = 16  # For calibration, and again for validation.


@dataclass(frozen=True)
class BundledModel:
    """A model that is installed with headcount."""

    name: str
    description: str
    is_default: bool
    manifest: Manifest


def list_models() -> list[BundledModel]:
    """Return the bundled models."""
    return [
        BundledModel(name, description, name == DEFAULT_MODEL, load_model(name).manifest)
        for name, description in BUNDLED_MODELS.items()
    ]


def import_model(source_uri: Location, output_uri: Location, *, overwrite: bool = False) -> Manifest:
    """Create a model directory from a .onnx density network, or from the .h5 weights of svishwa/crowdcount-mcnn."""
    uri, output_directory = storage.resolve_uri(source_uri), storage.resolve_uri(output_uri)
    if uri.lower().endswith(".onnx"):
        from headcount.export.onnx_import import import_onnx_model

        return import_onnx_model(uri, output_directory, overwrite=overwrite)
    from headcount.runtime.ray_session import preserve_environment

    with preserve_environment():  # Importing torch's compiler sets variables.
        from headcount.export.hdf5_import import import_hdf5_weights

        return import_hdf5_weights(uri, output_directory, overwrite=overwrite)


def export_model(model: Location, output_uri: Location, *, overwrite: bool = False) -> Manifest:
    """Write `model` as one ONNX file that maps uint8 RGB images to counts, and return the model's manifest."""
    from headcount.export.standalone import build_standalone_graph

    loaded_model, uri = load_model(model), storage.resolve_uri(output_uri)
    storage.validate_output_file(uri, overwrite=overwrite)
    storage.write_bytes(uri, build_standalone_graph(loaded_model), overwrite=overwrite)
    return loaded_model.manifest


def quantize_model(
    model: Location,
    data: Location,
    output_uri: Location,
    *,
    dataset: str | None = None,
    scene: str | None = None,
    label: ClassSelection = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Manifest:
    """Write a copy of `model` with an int8 graph to `output_uri`, and return its manifest.

    Up to 16 images of `data` calibrate the graph, and up to 16 others measure the manifest's `drift`.
    Test images are never used.
    """
    from headcount.api.datasets import open_labelled_images
    from headcount.datasets.dataset import LabelledImages
    from headcount.datasets.image_loader import load_annotated_image
    from headcount.datasets.splits import select_evenly
    from headcount.export import quantization

    loaded_model, output_directory = load_model(model), storage.resolve_uri(output_uri)
    validate_model_directory(output_directory, overwrite=overwrite)
    items = [item for item in open_labelled_images(data, dataset, scene, label).items if item.split != "test"]
    if len(items) < 2:
        raise LabelError(f"quantization needs at least 2 images outside the test split, and {data} has {len(items)}")
    annotations = select_evenly(LabelledImages(items).load_annotations(), 2 * _MAX_QUANTIZATION_IMAGES)
    calibration, validation = annotations[::2], annotations[1::2]

    def load_images(selected: Sequence[ImageAnnotation], start: int) -> Iterator[DecodedImage]:
        for completed, annotation in enumerate(selected, start + 1):
            yield load_annotated_image(annotation)
            progress(Progress(completed, len(annotations), "images"))

    quantized_model = quantization.quantize_model(
        loaded_model, load_images(calibration, 0), load_images(validation, len(calibration))
    )
    if quantized_model.int8_graph is None:
        pixel_count = sum(annotation.size_hw[0] * annotation.size_hw[1] for annotation in calibration)
        raise SettingsError(
            f"int8 calibration needs at least 1 megapixel, and the {len(calibration)} calibration images from {data} "
            f"have {pixel_count / 1e6:.2f}; pass more or larger images"
        )
    return save_model(output_directory, quantized_model)
