"""QuantizeLinear/DequantizeLinear node patterns that OpenVINO runs with int8 kernels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcount.export.gptq import Floats
from headcount.export.quantization.graph_editor import GraphEditor

# Signed values are stored as uint8 too. Without VNNI, oneDNN halves the weights of a layer that has int8 inputs.
SIGNED_ZERO_POINT = 128


class QuantizedTensor(NamedTuple):
    """The NCHW float tensor `name` holds 8-bit integers. The original values are `name` × `scales` + `offsets`."""

    name: str
    scales: Floats
    offsets: Floats | float = 0.0
    zero_point: int = 0


class QuantizedKernel(NamedTuple):
    values: NDArray[np.int8]  # (outputs, inputs per group, height, width)
    scales: Floats  # (outputs,)
    bias: Floats


def add_convolution(graph: GraphEditor, name: str, kernel: QuantizedKernel, **attributes: Any) -> str:
    values, scales = graph.add_constant(kernel.values, np.int8), graph.add_constant(kernel.scales)
    weights = graph.add_node("DequantizeLinear", values, scales, axis=0)
    return graph.add_node("Conv", name, weights, graph.add_constant(kernel.bias), **attributes)


def add_quantize(graph: GraphEditor, name: str, zero_point: int = 0) -> str:
    return graph.add_node("QuantizeLinear", name, graph.add_constant(1), graph.add_constant(zero_point, np.uint8))


def add_dequantize(graph: GraphEditor, name: str, zero_point: int = 0) -> str:
    return graph.add_node("DequantizeLinear", name, graph.add_constant(1), graph.add_constant(zero_point, np.uint8))


def add_rounding(graph: GraphEditor, name: str, zero_point: int = 0) -> str:
    """Round and clip tensor `name` to 8 bits. The result has a float type, but OpenVINO stores it as uint8."""
    return add_dequantize(graph, add_quantize(graph, name, zero_point), zero_point)


def add_channel_operation(graph: GraphEditor, operator: str, name: str, values: Floats) -> str:
    """Apply a binary `operator` to the NCHW tensor `name`, with one of `values` per channel."""
    return graph.add_node(operator, name, graph.add_constant(values.reshape(1, -1, 1, 1)))
