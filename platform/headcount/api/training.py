"""Training, fine-tuning, adaptation and cross-validation."""

import os
from dataclasses import replace
from typing import Literal, TypedDict, Unpack

from headcount.datasets.types import ClassSelection
from headcount.devices import Device
from headcount.errors import SettingsError
from headcount.evaluation.results import EvaluationResult, summarize_scores
from headcount.models.model_directory import load_model
from headcount.pipelines.train import (
    TrainingJobConfig,
    run_adaptation_job,
    run_cross_validation,
    run_retrieval_job,
    run_training_job,
)
from headcount.progress import ProgressCallback, ignore_progress
from headcount.schemas.manifest import Manifest
from headcount.storage import Location
from headcount.training.adaptation import MIN_FRAMES
from headcount.training.recipe import Recipe, list_recipe_names, load_recipe


class TrainingArguments(TypedDict, total=False):
    """The keyword arguments of `train_model`, `finetune_model` and `cross_validate_model`.

    Parameters
    ----------
    passes
        The training length, in passes over the training images' pixels. Overrides the recipe.
    batch_size
        Crops in one step, over all workers. Overrides the recipe.
    seed
        The random seed. Overrides the recipe.
    validation_fraction
        The fraction of the training images that is held out for validation. Overrides the recipe.
    layers
        The layers to train. Overrides the recipe.
    dataset
        Select only this dataset.
    scene
        Select only this scene.
    label
        The class or classes of the heads, if the labels have several classes.
    check_labels
        Whether to refuse labels that do not match their images. The default is True.
    workers
        The number of data-parallel workers. By default one for each GPU, or one on the CPU.
    device
        "auto", the default, uses GPUs if there are any.
    executor
        "ray" trains on Ray Train, and "local" in this process. "auto", the default, is "local" for fine-tuning with
        one worker and no cluster, and "ray" otherwise.
    address
        The Ray cluster. By default RAY_ADDRESS, or an embedded Ray instance.
    checkpoint_seconds
        The time between checkpoints. The default is 30.
    overwrite
        Replace an existing model, or another run's checkpoint.
    """

    passes: float | None
    batch_size: int | None
    seed: int | None
    validation_fraction: float | None
    layers: Literal["all", "last-two"] | None
    dataset: str | None
    scene: str | None
    label: ClassSelection
    check_labels: bool
    workers: int | None
    device: Device
    executor: Literal["auto", "ray", "local"]
    address: str | None
    checkpoint_seconds: float
    overwrite: bool


def train_model(
    data: Location,
    output_uri: Location,
    *,
    recipe: Location = "default",
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[TrainingArguments],
) -> Manifest:
    """Train a new model into the directory `output_uri`, and return its manifest.

    `data` is a density table or a labelled dataset. `recipe` is a bundled name or a TOML file. Repeating an
    interrupted call resumes it. The validation metrics are in the result's `provenance.metrics`.
    """
    return run_training_job(_build_job(data, output_uri, recipe, None, arguments), progress)


def finetune_model(
    data: Location,
    output_uri: Location,
    *,
    model: Location = "default",
    recipe: Location = "finetune",
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[TrainingArguments],
) -> Manifest:
    """Train `model` further on `data` into the directory `output_uri`, and return the new manifest."""
    return run_training_job(_build_job(data, output_uri, recipe, model, arguments), progress)


def adapt_model(
    frames: Location,
    output_uri: Location,
    *,
    model: Location = "default",
    method: Literal["teacher", "retrieval"] = "teacher",
    teacher: Location | None = None,
    data: Location | None = None,
    person_heights: tuple[float, float] | None = None,
    recipe: Location | None = None,
    max_frames: int = 40,
    device: Device = "auto",
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Manifest:
    """Fit `model` to one camera without labels, into the directory `output_uri`, and return the new manifest.

    It uses up to `max_frames` evenly spaced images of `frames`. With the method "teacher", `teacher` labels them, and
    `model` is fine-tuned on those labels. The default teacher is "accurate". The manifest's validation metrics are
    against the teacher's labels, and its interval includes the teacher's error.

    With "retrieval", `model` is fine-tuned on the patches of the labelled `data` whose counts resemble the frames'.
    `person_heights` gives a cross-scene model the camera's perspective: an adult's height at the top and at the bottom
    of the frame, as fractions of the frame's height.
    """
    if max_frames < MIN_FRAMES:
        raise SettingsError(f"max_frames must be at least {MIN_FRAMES}, not {max_frames}")
    arguments: TrainingArguments = {"device": device, "overwrite": overwrite}
    if method == "teacher" and data is None and person_heights is None:
        job = _build_job(frames, output_uri, recipe or "adapt", model, arguments)
        return run_adaptation_job(job, load_model("accurate" if teacher is None else teacher), max_frames, progress)
    if method == "retrieval" and data is not None:
        job = _build_job(data, output_uri, recipe or "retrieval", model, arguments)
        return run_retrieval_job(job, frames, person_heights, max_frames, progress)
    raise SettingsError(
        f"expected method='retrieval' with data, or method='teacher' with neither data nor person_heights; "
        f"got method={method!r}, data={data!r} and person_heights={person_heights!r}"
    )


def cross_validate_model(
    data: Location,
    output_uri: Location,
    *,
    fold_count: int = 5,
    model: Location | None = None,
    recipe: Location | None = None,
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[TrainingArguments],
) -> EvaluationResult:
    """Train a model for each fold, and score it on that fold's held-out images. The result has one group per fold.

    With `model`, each fold fine-tunes it, and the default recipe is "finetune".
    """
    job = _build_job(data, output_uri, recipe or ("finetune" if model else "default"), model, arguments)
    digit_count = len(str(fold_count))  # Padding makes the group names sort numerically.
    folds = enumerate(run_cross_validation(job, fold_count, progress), 1)
    return summarize_scores(
        [replace(score, group=f"fold {number:{digit_count}}") for number, scores in folds for score in scores]
    )


def list_recipes() -> dict[str, Recipe]:
    """Return the bundled recipes by name."""
    return {name: load_recipe(name) for name in list_recipe_names()}


def _build_job(
    data: Location, output_uri: Location, recipe: Location, model: Location | None, arguments: TrainingArguments
) -> TrainingJobConfig:
    if unknown_keys := arguments.keys() - TrainingArguments.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_keys)!r}")
    loaded_recipe = load_recipe(
        os.fspath(recipe),
        passes=arguments.pop("passes", None),
        batch=arguments.pop("batch_size", None),
        seed=arguments.pop("seed", None),
        validation_share=arguments.pop("validation_fraction", None),
        layers=arguments.pop("layers", None),
    )
    initial_model = None if model is None else load_model(model)
    return TrainingJobConfig(data, output_uri, loaded_recipe, initial_model, **arguments)  # type: ignore[misc]
