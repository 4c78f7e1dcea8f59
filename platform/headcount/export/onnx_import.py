"""Creating a model directory from an ONNX density network."""

import hashlib
from pathlib import PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, external_data_helper

from headcount import storage
from headcount.errors import FormatError, SettingsError
from headcount.export.graph_wrapper import DENSITY_OUTPUT, IMAGE_INPUT, MIN_OPSET, wrap_graph
from headcount.inference.backends.openvino import compile_graph
from headcount.models.contract import measure_alignment, measure_stride
from headcount.models.model_directory import build_model, save_model, validate_model_directory
from headcount.schemas.manifest import InputSpec, Manifest, ModelConfig, Provenance

_EXPECTED_INPUT = "float32 RGB of shape (N, 3, H, W), or uint8 RGB of shape (N, H, W, 3)"
_CONVERT_TO_FLOAT = """
    float_image = Cast <to = 1> (image)
    planar_image = Transpose <perm = [0, 3, 1, 2]> (float_image)
    network_input = Div(planar_image, max_pixel_value)
"""


def import_onnx_model(uri: str, directory: str, *, overwrite: bool = False) -> Manifest:
    """Import a graph from RGB images to people per cell. The model counts on a CPU, and cannot be fine-tuned."""
    validate_model_directory(directory, overwrite=overwrite)
    network = _read_network(uri)
    is_float, tile_size = _describe_input(network, uri)
    graph = wrap_graph(
        network,
        f"({IMAGE_INPUT}) => ({DENSITY_OUTPUT}) <float max_pixel_value = {{255}}>",
        _CONVERT_TO_FLOAT if is_float else "network_input = Identity(image)",
        "density = Cast <to = 1> (network_output)",
    )
    if tile_size:
        for dimension in graph.graph.input[0].type.tensor_type.shape.dim[1:3]:
            dimension.dim_value = tile_size
    serialized = bytes(graph.SerializeToString())
    config = _describe_graph(serialized, InputSpec.validate_settings({"tile_size": tile_size}, uri), uri)
    # The weights stay in the graph. Storing its digest gives each imported model its own `weights_hash`.
    weights = {"graph_sha256": np.frombuffer(hashlib.sha256(serialized).digest(), np.uint8)}
    provenance = Provenance(training_data=f"imported from {uri.rpartition('/')[2]}")
    return save_model(directory, build_model(config, weights, serialized, provenance))


def _read_network(uri: str) -> onnx.ModelProto:
    """Return a self-contained model at `MIN_OPSET` or later, with one output and no initializer among its inputs."""
    try:
        model = onnx.load_from_string(storage.read_bytes(uri))
        _embed_external_data(model, uri)
        onnx.checker.check_model(model)
        if next((entry.version for entry in model.opset_import if not entry.domain), MIN_OPSET) < MIN_OPSET:
            model = onnx.version_converter.convert_version(model, MIN_OPSET)
    except (DecodeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FormatError(f"{uri} is not a readable ONNX file ({cause:.200})") from None
    graph = model.graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializer_names]
    outputs = [value for value in graph.output if value.name == "density"] or list(graph.output)
    if len(inputs) != 1 or len(outputs) != 1:
        raise FormatError(
            f"{uri} has {len(inputs)} inputs and {len(outputs)} outputs; expected one input, "
            "and either one output or an output named 'density'"
        )
    for field, values in (("input", inputs), ("output", outputs)):
        graph.ClearField(field)
        getattr(graph, field).extend(values)
    model.ir_version = max(model.ir_version, 4)  # Earlier versions require every initializer to be an input.
    return model


def _embed_external_data(model: onnx.ModelProto, uri: str) -> None:
    """Read weights from the files beside `uri`, where torch.onnx.export writes them by default."""
    contents: dict[str, bytes] = {}
    for tensor in filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model)):
        reference = external_data_helper.ExternalDataInfo(tensor)
        location, offset = reference.location, reference.offset or 0
        if PurePosixPath(location).name != location or location == "..":
            raise FormatError(f"{uri} refers to the external data {location!r}; expected a file in the same directory")
        if location not in contents:
            contents[location] = storage.read_bytes(f"{uri.rpartition('/')[0]}/{location}")
        tensor.raw_data = contents[location][offset : offset + reference.length if reference.length else None]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _describe_input(model: onnx.ModelProto, uri: str) -> tuple[bool, int | None]:
    """Return whether the input is float32, and its side if that is fixed."""
    (value,) = model.graph.input
    tensor_type = value.type.tensor_type
    shape = [dimension.dim_value if dimension.dim_value > 0 else None for dimension in tensor_type.shape.dim]
    is_float = tensor_type.elem_type == TensorProto.FLOAT
    is_supported = len(shape) == 4 and (is_float or tensor_type.elem_type == TensorProto.UINT8)
    if not is_supported or shape[1 if is_float else 3] not in (3, None):
        raise FormatError(f"{uri} has the input {onnx.helper.printable_value_info(value)}; expected {_EXPECTED_INPUT}")
    height, width = shape[2:] if is_float else shape[1:3]
    if height != width:
        raise FormatError(f"{uri} has a fixed input of height {height} and width {width}; expected dynamic or square")
    return is_float, height


def _describe_graph(graph: bytes, spec: InputSpec, uri: str) -> ModelConfig:
    try:
        request = compile_graph(graph)
    except Exception as error:  # OpenVINO's frontend has several exception types with no common base class.
        raise FormatError(f"OpenVINO cannot compile {uri}: {' '.join(str(error).split())[-250:]}") from None

    def probe_shape(height: int, width: int, batch_size: int = 1) -> tuple[int, ...]:
        return tuple(request.infer([np.zeros((batch_size, height, width, 3), np.uint8)])[0].shape)

    try:
        stride, probe_size = measure_stride(probe_shape, spec, uri)
        alignment = measure_alignment(probe_shape, spec, stride, probe_size, uri)
    except SettingsError as error:
        raise FormatError(str(error)) from None
    if spec.tile_size:  # Only tiles are batched on a CPU.
        try:
            accepts_batches = probe_shape(probe_size, probe_size, 3) == (
                3,
                1,
                probe_size // stride,
                probe_size // stride,
            )
        except RuntimeError:
            accepts_batches = False
        if not accepts_batches:
            raise FormatError(f"{uri} accepts only one image at a time; export it with a dynamic batch dimension")
    return ModelConfig(architecture="onnx", stride=stride, input_spec=spec.model_copy(update={"alignment": alignment}))
