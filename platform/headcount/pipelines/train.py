"""Training, fine-tuning, adaptation and cross-validation jobs."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field

from headcount import storage
from headcount.datasets.dataset import LabelledImages
from headcount.datasets.discovery import select_entries
from headcount.datasets.image_loader import load_annotated_image
from headcount.datasets.splits import split_annotations, split_folds
from headcount.datasets.types import ClassSelection, DatasetIssue
from headcount.devices import Device, has_cuda
from headcount.errors import HeadcountError, LabelError, SettingsError
from headcount.evaluation.evaluator import ImageScore, score_images
from headcount.evaluation.label_check import validate_labels
from headcount.inference.counter import Counter
from headcount.models.model_directory import WORKSPACE_DIRECTORY, Model, load_model, validate_model_directory
from headcount.pipelines.train_executors import LocalExecutor, RayExecutor, find_user_modules
from headcount.progress import Progress, ProgressCallback, format_count, ignore_progress
from headcount.runtime.ray_session import connect_ray, is_cluster_configured, preserve_environment
from headcount.runtime.storage_checks import resolve_persistent_uri
from headcount.schemas.kernel import KernelConfig
from headcount.schemas.manifest import Manifest
from headcount.schemas.validation import StrictModel
from headcount.tables import density_table
from headcount.tables.density_table import ImageAnnotation
from headcount.training.adaptation import add_teacher_error, count_frames, label_frames
from headcount.training.callbacks import Resumed, StepCompleted, TrainingEvent, Validated
from headcount.training.recipe import Recipe
from headcount.training.retrieval import compute_count_histogram, select_similar_scenes, set_perspective
from headcount.training.run import TrainingRun, add_int8_graph

logger = logging.getLogger(__name__)

ExecutorName = Literal["auto", "ray", "local"]
_MAX_LOGGED_ISSUES = 10


class _ExecutionSettings(StrictModel):
    workers: int | None = Field(ge=1)
    device: Device
    executor: ExecutorName
    checkpoint_seconds: float = Field(ge=0)


@dataclass(frozen=True)
class TrainingJobConfig:
    data: storage.Location
    output_uri: storage.Location
    recipe: Recipe
    initial_model: Model | None = None  # The model to fine-tune.
    dataset: str | None = None
    scene: str | None = None
    label: ClassSelection = None
    check_labels: bool = True
    workers: int | None = None  # By default one for each GPU, or one on the CPU.
    device: Device = "auto"
    address: str | None = None
    checkpoint_seconds: float = 30
    overwrite: bool = False
    executor: ExecutorName = "auto"

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in _ExecutionSettings.model_fields}
        _ExecutionSettings.validate_settings(values, "training")
        if self.executor == "local" and (self.workers or 1) > 1:
            raise SettingsError(f"executor='local' runs one worker, not workers={self.workers}; use executor='ray'")
        if self.executor == "local" and self.address not in (None, "local"):
            raise SettingsError(f"executor='local' trains in this process, and cannot use address={self.address!r}")

    def resolve_executor(self) -> Literal["ray", "local"]:
        """Resolve "auto" to "local" for fine-tuning with one worker and no cluster, and to "ray" otherwise."""
        if self.executor != "auto":
            return self.executor
        if self.initial_model is None or is_cluster_configured(self.address):
            return "ray"
        worker_count = self.workers or 1
        if self.workers is None and self.device != "cpu" and has_cuda():
            import torch

            worker_count = torch.cuda.device_count()
        return "local" if worker_count == 1 else "ray"


def run_training_job(job: TrainingJobConfig, progress: ProgressCallback | None = None) -> Manifest:
    """Train a model and save it in `job.output_uri`. An interrupted run of the same job resumes from its checkpoint."""
    output_directory = resolve_persistent_uri(job.output_uri)
    validate_model_directory(output_directory, overwrite=job.overwrite)
    with _start_job(job, output_directory, progress) as (executor, annotations):
        run = TrainingRun.create(output_directory, job.recipe, annotations, job.initial_model)
        return run.save_result(_execute_run(job, run, executor, progress))


def run_adaptation_job(job: TrainingJobConfig, teacher: Model, max_frames: int, progress: ProgressCallback) -> Manifest:
    """Fine-tune `job.initial_model`, in this process, on the frames in `job.data` as `teacher` labels them."""
    output_directory = resolve_persistent_uri(job.output_uri)
    validate_model_directory(output_directory, overwrite=job.overwrite)
    with preserve_environment(), _add_working_directory_to_path(job.recipe):
        executor = LocalExecutor(job.device)
        labels = label_frames(count_frames(job.data, Counter(teacher, device=job.device), max_frames, progress))
        run = TrainingRun.create(output_directory, job.recipe, labels.annotations, job.initial_model)
        return run.save_result(add_teacher_error(_execute_run(job, run, executor, progress), labels, teacher))


def run_retrieval_job(
    job: TrainingJobConfig,
    frames: storage.Location,
    person_heights: tuple[float, float] | None,
    max_frames: int,
    progress: ProgressCallback,
) -> Manifest:
    """Fine-tune `job.initial_model` on the patches of `job.data` whose counts resemble those of `frames`."""
    assert job.initial_model
    output_directory = resolve_persistent_uri(job.output_uri)
    validate_model_directory(output_directory, overwrite=job.overwrite)
    camera_model = set_perspective(job.initial_model, person_heights)
    config = camera_model.manifest.network
    with _start_job(job, output_directory, progress) as (executor, annotations):
        counted_frames = count_frames(frames, Counter(camera_model, device=job.device), max_frames, progress)
        crops = job.recipe.fit_crop_size(config).crops
        histogram = compute_count_histogram([frame.result for frame in counted_frames], config, crops.size)
        recipe = job.recipe.model_copy(update={"crops": crops.model_copy(update={"count_histogram": histogram})})
        run = TrainingRun.create(
            output_directory, recipe, select_similar_scenes(annotations, config), job.initial_model
        )
        return run.save_result(set_perspective(_execute_run(job, run, executor, progress), person_heights))


def run_cross_validation(
    job: TrainingJobConfig, fold_count: int, progress: ProgressCallback | None = None
) -> list[list[ImageScore]]:
    """Train a model for each fold in `job.output_uri`/fold-N, and return the scores of each fold's held-out images.

    The recipe's seed assigns the images to folds. A fold that the same job has completed is not trained again.
    """
    output_directory = resolve_persistent_uri(job.output_uri)
    storage.validate_output_directory(output_directory, rf"(fold-\d+|{WORKSPACE_DIRECTORY})/.*", "cross-validation")
    fold_scores = []
    with _start_job(job, output_directory, progress) as (executor, annotations):
        folds = split_folds([item for item in annotations if item.split != "test"], fold_count, job.recipe.seed)
        for fold_number, held_out in enumerate(folds, 1):
            fold_directory, held_out_uris = f"{output_directory}/fold-{fold_number}", {item.uri for item in held_out}
            remaining = [item for item in annotations if item.uri not in held_out_uris]
            run = TrainingRun.create(fold_directory, job.recipe, remaining, job.initial_model, held_out)
            if not _is_complete(run):
                validate_model_directory(fold_directory, overwrite=job.overwrite)
                run.save_result(_execute_run(job, run, executor, progress))
            # Folds are scored on the driver, which may have no GPU even though a cluster's workers do.
            counter = Counter(fold_directory, device="cpu" if job.device == "cpu" else "auto")
            fold_scores.append(list(score_images(counter, ((item, load_annotated_image(item)) for item in held_out))))
            logger.info("Fold %d of %d is done.", fold_number, fold_count)
    return fold_scores


@contextmanager
def _start_job(
    job: TrainingJobConfig, output_directory: str, progress: ProgressCallback | None
) -> Iterator[tuple[LocalExecutor | RayExecutor, list[ImageAnnotation]]]:
    """Yield the job's executor and annotations. Invalid data and import paths are reported before Ray starts."""
    images = LabelledImages.open(job.data, job.label)
    selected = images.filter_entries(dataset=job.dataset, scene=job.scene)
    is_table = density_table.is_table(storage.resolve_uri(job.data))
    with ExitStack() as stack:
        stack.enter_context(preserve_environment())  # Importing torch's compiler sets variables.
        stack.enter_context(_add_working_directory_to_path(job.recipe))
        executor: LocalExecutor | RayExecutor
        if job.resolve_executor() == "local":
            executor = LocalExecutor(job.device)
            annotations = _load_annotations(job, images if is_table else selected)
            if not is_table:
                _log_issues(images.issues)
        else:
            user_modules = find_user_modules(job.recipe)
            if is_table:
                annotations = _load_annotations(job, images)
                split_annotations(annotations, job.recipe.validation_fraction)
            stack.enter_context(connect_ray(job.address, user_modules))
            executor = RayExecutor(job.workers, job.device)
            if not is_table:
                table_uri = f"{output_directory}/{WORKSPACE_DIRECTORY}/table"
                annotations = _load_annotations(job, _preprocess_on_ray(job, table_uri, progress))
        if job.check_labels:
            validate_labels(annotations, "cpu" if job.device == "cpu" else "auto")
        yield executor, annotations
    storage.remove(f"{output_directory}/{WORKSPACE_DIRECTORY}")


@contextmanager
def _add_working_directory_to_path(recipe: Recipe) -> Iterator[None]:
    """Make the recipe's import paths resolve in the working directory, which a console script omits from sys.path."""
    entry = str(Path.cwd())
    is_needed = ":" in recipe.architecture + recipe.loss and entry not in sys.path
    if is_needed:
        sys.path.append(entry)
    try:
        yield
    finally:
        if is_needed:
            sys.path.remove(entry)


def _load_annotations(job: TrainingJobConfig, images: LabelledImages) -> list[ImageAnnotation]:
    """Load the selected images, and every test image so that copies of other scenes' test images are excluded."""
    selected_ids = set(map(id, select_entries(images.items, dataset=job.dataset, scene=job.scene)))
    items = [item for item in images.items if id(item) in selected_ids or item.split == "test"]
    # The order is part of the run's hash, so it must not depend on the executor.
    return sorted(LabelledImages(items).load_annotations(), key=lambda item: item.uri)


def _preprocess_on_ray(job: TrainingJobConfig, table_uri: str, progress: ProgressCallback | None) -> LabelledImages:
    """Decode a raw dataset on the cluster, into a temporary density table."""
    from headcount.pipelines.preprocess import run_preprocessing

    result = run_preprocessing(
        job.data,
        table_uri,
        KernelConfig(),
        dataset=job.dataset,
        scene=job.scene,
        label=job.label,
        overwrite=True,
        progress=progress,
    )
    _log_issues([issue for issue in result.issues if issue.kind != "leak"])
    if result.unreadable_count:
        raise LabelError(f"{result.unreadable_count} of the labelled images cannot be read; repair or remove them")
    return LabelledImages(density_table.read_index(table_uri))


def _is_complete(run: TrainingRun) -> bool:
    with suppress(HeadcountError):
        return load_model(run.output_directory).manifest.provenance.run_hash == run.run_hash
    return False


def _execute_run(
    job: TrainingJobConfig, run: TrainingRun, executor: LocalExecutor | RayExecutor, progress: ProgressCallback | None
) -> Model:
    resources = executor.plan_resources()
    run.prepare_directory(overwrite=job.overwrite)
    for annotation in run.leaked:
        logger.warning("Excluded, because the same file is a test image: %s", annotation.uri)
    logger.info(
        "Training on %s of %s and validating on %s: %s of %s, on %s.",
        format_count(len(run.train), "image"),
        ", ".join(sorted({item.dataset for item in run.train})),
        f"{len(run.validation):,}",
        format_count(run.total_steps, "step"),
        format_count(run.recipe.batch_size, "crop"),
        format_count(resources.workers, "GPU worker" if resources.gpus else "CPU worker"),
    )
    if resources.workers > 1 and run.recipe.batch_size < 2 * resources.workers:
        logger.warning(
            "batch=%d gives each of %d workers fewer than two crops; raise --batch",
            run.recipe.batch_size,
            resources.workers,
        )
    callback = partial(_report_event, run.total_steps, progress or ignore_progress)
    model = executor.execute(run, resources, callback, job.checkpoint_seconds)
    return add_int8_graph(run, model) if run.recipe.quantize else model


def _report_event(total_steps: int, progress: ProgressCallback, event: TrainingEvent) -> None:
    match event:
        case Resumed(step, stage):
            logger.info("Resuming after step %s, in the %s stage.", f"{step:,}", stage)
        case StepCompleted(step, stage, loss):
            progress(Progress(step, total_steps, "steps", f"{stage} stage, loss {loss:.3g}"))
        case Validated(step, output_name, mae):
            suffix = "" if output_name == "joint" else f", {output_name} column alone"
            logger.info("Step %s: validation MAE %.1f%s", f"{step:,}", mae, suffix)


def _log_issues(issues: Sequence[DatasetIssue]) -> None:
    for issue in issues[:_MAX_LOGGED_ISSUES]:
        logger.warning("%s", issue.message if issue.uri in issue.message else f"{issue.uri}: {issue.message}")
    if len(issues) > _MAX_LOGGED_ISSUES:
        logger.warning("The dataset has %s.", format_count(len(issues) - _MAX_LOGGED_ISSUES, "more issue"))
