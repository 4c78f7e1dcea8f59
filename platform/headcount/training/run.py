"""A training run: its validated inputs, and its files in the output directory."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from headcount import storage
from headcount.datasets.image_loader import load_annotated_image
from headcount.datasets.splits import select_evenly, split_annotations
from headcount.errors import ImageError, OutputExistsError, SettingsError, StorageError
from headcount.media.discovery import find_files, is_image
from headcount.media.image_decoder import load_image
from headcount.models.model_directory import MANIFEST_FILE, WORKSPACE_DIRECTORY, Model, load_model, save_model
from headcount.models.registry import can_load_network
from headcount.schemas.manifest import Manifest, ModelConfig, Provenance
from headcount.tables.density_table import ImageAnnotation
from headcount.training.crop_sampler import UNLABELLED, is_negative
from headcount.training.recipe import Recipe
from headcount.training.schedule import TrainingSchedule

logger = logging.getLogger(__name__)

_QUANTIZATION_IMAGES = 16


@dataclass(frozen=True)
class TrainingRun:
    output_directory: str
    recipe: Recipe
    schedule: TrainingSchedule
    train: list[ImageAnnotation]
    validation: list[ImageAnnotation]
    leaked: list[ImageAnnotation]  # Excluded, because the same file is a test image.
    unlabelled: list[ImageAnnotation]
    initial_model: Model | None
    teacher: Model | None
    backbone_weights: dict[str, NDArray[np.float32]]
    run_hash: str
    is_fold: bool  # A cross-validation measures the recipe, so it keeps the new weights even if they are worse.

    @classmethod
    def create(
        cls,
        output_directory: str,
        recipe: Recipe,
        annotations: Sequence[ImageAnnotation],
        initial_model: Model | None = None,
        held_out: Sequence[ImageAnnotation] = (),
    ) -> Self:
        config = None
        backbone_weights: dict[str, NDArray[np.float32]] = {}
        if initial_model:
            config = initial_model.manifest.network
            _validate_architecture_is_named(recipe, config)
            recipe = recipe.configure_finetuning(config)
        elif recipe.architecture != "mcnn" or recipe.pretrained or recipe.distillation or ":" in recipe.loss:
            from headcount.training.initialization import prepare_network  # Imports torch, which takes seconds.

            config, backbone_weights = prepare_network(recipe)
        if config:
            recipe = recipe.fit_crop_size(config)
        excluded = {name for name, dataset in recipe.datasets.items() if not dataset.weight}
        selected = [item for item in annotations if item.dataset not in excluded or item.split == "test"]
        split = split_annotations(selected, recipe.validation_fraction, held_out, recipe.min_validation_images)
        teacher, unlabelled = None, []
        if config and (distillation := recipe.distillation):
            teacher = load_model(distillation.teacher)
            if not can_load_network(teacher, recipe.architecture):
                name = teacher.manifest.network.architecture
                raise SettingsError(
                    f"distillation.teacher must have a bundled architecture or the student's, not {name!r}"
                )
            _validate_teacher(teacher.manifest.network, config, recipe.crops.size)
            unseen_hashes = {item.sha256 for item in annotations if item.split == "test"}
            unseen_hashes |= {item.sha256 for item in (*held_out, *split.validation)}
            if distillation.unlabelled_images:
                images = _iter_unlabelled(distillation.unlabelled_images)
                unlabelled = [item for item in images if item.sha256 not in unseen_hashes]
        _validate_dataset_names(recipe, {item.dataset for item in (*split.train, *unlabelled)})
        if recipe.crops.thinning_probability and not any(map(is_negative, split.train)):
            raise SettingsError("crops.thinning_probability needs a training image without people")
        model_hashes = [model and model.manifest.weights_hash for model in (initial_model, teacher)]
        settings = recipe.model_dump(mode="json", by_alias=True, exclude={"description", "compile", "quantize"})
        digest = hashlib.sha256(json.dumps([settings, model_hashes]).encode())
        for item in (*split.train, *unlabelled):
            digest.update(item.sha256.encode() + item.heads_xy.tobytes() + item.sigmas.tobytes() + (item.roi or b""))
        return cls(
            output_directory,
            recipe,
            TrainingSchedule.from_recipe(recipe, [*split.train, *unlabelled], len(split.validation)),
            split.train,
            split.validation,
            split.leaked,
            unlabelled,
            initial_model,
            teacher,
            backbone_weights,
            digest.hexdigest(),
            is_fold=bool(held_out),
        )

    @property
    def total_steps(self) -> int:
        return self.schedule.total_steps

    @property
    def marker_uri(self) -> str:
        return f"{self.output_directory}/{WORKSPACE_DIRECTORY}/run"

    @property
    def checkpoint_uri(self) -> str:
        return f"{self.output_directory}/{WORKSPACE_DIRECTORY}/checkpoint.pt"

    @property
    def tensorboard_uri(self) -> str:
        return f"{self.output_directory}/curves"

    def prepare_directory(self, *, overwrite: bool) -> None:
        """Keep this run's checkpoint, to resume from. Delete another run's checkpoint only if `overwrite` is set."""
        has_checkpoint = storage.stat(self.checkpoint_uri)
        if has_checkpoint and storage.read_bytes(self.marker_uri) == self.run_hash.encode():
            return
        if has_checkpoint and not overwrite:
            raise OutputExistsError(
                f"{self.output_directory} contains an unfinished run with another recipe or other data; "
                "repeat that command to resume it, or pass --overwrite to start again"
            )
        storage.remove(self.checkpoint_uri)
        storage.write_bytes(self.marker_uri, self.run_hash.encode())

    def save_result(self, model: Model) -> Manifest:
        storage.remove(f"{self.output_directory}/{MANIFEST_FILE}")  # A half-replaced model must not open.
        manifest = save_model(self.output_directory, model)
        storage.remove(f"{self.output_directory}/{WORKSPACE_DIRECTORY}")
        return manifest

    def build_provenance(self, metrics: dict[str, float]) -> Provenance:
        """Weights stay under the terms of their initial model's and their teacher's data, so those are named too."""
        ancestors = [model.manifest.provenance for model in (self.initial_model, self.teacher) if model]
        datasets = {item.dataset for item in (*self.train, *self.unlabelled)}
        datasets.update(name for provenance in ancestors for name in provenance.training_data.split(", "))
        image_hashes = {item.sha256[:12] for item in self.train}
        if self.initial_model:
            image_hashes.update(self.initial_model.manifest.provenance.training_image_hashes or ())
        return Provenance(
            training_data=", ".join(sorted(datasets)),
            training_images=len(self.train) + len(self.unlabelled),
            training_image_hashes=sorted(image_hashes),
            started_from=self.initial_model.manifest.weights_hash if self.initial_model else None,
            run_hash=self.run_hash,
            recipe=self.recipe.model_dump(mode="json", by_alias=True),
            metrics=metrics,
        )


def add_int8_graph(run: TrainingRun, model: Model) -> Model:
    """Quantize `model`, unless it is the unchanged initial model, which keeps its own int8 graph."""
    from headcount.export.quantization import quantize_model  # Imports OpenVINO.

    calibration = select_evenly(run.train, _QUANTIZATION_IMAGES)
    if "rejected_validation_mae" in model.manifest.provenance.metrics:
        return model
    validation = select_evenly(run.validation or run.train, _QUANTIZATION_IMAGES)
    return quantize_model(model, map(load_annotated_image, calibration), map(load_annotated_image, validation))


def _iter_unlabelled(location: str) -> Iterator[ImageAnnotation]:
    uris = [file.uri for file in find_files([location], sort_by_name=True) if is_image(file.uri)]
    if not uris:
        raise StorageError(f"distillation.unlabelled_images: {location} contains no image files")
    for uri in uris:
        data = storage.read_bytes(uri)
        try:
            size_hw = load_image(data).size_hw
        except ImageError as error:
            logger.warning("skipped the unlabelled image %s: %s", uri, error)
            continue
        yield ImageAnnotation(
            uri=uri,
            sha256=hashlib.sha256(data).hexdigest(),
            group=UNLABELLED,
            dataset=UNLABELLED,
            scene=None,
            split=UNLABELLED,
            size_hw=size_hw,
            count=0,
            heads_xy=np.empty((0, 2)),
            sigmas=np.empty(0),
            roi=None,
        )


def _validate_architecture_is_named(recipe: Recipe, config: ModelConfig) -> None:
    if ":" in config.architecture and recipe.architecture != config.architecture:
        raise SettingsError(
            f"the model's network is {config.architecture!r}, which is imported only if you name it; "
            f'pass a --recipe file with architecture = "{config.architecture}"'
        )


def _validate_teacher(teacher: ModelConfig, student: ModelConfig, crop_size: int) -> None:
    if teacher.stride != student.stride:
        raise SettingsError(f"distillation.teacher has stride {teacher.stride}, and the student {student.stride}")
    spec = teacher.input_spec
    if spec.tile_size not in (None, crop_size) or crop_size % spec.alignment:
        expected = spec.tile_size or f"a multiple of {spec.alignment}"
        raise SettingsError(f"distillation.teacher needs crops.size to be {expected}, not {crop_size}")


def _validate_dataset_names(recipe: Recipe, actual: set[str]) -> None:
    expected = {name for name, dataset in recipe.datasets.items() if dataset.weight}
    if recipe.datasets and expected != actual:
        raise SettingsError(
            f"the recipe's [datasets] tables give weights to {', '.join(sorted(expected))}, and the training images "
            f"are from {', '.join(sorted(actual))}; give each dataset a weight, or 0 to exclude it"
        )
