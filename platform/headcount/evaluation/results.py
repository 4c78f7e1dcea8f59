"""Per-image scores, and their aggregation into error metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headcount.evaluation.metrics import (
    GAME_LEVELS,
    compute_bootstrap_intervals,
    compute_count_errors,
    compute_relative_error,
)


@dataclass(frozen=True)
class ImageScore:
    """The true and the predicted count of one image, or of one zone in it.

    `group` is the dataset, followed by its scene if it has scenes; for a zone it is "CAMERA/ZONE".
    `is_training_image` is None if the model does not record its training images. `region_errors` is the predicted
    minus the true count in each region of an 8×8 grid over the image.
    """

    uri: str
    group: str
    true: int
    predicted: float
    game: tuple[float, ...] = ()
    interval: tuple[float, float] | None = None
    is_training_image: bool | None = None
    zones: tuple[ImageScore, ...] = ()
    region_errors: NDArray[np.float64] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class CountErrors:
    """Error metrics over a set of images.

    `bias` is the mean signed error. `relative_error` is the summed absolute error divided by the summed true count,
    or None if that is zero. `coverage` is the fraction of true counts inside the predicted intervals.
    """

    image_count: int
    mae: float
    rmse: float
    bias: float
    relative_error: float | None
    coverage: float | None
    mean_interval_width: float | None

    def to_json_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        document = {
            "images": self.image_count,
            "mae": self.mae,
            "rmse": self.rmse,
            "bias": self.bias,
            "relative_error": self.relative_error,
        }
        if self.coverage is not None:
            document |= {"coverage": self.coverage, "width": self.mean_interval_width}
        return document


@dataclass(frozen=True)
class EvaluationResult(CountErrors):
    """The `CountErrors` over all images, with breakdowns.

    `intervals` has the 95% bootstrap intervals of "mae", "rmse" and "bias". `game` has the GAME metric by level.
    `training_overlap` is the number of images that the model was trained on, or None if it does not record them;
    `unseen` has the errors over the other images if both kinds occur. `mae_difference_interval` is the 95% paired
    bootstrap interval of this model's MAE minus that of the first model of a comparison.
    """

    intervals: dict[str, tuple[float, float]]
    game: dict[int, float]
    groups: dict[str, CountErrors]
    zones: dict[str, CountErrors]
    training_overlap: int | None
    unseen: CountErrors | None
    scores: list[ImageScore] = field(repr=False)
    model: str | None = None
    mae_difference_interval: tuple[float, float] | None = None

    @property
    def mean_group_mae(self) -> float:
        """The unweighted mean of the groups' MAE."""
        return fmean(errors.mae for errors in self.groups.values())

    @property
    def mean_group_relative_error(self) -> float | None:
        """The unweighted mean of the groups' relative error, over the groups that contain people."""
        values = [errors.relative_error for errors in self.groups.values() if errors.relative_error is not None]
        return fmean(values) if values else None

    def to_json_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        document = super().to_json_dict()
        if self.model is not None:
            document = {"model": self.model, **document, "training_overlap": self.training_overlap}
        if len(self.groups) > 1:
            document["groups"] = {name: errors.to_json_dict() for name, errors in self.groups.items()}
            document["mean_group_mae"] = self.mean_group_mae
            document["mean_group_relative_error"] = self.mean_group_relative_error
        optional_fields = {
            "intervals": self.intervals,
            "game": self.game,
            "zones": {name: errors.to_json_dict() for name, errors in self.zones.items()},
            "unseen": self.unseen and self.unseen.to_json_dict(),
            "mae_difference_interval": self.mae_difference_interval,
        }
        return document | {name: value for name, value in optional_fields.items() if value}


def summarize_scores(scores: Sequence[ImageScore], model_name: str | None = None) -> EvaluationResult:
    """Aggregate `scores` over all images, over each group and over each zone."""
    unseen_scores = [score for score in scores if not score.is_training_image]
    mean_game = np.mean([score.game for score in scores], axis=0).tolist()
    return EvaluationResult(
        **vars(_compute_errors(scores)),
        intervals=compute_bootstrap_intervals(*_get_counts(scores)),
        game=dict(zip(GAME_LEVELS, mean_game, strict=True)) if mean_game else {},
        groups=_compute_group_errors(scores),
        zones=_compute_group_errors(zone_score for score in scores for zone_score in score.zones),
        training_overlap=None if scores[0].is_training_image is None else len(scores) - len(unseen_scores),
        unseen=_compute_errors(unseen_scores) if 0 < len(unseen_scores) < len(scores) else None,
        scores=list(scores),
        model=model_name,
    )


def compute_mae_difference_interval(result: EvaluationResult, reference: EvaluationResult) -> tuple[float, float]:
    """Return the 95% paired bootstrap interval of `result.mae - reference.mae`. Both must score the same images."""
    errors, reference_errors = (np.abs(np.subtract(*_get_counts(item.scores))) for item in (result, reference))
    return compute_bootstrap_intervals(reference_errors, errors)["bias"]


def _compute_group_errors(scores: Iterable[ImageScore]) -> dict[str, CountErrors]:
    scores_by_group = defaultdict(list)
    for score in scores:
        scores_by_group[score.group].append(score)
    return {group: _compute_errors(scores_by_group[group]) for group in sorted(scores_by_group)}


def _compute_errors(scores: Sequence[ImageScore]) -> CountErrors:
    coverage = mean_width = None
    if rows := [(*score.interval, score.true) for score in scores if score.interval]:
        low, high, true = np.transpose(rows)
        coverage, mean_width = float(np.mean((low <= true) & (true <= high))), float(np.mean(high - low))
    return CountErrors(
        image_count=len(scores),
        **compute_count_errors(*_get_counts(scores)),
        relative_error=compute_relative_error(*_get_counts(scores)),
        coverage=coverage,
        mean_interval_width=mean_width,
    )


def _get_counts(scores: Sequence[ImageScore]) -> tuple[list[int], list[float]]:
    return [score.true for score in scores], [score.predicted for score in scores]
