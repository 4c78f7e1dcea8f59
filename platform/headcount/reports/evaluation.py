"""Renders the evaluation of one or more models as a self-contained HTML file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from headcount.cameras.config import Cameras
from headcount.datasets.dataset import LabelledImage, LabelledImages
from headcount.evaluation.evaluator import select_scored_heads
from headcount.evaluation.results import EvaluationResult, ImageScore
from headcount.inference.heatmap import blur_background
from headcount.media.roi import load_mask
from headcount.reports import figures
from headcount.reports.formatting import truncate_start
from headcount.reports.rendering import render_template

_WORST_IMAGE_COUNT, _DIFFERING_IMAGE_COUNT = 6, 4
_PANEL_SIDE = 800


def render_evaluation_report(
    data: str, examples: LabelledImages, results: Sequence[EvaluationResult], cameras: Cameras | None, show_faces: bool
) -> str:
    """Render the report. In each of `results`, `scores[i]` must be the score of `examples.items[i]`."""
    names = _build_model_names(results)
    errors = np.abs([[score.predicted - score.true for score in result.scores] for result in results])
    # Each model's worst images come first, so that a much worse model does not fill the list alone.
    rankings = np.argsort(-errors, axis=1, kind="stable").T.ravel().tolist()
    worst_indices = list(dict.fromkeys(rankings))[:_WORST_IMAGE_COUNT]
    by_difference = np.argsort(-np.ptp(errors, axis=0), kind="stable").tolist() if len(results) > 1 else []
    differing_indices = [index for index in by_difference if index not in worst_indices][:_DIFFERING_IMAGE_COUNT]
    indices = worst_indices + differing_indices
    images = [
        _describe_image(example, [result.scores[index] for result in results], cameras, show_faces)
        for index, example in zip(indices, LabelledImages([examples.items[index] for index in indices]), strict=True)
    ]
    mean_errors = [np.mean([_get_region_errors(score) for score in result.scores], axis=0) for result in results]
    scores_by_model = {name: result.scores for name, result in zip(names, results, strict=True)}
    return render_template(
        "evaluation.html",
        {"truncate_start": truncate_start},
        data=data,
        show_faces=show_faces,
        names=names,
        results=results,
        better_counts=(errors < errors[0]).sum(axis=1).tolist(),
        decile_plot=figures.plot_decile_means(scores_by_model),
        scatter_plot=figures.plot_true_vs_predicted(scores_by_model),
        mean_error_maps=_render_error_maps(Image.new("RGB", (640, 480), "white"), mean_errors, 0.05),
        worst_images=images[: len(worst_indices)],
        differing_images=images[len(worst_indices) :],
        error_colors=figures.list_error_colors(),
    )


def _build_model_names(results: Sequence[EvaluationResult]) -> list[str]:
    """Return the last component of each model's name, with its number if two are the same."""
    names = [truncate_start((result.model or "").rpartition("/")[2], 40) for result in results]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _get_region_errors(score: ImageScore) -> NDArray[np.float64]:
    assert score.region_errors is not None  # Only the baseline has none, and it has no report.
    return score.region_errors


def _describe_image(
    example: LabelledImage, scores: Sequence[ImageScore], cameras: Cameras | None, show_faces: bool
) -> dict[str, Any]:
    """Return the template context of one image: its labelled heads, and each model's error map."""
    annotation, image = example
    roi = None if annotation.roi is None else load_mask(annotation.roi)
    heads_xy, *_ = select_scored_heads(
        annotation, roi, None if cameras is None else cameras.match_camera(annotation.uri)
    )
    scale = _PANEL_SIDE / max(annotation.size_hw)
    height, width = (max(1, round(side * scale)) for side in annotation.size_hw)
    panel = Image.fromarray(image.rgb if show_faces else blur_background(image.rgb)).resize((width, height))
    return {
        "scores": scores,
        "marked_photo": figures.render_head_marks(panel, heads_xy * scale),
        "error_maps": _render_error_maps(panel, [_get_region_errors(score) for score in scores], 1),
    }


def _render_error_maps(image: Image.Image, errors: Sequence[NDArray[np.float64]], min_scale: float) -> dict[str, Any]:
    """Render each model's `errors` on one color scale, which extends to at least ±`min_scale`."""
    max_error = max(float(np.abs(errors).max()), min_scale)
    return {"max_error": max_error, "images": [figures.render_error_map(image, item, max_error) for item in errors]}
