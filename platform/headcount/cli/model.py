"""headcount model"""

from headcount import api
from headcount.cli import options
from headcount.cli.console import ProgressReporter, print_json, print_result, print_table


def list_models(*, as_json: options.Json = False) -> None:
    """List the bundled models."""
    rows = []
    for model in api.list_models():
        if as_json:
            manifest = model.manifest.model_dump(mode="json", exclude={"provenance": {"training_image_hashes"}})
            print_json({"name": model.name, "default": model.is_default, **manifest})
        name = f"{model.name} (default)" if model.is_default else model.name
        rows.append([name, model.description, model.manifest.provenance.training_data])
    if not as_json:
        print_table(["model", "description", "training data"], rows, text_column_count=3)


def import_model(
    source_uri: options.File, output_directory: options.OutputDirectory, *, overwrite: options.Overwrite = False
) -> None:
    """Create a model directory from an ONNX network, or from the .h5 weights of svishwa/crowdcount-mcnn.

    Example: `headcount model import mcnn_shtechA_660.h5 reference-a/`.

    Parameters
    ----------
    source_uri
        A .onnx file that maps float RGB images to a density map, or a .h5 file.
    output_directory
        The new model's directory.
    """
    api.import_model(source_uri, output_directory, overwrite=overwrite)
    print_result(f"Model: {output_directory}")


def export_model(model: options.Model, output_uri: options.File, *, overwrite: options.Overwrite = False) -> None:
    """Write a model as one ONNX file, from RGB pixels to the count, that needs no headcount code.

    Example: `headcount model export default counter.onnx`.

    Parameters
    ----------
    output_uri
        The .onnx file to write.
    """
    manifest = api.export_model(model, output_uri, overwrite=overwrite)
    print_result(
        f"Wrote {output_uri}. Input: image, uint8 RGB of shape (batch, height, width, 3). Outputs: count and density."
    )
    if manifest.network.resize_policy != "none":
        print_result("It does not resize, so on large images its counts differ from headcount's.")


def quantize_model(
    model: options.Model,
    data: options.Data,
    output_directory: options.OutputDirectory,
    *,
    dataset: options.Dataset = None,
    scene: options.Scene = None,
    label: options.Label = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a copy of a model with an int8 graph, calibrated and validated on images outside the test split.

    Example: `headcount model quantize my-model/ density/ my-model-int8/`.

    Parameters
    ----------
    output_directory
        The new model's directory.
    """
    with ProgressReporter() as progress:
        manifest = api.quantize_model(
            model,
            data,
            output_directory,
            dataset=dataset,
            scene=scene,
            label=label,
            overwrite=overwrite,
            progress=progress,
        )
    consequence = "" if manifest.allows_precision("int8") else ", which exceeds the limit, so int8 will not be used"
    print_result(f"int8 counts differ from float32 by {manifest.drift['int8']:.2%}{consequence}.")
    print_result(f"Model: {output_directory}")
