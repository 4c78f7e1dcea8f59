"""Computes Conv, Relu and a 2×2 MaxPool as the maximum of four convolutions, one for each position in the window."""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto

from headcount.export.quantization.graph_editor import GraphEditor, get_attributes
from headcount.export.quantization.input_layers import PixelTransform, add_padded_image
from headcount.export.quantization.layers import Layer
from headcount.export.quantization.qdq_nodes import (
    QuantizedKernel,
    add_convolution,
    add_dequantize,
    add_quantize,
    add_rounding,
)

# On AVX2, OpenVINO's int8 MaxPool is 12 times slower unless the number of channels is a multiple of this.
_POOL_CHANNEL_MULTIPLE = 32


def should_fuse_max_pool(layer: Layer, pool: NodeProto) -> bool:
    """Return True if it is faster, for a size-preserving convolution and a 2×2 pool that keeps an odd last row."""
    output_count, channel_count, height, width = layer.weights.shape
    attributes = get_attributes(pool)
    return (
        (channel_count == 1 if layer.is_first else height > 1 and output_count % _POOL_CHANNEL_MULTIPLE > 0)
        and (layer.group_count, height, height % 2) == (1, width, 1)
        and layer.attributes.get("pads") == [height // 2] * 4
        and attributes["kernel_shape"] == attributes.get("strides") == [2, 2]
        and {*layer.attributes.get("strides", ()), *layer.attributes.get("dilations", ())} <= {1}
        and set(attributes.get("dilations", ())) <= {1}
        and not any(attributes.get("pads", ()))
        and (attributes.get("auto_pad") == b"SAME_UPPER" or attributes.get("ceil_mode") == 1)
    )


def add_pooled_convolution(graph: GraphEditor, name: str, shape_source: str, kernel: QuantizedKernel) -> str:
    """Convolve and pool the quantized tensor `name`, which has the shape of the tensor `shape_source`."""
    radius = kernel.values.shape[-1] // 2

    def add_position(y: int, x: int) -> str:
        pads = [radius - y, radius - x, radius + y, radius + x]
        return add_convolution(graph, name, kernel, strides=[2, 2], pads=pads)

    return _add_window_maximum(graph, add_position, shape_source, [2, 3])


def add_pooled_input_convolution(graph: GraphEditor, transform: PixelTransform, kernel: QuantizedKernel) -> str:
    """Convolve and pool a single-channel image.

    Each 2×2 block of pixels first becomes four channels, because int8 kernels multiply four channels at a time.
    """
    output_count, _, size, _ = kernel.values.shape
    block_count, ones = size // 2 + 1, np.ones(4, np.float32)
    image = add_padded_image(graph, transform, [block_count - 1] * 2 + [block_count] * 2)
    space_to_depth = QuantizedKernel(np.eye(4, dtype=np.int8).reshape(4, 1, 2, 2), ones, 0 * ones)
    blocks = add_rounding(graph, add_convolution(graph, image, space_to_depth, strides=[2, 2]))

    def add_position(y: int, x: int) -> str:
        values = np.pad(kernel.values[:, 0], [(0, 0), (y, 1 - y), (x, 1 - x)])
        values = values.reshape(output_count, block_count, 2, block_count, 2).transpose(0, 2, 4, 1, 3)
        shifted = kernel._replace(values=values.reshape(output_count, 4, block_count, block_count))
        return add_convolution(graph, blocks, shifted)

    return _add_window_maximum(graph, add_position, graph.input.name, transform.permutation[2:])


def _add_window_maximum(
    graph: GraphEditor, add_position: Callable[[int, int], str], shape_source: str, spatial_axes: list[int]
) -> str:
    def add_activation(y: int, x: int) -> str:
        return add_quantize(graph, graph.add_node("Relu", add_position(y, x)))

    def add_masked_max(first: str, second: str, mask: str) -> str:
        return graph.add_node("Max", graph.add_node("Mul", second, mask), first)

    row_mask = _add_pair_mask(graph, shape_source, spatial_axes[0], [1, 1, -1, 1])
    column_mask = _add_pair_mask(graph, shape_source, spatial_axes[1], [1, 1, 1, -1])
    upper, lower = (add_masked_max(add_activation(y, 0), add_activation(y, 1), column_mask) for y in (0, 1))
    return add_dequantize(graph, add_masked_max(upper, lower, row_mask))


def _add_pair_mask(graph: GraphEditor, shape_source: str, axis: int, mask_shape: list[int]) -> str:
    """Return 1 for each pair of indices along `axis` of `shape_source`, and 0 for an unpaired last one."""
    one, two, axis_index, shape = (graph.add_constant(value, np.int64) for value in (1, 2, axis, mask_shape))
    length = graph.add_node("Gather", graph.add_node("Shape", shape_source), axis_index)
    is_paired = graph.add_node("Less", graph.add_node("Range", one, graph.add_node("Add", length, one), two), length)
    return graph.add_node("Reshape", graph.add_node("Cast", is_paired, to=TensorProto.UINT8), shape)
