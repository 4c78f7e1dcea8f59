"""headcount preprocess and prelabel"""

from typing import TYPE_CHECKING, Annotated, Literal, cast

from cyclopts import Parameter

from headcount import api
from headcount.cli import options
from headcount.cli.console import ProgressReporter, print_json, print_message, print_result, print_table
from headcount.progress import format_count

if TYPE_CHECKING:
    from headcount.pipelines.preprocess import PreprocessResult


def preprocess_dataset(
    source: str,
    output_directory: options.OutputDirectory,
    *,
    kernel: Literal["adaptive", "fixed", "perspective"] = "adaptive",
    sigma: float | None = None,
    k: int = 3,
    beta: float = 0.3,
    stride: int = 4,
    dataset: options.Dataset = None,
    scene: options.Scene = None,
    label: options.Label = None,
    overwrite: options.Overwrite = False,
    max_failed_fraction: options.MaxFailedFraction = 0.05,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
    address: options.Address = None,
) -> None:
    """Convert a dataset's labels to a density table.

    Example: `headcount preprocess ShanghaiTech/ density/`.

    Parameters
    ----------
    source
        A directory or glob with images and their labels, or one label file. The label format is detected.
    output_directory
        The table's directory. A later run processes only the images and labels that changed.
    kernel
        The method that sets the standard deviation of each head's Gaussian.
    sigma
        The fixed kernel's standard deviation, in pixels.
    k
        The number of nearest neighbors that the adaptive kernel uses.
    beta
        The ratio of the adaptive kernel's standard deviation to the mean distance to those neighbors.
    stride
        The side of a stored density cell, in pixels.
    """
    try:
        with ProgressReporter() as progress:
            result = api.preprocess_dataset(
                source,
                output_directory,
                kernel=kernel,
                sigma=sigma,
                k=k,
                beta=beta,
                stride=stride,
                dataset=dataset,
                scene=scene,
                label=label,
                overwrite=overwrite,
                max_failed_fraction=max_failed_fraction,
                dry_run=dry_run,
                address=address,
                progress=progress,
            )
    except api.ExcessFailuresError as error:
        _print_preprocess_result(cast("PreprocessResult", error.result), output_directory, dry_run, as_json)
        raise
    _print_preprocess_result(result, output_directory, dry_run, as_json)


def prelabel_images(
    image_directory: Annotated[str, Parameter(name="--folder")],
    output_uri: options.File,
    *,
    model: options.Model = "default",
    max_images: Annotated[int | None, Parameter(name="--most"), options.AT_LEAST_ONE] = None,
    label: str = "head",
    image_prefix: str | None = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
) -> None:
    """Write a model's predicted head positions for CVAT or Label Studio, as initial labels.

    Example: `headcount prelabel frames/north/ north.xml --most 20`.

    Parameters
    ----------
    image_directory
        A directory of images.
    output_uri
        The file to write: a .xml file for CVAT, or a .json file for Label Studio.
    max_images
        Select at most this many images, evenly spaced in name order.
    label
        The class of the points.
    image_prefix
        What Label Studio prepends to an image's relative path to load it. By default its local files prefix.
    """
    with ProgressReporter() as progress:
        result = api.prelabel_images(
            image_directory,
            output_uri,
            model=model,
            max_images=max_images,
            label=label,
            image_prefix=image_prefix,
            overwrite=overwrite,
            device=device,
            progress=progress,
        )
    if max_images and max_images < result.available_image_count:
        for image_uri in result.image_uris:
            print_result(image_uri)
    heads, images = format_count(result.head_count, "head"), format_count(len(result.image_uris), "image")
    print_message(f"Predicted {heads} in {images}: {output_uri}")


def _print_preprocess_result(result: PreprocessResult, output_directory: str, dry_run: bool, as_json: bool) -> None:
    processed, unchanged = format_count(result.summary.new_images, "image"), f"{result.summary.unchanged:,} unchanged"
    if as_json:
        print_json(result.summary.model_dump(mode="json"))
    elif dry_run:
        print_result(f"Would preprocess {processed}, and leave {unchanged}.")
    else:
        image_counts, head_counts = result.image_counts, result.head_counts
        rows = [[*key, f"{image_counts[key]:,}", f"{head_counts[key]:,}"] for key in sorted(image_counts)]
        rows.append(["total", "", f"{image_counts.total():,}", f"{head_counts.total():,}"])
        print_table(["dataset", "split", "images", "heads"], rows, text_column_count=2)
        print_result(f"Preprocessed {processed}, and left {unchanged}. Density table: {output_directory}")
