"""headcount evaluate and baseline"""

from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from headcount import api
from headcount.cli import options
from headcount.cli.console import ProgressReporter, print_json, print_result, print_table

if TYPE_CHECKING:
    from headcount.evaluation.results import CountErrors, EvaluationResult

_ERROR_COLUMNS = ["images", "MAE", "RMSE", "bias", "relative"]


def evaluate_models(
    data: options.Data,
    *,
    models: options.Models = ("default",),
    split: str | None = None,
    dataset: options.Dataset = None,
    scene: options.Scene = None,
    label: options.Label = None,
    zones: str | None = None,
    camera: options.Camera = None,
    as_json: options.Json = False,
    report_uri: Annotated[str | None, Parameter(name="--report")] = None,
    show_faces: bool = False,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Score one or more models against labelled head counts.

    Example: `headcount evaluate ShanghaiTech/part_A_final --model mcnn-a --report errors.html`.

    Parameters
    ----------
    models
        A bundled model's name, or a model directory. Repeat it to compare models. By default the default model.
    split
        train, val, test or all. By default the test split, or every image if the data has no splits.
    zones
        A zones file. Each zone is scored, and each camera's masks apply to both the labels and the prediction.
    report_uri
        Also write an HTML file that shows where each model is wrong, and compares the models.
    show_faces
        Keep the report's photos sharp. By default they are blurred, so that no face is recognizable.
    """
    with ProgressReporter() as progress:
        results = api.compare_models(
            data,
            models,
            split=split,
            dataset=dataset,
            scene=scene,
            label=label,
            zones=zones,
            camera=camera,
            report_uri=report_uri,
            show_faces=show_faces,
            overwrite=overwrite,
            device=device,
            precision=precision,
            progress=progress,
        )
    if as_json or len(results) == 1:
        for result in results:
            print_evaluation(result, as_json)
    else:
        _print_comparison(dict(zip(models, results, strict=True)))


def evaluate_baseline(
    data: options.Data,
    *,
    blocks_per_side: Annotated[int, Parameter(name="--blocks", validator=validators.Number(gte=1, lte=32))] = 8,
    dataset: options.Dataset = None,
    scene: options.Scene = None,
    label: options.Label = None,
    as_json: options.Json = False,
) -> None:
    """Fit the paper's baseline, LBP features and ridge regression, on the train split and score the test split.

    Example: `headcount baseline ShanghaiTech/part_A_final`.

    Parameters
    ----------
    blocks_per_side
        Each image is divided into a grid with this many blocks per side, and each block has one histogram.
    """
    with ProgressReporter() as progress:
        result = api.evaluate_baseline(
            data, blocks_per_side=blocks_per_side, dataset=dataset, scene=scene, label=label, progress=progress
        )
    print_evaluation(result, as_json)


def print_evaluation(result: EvaluationResult, as_json: bool) -> None:
    if as_json:
        print_json(result.to_json_dict())
        return
    print_table(["", *_ERROR_COLUMNS], _format_rows(result))
    print_result("The MAE's 95% interval is {:.1f} to {:.1f}.".format(*result.intervals["mae"]))
    if result.coverage is not None:
        print_result(
            f"The predicted intervals contain {result.coverage:.0%} of the true counts; "
            f"their mean width is {result.mean_interval_width:.1f}."
        )


def _print_comparison(results: dict[str, EvaluationResult]) -> None:
    rows = [[name, *row] for name, result in results.items() for row in _format_rows(result)]
    print_table(["model", "", *_ERROR_COLUMNS], rows, text_column_count=2)
    (first_name, first_result), *others = results.items()
    for name, result in others:
        low, high = result.mae_difference_interval or (0, 0)
        print_result(
            f"MAE of {name} minus {first_name}: {result.mae - first_result.mae:+.2f} "
            f"(95% interval {low:+.2f} to {high:+.2f})."
        )


def _format_rows(result: EvaluationResult) -> list[list[str]]:
    rows = [_format_row(f"zone {name}", errors) for name, errors in result.zones.items()]
    if len(result.groups) > 1:
        rows += [_format_row(name, errors) for name, errors in result.groups.items()]
        mean_relative_error = _format_percentage(result.mean_group_relative_error)
        rows.append(["mean of groups", "", f"{result.mean_group_mae:.2f}", "", "", mean_relative_error])
    if result.unseen:
        rows.append(_format_row("unseen images", result.unseen))
    return [*rows, _format_row("all", result)]


def _format_row(name: str, errors: CountErrors) -> list[str]:
    metrics = [f"{errors.mae:.2f}", f"{errors.rmse:.2f}", f"{errors.bias:+.2f}"]
    return [name, f"{errors.image_count:,}", *metrics, _format_percentage(errors.relative_error)]


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"
