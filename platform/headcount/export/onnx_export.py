"""Exporting a torch network as the ONNX graph of a model directory."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx import helper
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_softplus
from torch import Tensor, nn

from headcount.errors import FormatError
from headcount.export.quantization.graph_editor import get_attributes
from headcount.models.model_directory import Model, build_model
from headcount.models.registry import ARCHITECTURES
from headcount.schemas.manifest import Interval, ModelConfig, Provenance

_MAX_FLOAT32_BYTES = 40 * 10**6  # A larger network's weights are stored as float16.
_OPSET = 20
_EXAMPLE_SIZE = 96
_SOFTPLUS_THRESHOLD = 20.0


class _PixelInput(nn.Module):
    """Adapts a network to uint8 input: (N, H, W, 3) RGB, or (N, 1, H, W) luma."""

    def __init__(self, network: nn.Module, channels: int) -> None:
        super().__init__()
        self.network, self._channels = network, channels

    def forward(self, pixels: Tensor) -> Tensor:
        image = pixels.float() if self._channels == 1 else pixels.float().permute(0, 3, 1, 2).contiguous()
        density: Tensor = self.network(image * (1 / 255))
        return density


def export_network(
    network: nn.Module, config: ModelConfig, provenance: Provenance, interval: Interval | None = None
) -> Model:
    """Return a Model with the weights of `network` and their graph. `network` is not modified."""
    network = copy.deepcopy(network).cpu().eval().to(memory_format=torch.contiguous_format)
    if hasattr(network, "fold_batch_norm"):
        network.fold_batch_norm()  # type: ignore[operator]
    state_dict = network.state_dict()
    if sum(tensor.nbytes for tensor in state_dict.values()) > _MAX_FLOAT32_BYTES:
        state_dict = {
            name: tensor.half() if tensor.ndim > 1 and tensor.is_floating_point() else tensor
            for name, tensor in state_dict.items()
        }
        network.load_state_dict(state_dict)
    weights = {name: tensor.numpy().copy(order="C") for name, tensor in state_dict.items()}
    return build_model(config, weights, _export_graph(network, config), provenance, interval)


def _export_graph(network: nn.Module, config: ModelConfig) -> bytes:
    spec, dynamic = config.input_spec, torch.export.Dim.DYNAMIC
    base_size = -(-_EXAMPLE_SIZE // spec.alignment) * spec.alignment
    height, width = (spec.tile_size, spec.tile_size) if spec.tile_size else (2 * base_size, 3 * base_size)
    shape, size_axes = ((2, 1, height, width), (2, 3)) if spec.channels == 1 else ((2, height, width, 3), (1, 2))
    # torch.export cannot solve the size constraints of a user's skip connections unless it is given the alignment.
    declares_alignment = config.architecture not in ARCHITECTURES and spec.alignment > 1
    dynamic_axes: dict[int, Any] = {0: dynamic}
    for axis in () if spec.tile_size else size_axes:
        dynamic_axes[axis] = spec.alignment * torch.export.Dim(f"size_{axis}", min=2) if declares_alignment else dynamic
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                _PixelInput(network, spec.channels).eval(),
                (torch.zeros(shape, dtype=torch.uint8),),
                input_names=["gray" if spec.channels == 1 else "image"],
                output_names=["density"],
                dynamic_shapes=(dynamic_axes,),
                opset_version=_OPSET,
                custom_translation_table={torch.ops.aten.softplus.default: _translate_softplus},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FormatError(f"cannot export {config.architecture} to ONNX: {cause:.300}") from error
    assert program is not None
    model = program.model_proto
    _replace_ceil_mode(model.graph)
    return _strip_metadata(model)


def _replace_ceil_mode(graph: onnx.GraphProto) -> None:
    """Give 2×2 max pools the equivalent "same" padding. With ceil_mode, OpenVINO pools a side of 1 to an empty map."""
    expected = {"ceil_mode": 1, "kernel_shape": [2, 2], "strides": [2, 2], "pads": [0] * 4, "dilations": [1, 1]}
    for node in graph.node:
        if node.op_type == "MaxPool" and expected.items() <= get_attributes(node).items():
            replacement = helper.make_node(
                "MaxPool", [], [], kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_UPPER"
            )
            node.ClearField("attribute")
            node.attribute.extend(replacement.attribute)


def _translate_softplus(self: Any, beta: float = 1.0, threshold: float = _SOFTPLUS_THRESHOLD) -> Any:
    """Emit a bare Softplus, which fuses with a convolution. Above the default threshold it equals its input."""
    if (beta, threshold) == (1, _SOFTPLUS_THRESHOLD):
        return opset18.Softplus(self)
    return aten_softplus(self, beta, threshold)


def _strip_metadata(model: onnx.ModelProto) -> bytes:
    """Remove stack traces, which contain source paths, and inferred shapes, which may be those of the example."""
    graph = model.graph
    items: list[Any] = [model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output]
    for item in items:
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    graph.ClearField("value_info")
    return bytes(model.SerializeToString())


@contextmanager
def _silence_exporter() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
