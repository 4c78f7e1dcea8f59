"""Scoring models and the baseline against labelled data."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

from headcount import storage
from headcount.api.datasets import open_labelled_images
from headcount.api.validation import validate_range
from headcount.cameras.config import Cameras, load_cameras
from headcount.datasets.types import ClassSelection
from headcount.devices import Device, Precision
from headcount.errors import SettingsError
from headcount.evaluation.evaluator import score_images
from headcount.evaluation.results import EvaluationResult, compute_mae_difference_interval, summarize_scores
from headcount.inference import Counter
from headcount.models.model_directory import load_model
from headcount.progress import Progress, ProgressCallback, ignore_progress
from headcount.storage import Location

logger = logging.getLogger(__name__)


class EvaluationArguments(TypedDict, total=False):
    """The keyword arguments of `evaluate_model`, which are those of `compare_models`.

    Parameters
    ----------
    split
        "train", "val", "test" or "all". By default the test split, or every image if the data has no splits.
    dataset
        Select only this dataset.
    scene
        Select only this scene.
    label
        The class of the heads, if the labels have several classes, or a list of such classes.
    zones
        A zones file. Each zone is scored, and each camera's masks apply to both the labels and the prediction.
    camera
        The camera of every image. By default the zones file assigns cameras by path.
    report_uri
        Also write an HTML report to this file.
    show_faces
        Keep the report's photos sharp. By default they are blurred, so that no face is recognizable.
    overwrite
        Replace an existing report.
    device
        "auto", the default, uses a GPU if there is one.
    precision
        "auto", the default, uses int8 or bfloat16 if the hardware and the model support it.
    progress
        Called after each image.
    """

    split: str | None
    dataset: str | None
    scene: str | None
    label: ClassSelection
    zones: Location | None
    camera: str | None
    report_uri: Location | None
    show_faces: bool
    overwrite: bool
    device: Device
    precision: Precision
    progress: ProgressCallback


def evaluate_model(
    data: Location, model: Location = "default", **arguments: Unpack[EvaluationArguments]
) -> EvaluationResult:
    """Score `model` on `data`, which is a density table or a labelled dataset."""
    return compare_models(data, [model], **arguments)[0]


def compare_models(
    data: Location,
    models: Sequence[Location],
    *,
    split: str | None = None,
    dataset: str | None = None,
    scene: str | None = None,
    label: ClassSelection = None,
    zones: Location | None = None,
    camera: str | None = None,
    report_uri: Location | None = None,
    show_faces: bool = False,
    overwrite: bool = False,
    device: Device = "auto",
    precision: Precision = "auto",
    progress: ProgressCallback = ignore_progress,
) -> list[EvaluationResult]:
    """Score each of `models` on the same images. Each result after the first has a `mae_difference_interval`."""
    if isinstance(models, str | os.PathLike) or not models:
        raise SettingsError(f"models must be a non-empty list, not {models!r}")
    if report_uri is not None:
        storage.validate_output_file(storage.resolve_uri(report_uri), overwrite=overwrite)
    examples = open_labelled_images(data, dataset, scene, label).select_test_split(split)
    cameras = None if zones is None else load_cameras(zones)
    if cameras is not None and camera is not None:
        cameras = cameras.select_camera(camera)
    loaded_models = [load_model(model) for model in models]  # An invalid name fails before any image is counted.

    results: list[EvaluationResult] = []
    for model in loaded_models:
        counter, scores = Counter(model, device=device, precision=precision), []
        for score in score_images(counter, examples, cameras):
            scores.append(score)
            progress(Progress(len(results) * len(examples) + len(scores), len(models) * len(examples), "images"))
        result = summarize_scores(scores, model.name)
        if results:
            result = replace(result, mae_difference_interval=compute_mae_difference_interval(result, results[0]))
        if result.training_overlap:
            message = "%s was trained on %d of these %d images, so its errors are optimistic"
            logger.warning(message, model.name, result.training_overlap, result.image_count)
        results.append(result)
    if cameras is not None:
        _log_unmatched_images(cameras, (score.uri for score in scores))
    if report_uri is not None:
        from headcount.reports.evaluation import render_evaluation_report  # Imports matplotlib, which is slow.

        data_name = storage.escape_non_utf8(os.fspath(data))
        page = render_evaluation_report(data_name, examples, results, cameras, show_faces)
        storage.write_bytes(storage.resolve_uri(report_uri), page.encode(), overwrite=overwrite)
    return results


def evaluate_baseline(
    data: Location,
    *,
    blocks_per_side: int = 8,
    dataset: str | None = None,
    scene: str | None = None,
    label: ClassSelection = None,
    progress: ProgressCallback = ignore_progress,
) -> EvaluationResult:
    """Fit ridge regression on local binary patterns to the train split, and score the test split."""
    from headcount.evaluation.baseline import evaluate_lbp_ridge  # Imports scikit-learn, which is slow.

    validate_range("blocks_per_side", blocks_per_side, 1, 32)
    examples = open_labelled_images(data, dataset, scene, label)
    train, test = examples.filter_entries(split="train"), examples.filter_entries(split="test")

    def report_progress[T](items: Iterable[T], start: int) -> Iterable[T]:
        for completed, item in enumerate(items, start + 1):
            yield item
            progress(Progress(completed, len(train) + len(test), "images"))

    scores = evaluate_lbp_ridge(report_progress(train, 0), report_progress(test, len(train)), blocks_per_side)
    return summarize_scores(scores)


def _log_unmatched_images(cameras: Cameras, uris: Iterable[str]) -> None:
    if unmatched_count := sum(cameras.match_camera(uri).name is None for uri in uris):
        logger.warning("no camera of the zones file matches %d of the images; no zones apply to them", unmatched_count)
