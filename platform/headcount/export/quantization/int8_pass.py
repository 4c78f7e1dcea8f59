"""Rewrites a float32 ONNX graph to int8, in QuantizeLinear/DequantizeLinear form.

Activations have one scale per channel, which int8 kernels do not support. Each quantized tensor is therefore stored in
units of its scales, with a nominal scale of 1, and the real scales are folded into the adjacent weights.

The pass only adds nodes. A consumer that it does not recognize keeps reading the original float32 tensor.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from headcount.export.gptq import Floats, quantize_weights
from headcount.export.quantization.calibration import collect_statistics
from headcount.export.quantization.graph_editor import GraphEditor, get_attributes, get_operator
from headcount.export.quantization.input_layers import add_padded_image, trace_pixel_transform
from headcount.export.quantization.layers import Layer, find_layers
from headcount.export.quantization.pooled_convolution import (
    add_pooled_convolution,
    add_pooled_input_convolution,
    should_fuse_max_pool,
)
from headcount.export.quantization.qdq_nodes import (
    SIGNED_ZERO_POINT,
    QuantizedKernel,
    QuantizedTensor,
    add_channel_operation,
    add_convolution,
    add_rounding,
)
from headcount.export.quantization.tensor_analysis import find_integer_only_tensors, list_scalable_operands
from headcount.inference.backends.openvino import NON_SATURATING_MARKER, compile_graph

# Range beyond the calibration peaks. Coarser scales cost little, but clipping at 0.7 of the peaks moves counts by 15%.
_HEADROOM = 1.8
_MATRIX_HEADROOM = 1.25  # MatMul inputs are usually bounded by a layer normalization.
_DAMPING = 0.003
_LARGE_KERNEL_DAMPING = 0.0003  # The inputs of a large dense kernel are highly correlated.


def quantize_graph(serialized: bytes, calibration_inputs: Iterable[NDArray[np.uint8]]) -> bytes | None:
    """Return the quantized graph, or None if it has no layer to quantize."""
    graph = GraphEditor(serialized)
    # A first layer that cannot take the pixels directly stays in float32, since rounding would discard image bits.
    layers = [layer for layer in find_layers(graph) if not layer.is_first or trace_pixel_transform(graph, layer)]
    if not layers:
        return None
    inputs = list(calibration_inputs)
    _Int8Pass(graph, layers, inputs).rewrite_graph()
    # Weight rounding leaves a bias of up to 1% that all images share. One factor on the output cancels it.
    gain = _sum_outputs(serialized, inputs) / _sum_outputs(graph.serialize(), inputs)
    output_name = graph.output_names[0]
    graph.add_node("Mul", graph.rename_tensor(output_name), graph.add_constant(gain), output=output_name)
    return graph.serialize(metadata={NON_SATURATING_MARKER: "true"})


def _sum_outputs(serialized: bytes, inputs: list[NDArray[np.uint8]]) -> float:
    """Return the total magnitude of the outputs, plus 1 per input so that empty scenes give a gain near 1."""
    request = compile_graph(serialized)
    return sum(float(np.abs(request.infer([pixels])[0]).sum(dtype=np.float64)) + 1 for pixels in inputs)


def _find_partners(layer: Layer) -> NDArray[np.intp] | None:
    """Return, for each weight of one output, the index of the weight that AVX2 multiplies in the same int16 sum."""
    indices = np.arange(layer.weights[0].size).reshape(layer.weights.shape[1], -1)  # (channels, kernel positions)
    if layer.group_count > 1 and layer.weights.shape[:2] == (layer.group_count, 1):
        return None  # Depthwise.
    if layer.group_count > 1 or len(indices) % 4:
        return indices.ravel()  # The pairing depends on which kernel OpenVINO selects.
    return np.ravel(indices[np.arange(len(indices)) ^ 1])


class _Int8Pass:
    def __init__(self, graph: GraphEditor, layers: list[Layer], inputs: Iterable[NDArray[np.uint8]]) -> None:
        self._graph, self._layers = graph, {layer.output_name: layer for layer in layers}
        self._producers = dict(graph.producers)
        self._transforms = {layer: transform for layer in layers if (transform := trace_pixel_transform(graph, layer))}
        self._integer_only = find_integer_only_tensors(graph, self._layers)
        self._statistics = collect_statistics(graph, layers, self._integer_only, inputs)
        self._feature_maps: dict[str, QuantizedTensor] = {}
        self._matrices: dict[str, QuantizedTensor] = {}
        self._kernels: dict[Layer, QuantizedKernel] = {}
        self._nchw_forms: dict[str, str] = {}  # Of tensors whose channels are on the last axis.
        self._leading_shapes: dict[str, str] = {}  # Their shapes without that axis.
        self._shape_sources: dict[str, str] = {}  # A cheaper tensor of the same shape.

    def rewrite_graph(self) -> None:
        for name, layer in self._layers.items():  # In topological order, which bounds the recursion depth.
            if layer.is_convolution:
                self._graph.add_node("Identity", self._add_layer(layer, np.ones(1, np.float32)), output=name)
            else:
                self._replace_matrix_layer(layer)
        for node in self._graph.nodes:
            if get_operator(node) == "Shape":  # Otherwise the float32 tensor would be computed for its shape alone.
                node.input[0] = self._shape_sources.get(node.input[0], node.input[0])

    def _add_layer(self, layer: Layer, output_scales: Floats) -> str:
        """Add the layer as an int8 convolution, whose float32 output is divided by `output_scales`."""
        kernel, attributes = self._get_kernel(layer, output_scales), dict(layer.attributes)
        if transform := self._transforms.get(layer):
            name = add_padded_image(self._graph, transform, attributes.pop("pads", [0] * 4))
        else:
            name = self._quantize_input(layer).name
        return add_convolution(self._graph, name, kernel, **attributes)

    def _get_kernel(self, layer: Layer, output_scales: Floats) -> QuantizedKernel:
        if layer not in self._kernels:
            self._kernels[layer] = self._quantize_kernel(layer)
        values, scales, bias = self._kernels[layer]
        return QuantizedKernel(values, scales / output_scales, bias / output_scales)

    def _quantize_kernel(self, layer: Layer) -> QuantizedKernel:
        """Fold the input's scales and offsets into the weights and bias, and round the weights."""
        source, moments = self._quantize_input(layer), self._statistics.moments[layer.output_name]
        group_count, kernel_area = layer.group_count, layer.weights[0, 0].size
        weights = layer.weights.reshape(group_count, len(layer.weights) // group_count, -1)
        scales, offsets = (
            np.full_like(source.scales, values).repeat(kernel_area).reshape(group_count, -1)
            for values in (source.scales, source.offsets)
        )
        quantized = quantize_weights(
            weights * scales[:, None],
            (moments.get_mean() - offsets) / scales,
            moments.get_covariance(scales),
            partners=_find_partners(layer),
            damping=_LARGE_KERNEL_DAMPING if group_count == 1 and kernel_area > 9 else _DAMPING,
        )
        bias = layer.bias + (weights * offsets[:, None]).sum(axis=2).ravel() + quantized.bias_correction
        shape = layer.weights.shape if layer.is_convolution else (*layer.weights.shape, 1, 1)
        return QuantizedKernel(quantized.values.reshape(shape), quantized.scales, bias)

    def _quantize_input(self, layer: Layer) -> QuantizedTensor:
        if transform := self._transforms.get(layer):
            scales = np.full(layer.weights.shape[1] * layer.group_count, transform.scale, np.float32)
            return QuantizedTensor(self._graph.input.name, scales, transform.offset)
        if layer.is_convolution:
            return self._quantize_feature_map(layer.input_name)
        return self._quantize_matrix(layer.input_name)

    def _quantize_feature_map(self, name: str) -> QuantizedTensor:
        if name in self._feature_maps:
            return self._feature_maps[name]
        graph, operator = self._graph, self._get_scalable_operator(name)
        if operator in ("MaxPool", "Resize", "Slice"):
            tensor = self._quantize_resampling(name)
        else:
            minimum, maximum = self._statistics.ranges[name, 1]
            peaks, zero_point = np.maximum(-minimum, maximum), SIGNED_ZERO_POINT if minimum.min() < 0 else 0
            peaks = np.maximum(peaks, np.median(peaks) / 4) + 1e-6  # A channel may be more active on other images.
            scales = np.asarray(_HEADROOM * peaks / (255 - zero_point), np.float32)
            values = add_rounding(graph, self._add_scaled_producer(name, scales), zero_point)
            tensor = QuantizedTensor(values, scales, zero_point=zero_point)
        if name in self._integer_only:
            self._shape_sources[name] = graph.producers[tensor.name].input[0]
        self._feature_maps[name] = tensor
        return tensor

    def _quantize_resampling(self, name: str) -> QuantizedTensor:
        """Apply a node that only selects values to its quantized input, keeping that input's scales."""
        graph, node = self._graph, self._producers[name]
        source, previous = self._quantize_feature_map(node.input[0]), self._producers.get(node.input[0])
        if node.op_type == "MaxPool" and previous and previous.op_type == "Relu":
            layer = self._layers.get(previous.input[0])
            if layer and layer.is_convolution and should_fuse_max_pool(layer, node):
                kernel = self._get_kernel(layer, source.scales)
                if transform := self._transforms.get(layer):
                    return source._replace(name=add_pooled_input_convolution(graph, transform, kernel))
                input_name = self._quantize_input(layer).name
                shape_source = self._shape_sources.get(layer.input_name, layer.input_name)
                return source._replace(name=add_pooled_convolution(graph, input_name, shape_source, kernel))
        values = graph.add_node(node.op_type, source.name, *node.input[1:], **get_attributes(node))
        return source._replace(name=add_rounding(graph, values, source.zero_point))

    def _get_channel_count(self, name: str) -> int | None:
        value_range = self._statistics.ranges.get((name, 1))
        return len(value_range[0]) if value_range else None

    def _get_scalable_operator(self, name: str) -> str | None:
        """Return the operator that produces `name`, if it can compute that tensor directly in scaled units."""
        if name not in self._integer_only or (channel_count := self._get_channel_count(name)) is None:
            return None
        if name in self._layers:
            return "Conv" if self._layers[name].is_convolution else None
        node = self._producers[name]
        counts = {self._get_channel_count(operand) for operand in list_scalable_operands(self._graph, node)}
        has_matching_channels = None not in counts if node.op_type == "Concat" else counts == {channel_count}
        return node.op_type if counts and has_matching_channels else None

    def _add_scaled_producer(self, name: str, scales: Floats) -> str:
        """Add nodes that compute tensor `name` divided by `scales`, without rounding it."""
        graph, operator = self._graph, self._get_scalable_operator(name)
        if operator not in ("Conv", "Relu", "Add", "Concat"):
            return add_channel_operation(graph, "Mul", name, 1 / scales)
        operands = self._producers[name].input
        if operator == "Conv":
            values = self._add_layer(self._layers[name], scales)
        elif operator == "Concat":
            ends = np.cumsum([self._get_channel_count(operand) or 0 for operand in operands])
            parts = zip(operands, np.split(scales, ends[:-1]), strict=True)
            values = graph.add_node("Concat", *(self._add_scaled_operand(*part) for part in parts), axis=1)
        elif operator == "Add":
            values = graph.add_node("Add", *(self._add_scaled_operand(operand, scales) for operand in operands))
        elif graph.get_only_consumer(operands[0]) and self._get_scalable_operator(operands[0]) in ("Conv", "Add"):
            values = graph.add_node("Relu", self._add_scaled_producer(operands[0], scales))
        else:
            values = graph.add_node("Relu", self._add_scaled_operand(operands[0], scales))
        self._shape_sources[name] = values
        return values

    def _add_scaled_operand(self, name: str, scales: Floats) -> str:
        """Return tensor `name` divided by `scales`, reading its quantized form if it is stored in no other."""
        if self._get_scalable_operator(name) is None:
            return add_channel_operation(self._graph, "Mul", name, 1 / scales)
        source = self._quantize_feature_map(name)
        return add_channel_operation(self._graph, "Mul", source.name, source.scales / scales)

    def _quantize_matrix(self, name: str) -> QuantizedTensor:
        """Quantize a MatMul input asymmetrically. It is never padded, so the offsets fold into the bias exactly."""
        if name not in self._matrices:
            graph, (minimum, maximum) = self._graph, self._statistics.ranges[name, -1]
            spans = np.maximum(maximum - minimum, np.median(maximum - minimum)) + 1e-6
            scales = np.asarray(_MATRIX_HEADROOM * spans / 255, np.float32)
            offsets = (minimum + maximum) / 2 - 127.5 * scales
            if name in self._nchw_forms:
                values = add_channel_operation(graph, "Mul", self._nchw_forms[name], 1 / scales)
                values = add_rounding(graph, add_channel_operation(graph, "Add", values, -offsets / scales))
            else:
                values = graph.add_node("Reshape", name, graph.add_constant([1, -1, 1, len(scales)], np.int64))
                values = graph.add_node("Mul", values, graph.add_constant(1 / scales))
                values = add_rounding(graph, graph.add_node("Add", values, graph.add_constant(-offsets / scales)))
                values = graph.add_node("Transpose", values, perm=[0, 3, 1, 2])
            self._matrices[name] = QuantizedTensor(values, scales, offsets)
        return self._matrices[name]

    def _replace_matrix_layer(self, layer: Layer) -> None:
        """Run a MatMul as a 1×1 convolution, which OpenVINO computes twice as fast on AVX2."""
        graph, name = self._graph, layer.output_name
        values = self._add_layer(layer, np.ones(1, np.float32))
        activation = graph.get_only_consumer(name)
        if activation and get_operator(activation) in ("Gelu", "Relu"):  # Fused with the convolution.
            name = activation.output[0]
            values = graph.add_node(activation.op_type, values, **get_attributes(activation))
        self._nchw_forms[name] = values
        leading_shape = self._leading_shapes.get(layer.input_name) or graph.add_node("Shape", layer.input_name, end=-1)
        self._leading_shapes[name] = leading_shape
        shape = graph.add_node("Concat", leading_shape, graph.add_constant([len(layer.weights)], np.int64), axis=0)
        graph.add_node("Reshape", graph.add_node("Transpose", values, perm=[0, 2, 3, 1]), shape, output=name)
