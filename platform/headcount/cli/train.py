"""headcount train, finetune, adapt, crossval, recipes and demo"""

from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from headcount import api
from headcount.cli import options
from headcount.cli.console import ProgressReporter, print_result, print_table
from headcount.cli.evaluate import print_evaluation
from headcount.progress import format_count

if TYPE_CHECKING:
    from headcount.schemas.manifest import Manifest


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    """The flags that train, finetune and crossval share. The field names are keywords of `api.train_model`.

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
    check_labels
        Refuse labels that do not match their images.
    workers
        The number of data-parallel workers. By default one for each GPU, or one on the CPU.
    executor
        Where to train: on Ray Train, or in this process. auto is local for fine-tuning with one worker and no
        cluster, and ray otherwise.
    checkpoint_seconds
        The time between checkpoints.
    """

    passes: float | None = None
    batch_size: Annotated[int | None, Parameter(name="--batch")] = None
    seed: int | None = None
    validation_fraction: Annotated[float | None, Parameter(name="--validation-share")] = None
    layers: Literal["all", "last-two"] | None = None
    dataset: options.Dataset = None
    scene: options.Scene = None
    label: options.Label = None
    check_labels: bool = True
    workers: Annotated[int | None, options.AT_LEAST_ONE] = None
    device: options.Device = "auto"
    executor: Literal["auto", "ray", "local"] = "auto"
    address: options.Address = None
    checkpoint_seconds: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 30
    overwrite: options.Overwrite = False


_DEFAULT_FLAGS = TrainingFlags()
ModelDirectory = Annotated[
    str, Parameter(name="--out", help="The model's directory. Repeat an interrupted command to resume it.")
]
RecipeName = Annotated[str, Parameter(help="A name from `headcount recipes`, or a TOML file.")]


def train_model(
    data: options.Data,
    output_directory: ModelDirectory,
    *,
    recipe: RecipeName = "default",
    flags: TrainingFlags = _DEFAULT_FLAGS,
) -> None:
    """Train a new model: MCNN from random weights, unless the recipe names another architecture.

    Example: `headcount train density/ my-model/ --dataset shanghaitech-a`.
    """
    with ProgressReporter() as progress:
        manifest = api.train_model(data, output_directory, recipe=recipe, progress=progress, **asdict(flags))
    _print_training_result(manifest, output_directory)


def finetune_model(
    data: options.Data,
    output_directory: ModelDirectory,
    *,
    model: options.Model = "default",
    recipe: RecipeName = "finetune",
    flags: TrainingFlags = _DEFAULT_FLAGS,
) -> None:
    """Train an existing model further, on other data.

    Example: `headcount finetune frames/north/ north-model/`.
    """
    with ProgressReporter() as progress:
        manifest = api.finetune_model(
            data, output_directory, model=model, recipe=recipe, progress=progress, **asdict(flags)
        )
    _print_training_result(manifest, output_directory)


def adapt_model(
    frames: str,
    output_directory: ModelDirectory,
    *,
    model: options.Model = "default",
    method: Literal["teacher", "retrieval"] = "teacher",
    teacher: str | None = None,
    data: str | None = None,
    person_heights: tuple[float, float] | None = None,
    recipe: str | None = None,
    max_frames: int = 40,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a model to one camera, from frames with no labels.

    Example: `headcount adapt frames/north/ north-model/`.

    Parameters
    ----------
    frames
        A directory or glob of the camera's images, with both low and high counts.
    method
        teacher trains on the frames as a teacher labels them. retrieval trains on similar patches of labelled data.
    teacher
        The slower, more accurate model that labels the frames. By default accurate.
    data
        For retrieval: a density table or a labelled dataset.
    person_heights
        For retrieval with a cross-scene model: an adult's height at the top and at the bottom of the frame, as
        fractions of the frame's height.
    recipe
        A name from `headcount recipes`, or a TOML file. By default adapt or retrieval, by the method.
    max_frames
        Label at most this many frames, evenly spaced in the order of their names.
    """
    with ProgressReporter() as progress:
        manifest = api.adapt_model(
            frames,
            output_directory,
            method=method,
            teacher=teacher,
            data=data,
            person_heights=person_heights,
            model=model,
            recipe=recipe,
            max_frames=max_frames,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    if method == "teacher":
        print_result("The validation errors are against the teacher's labels, not against true counts.")
    _print_training_result(manifest, output_directory)


def cross_validate_model(
    data: options.Data,
    output_directory: options.OutputDirectory,
    *,
    fold_count: Annotated[int, Parameter(name="--folds")] = 5,
    initial_model: Annotated[str | None, Parameter(name="--start-from")] = None,
    recipe: str | None = None,
    as_json: options.Json = False,
    flags: TrainingFlags = _DEFAULT_FLAGS,
) -> None:
    """Train and score a model on each of k seeded folds.

    Example: `headcount crossval UCF_CC_50/ folds/ --start-from mcnn-a --recipe transfer`.

    Parameters
    ----------
    output_directory
        The directory for the folds' models. Repeat an interrupted command to resume it.
    fold_count
        The number of folds. A test split is excluded from them.
    initial_model
        A model to fine-tune on each fold, instead of training from random weights.
    recipe
        A name from `headcount recipes`, or a TOML file. By default that of train, or of finetune with --start-from.
    """
    with ProgressReporter() as progress:
        result = api.cross_validate_model(
            data,
            output_directory,
            fold_count=fold_count,
            model=initial_model,
            recipe=recipe,
            progress=progress,
            **asdict(flags),
        )
    print_evaluation(result, as_json)


def list_recipes() -> None:
    """List the bundled recipes."""
    rows = [[name, recipe.description] for name, recipe in api.list_recipes().items()]
    print_table(["recipe", "description"], rows, text_column_count=2)


def run_demo(output_directory: Annotated[str | None, Parameter(name="--folder")] = None) -> None:
    """Generate synthetic crowds, then preprocess them, train on them and count them. Needs no data.

    Parameters
    ----------
    output_directory
        A new directory for the demo's output. By default headcount-demo, with a number appended if that exists.
    """
    with ProgressReporter() as progress:
        result = api.run_demo(output_directory, progress=progress)
    _print_training_result(result.manifest, result.model_uri)
    print_result()
    rows = [[PurePath(score.uri).name, str(score.true), f"{score.predicted:.1f}"] for score in result.scores]
    print_table(["test image", "ground truth", "predicted"], rows)
    print_result(f"Heat maps: {result.gallery_uri}")
    print_result("This model was trained only on synthetic people. For photos, run: headcount count PHOTO")


def _print_training_result(manifest: Manifest, output_directory: str) -> None:
    metrics = manifest.provenance.metrics
    if rejected_mae := metrics.get("rejected_validation_mae"):
        initial_mae = metrics["validation_mae"]
        print_result(
            f"Validation MAE {rejected_mae:.1f}, from {initial_mae:.1f} before, so the initial weights are kept."
        )
    elif "validation_mae" in metrics:
        images = format_count(int(metrics["validation_images"]), "image")
        starting_mae = metrics.get("starting_validation_mae")
        change = "" if starting_mae is None else f", from {starting_mae:.1f} before"
        print_result(f"Validation MAE {metrics['validation_mae']:.1f}{change}, on {images}.")
    if manifest.int8_hash and not manifest.allows_precision("int8"):
        print_result(f"int8 counts differ from float32 by {manifest.drift['int8']:.1%}, so int8 will not be used.")
    if manifest.interval is None:
        print_result("The model has no prediction interval: calibration needs 3 validation images that contain people.")
    print_result(
        f"Trained in {metrics['seconds'] / 60:.1f} minutes. "
        f"Model: {output_directory} (TensorBoard logs in its curves directory)"
    )
