"""The nodes of a graph that multiply an activation by constant weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import NodeProto

from headcount.export.gptq import Floats
from headcount.export.quantization.graph_editor import GraphEditor, get_attributes, get_operator


@dataclass(frozen=True, eq=False)
class Layer:
    """A two-dimensional Conv, a Gemm, or a MatMul with the Add of its bias."""

    input_name: str
    output_name: str
    weights: Floats  # Conv: (outputs, inputs per group, height, width). Otherwise (outputs, inputs).
    bias: Floats
    attributes: dict[str, Any]  # Of a Conv.
    is_first: bool = False  # No other layer is between it and the graph's input.

    @property
    def is_convolution(self) -> bool:
        return self.weights.ndim == 4

    @property
    def group_count(self) -> int:
        return int(self.attributes.get("group", 1))


def find_layers(graph: GraphEditor) -> list[Layer]:
    """Return the layers to quantize, in topological order. Output layers, which feed no other layer, stay in float."""
    layers, follows_layer = [], set[str]()
    for node in graph.nodes:
        is_first = follows_layer.isdisjoint(node.input)
        if layer := _parse_layer(graph, node):
            layers.append(replace(layer, is_first=is_first))
        if layer or not is_first:
            follows_layer.update(node.output)
    feeds_layer = {layer.input_name for layer in layers}
    for node in reversed(graph.nodes):
        if not feeds_layer.isdisjoint(node.output) and get_operator(node) != "Shape":
            feeds_layer.update(node.input)
    return [layer for layer in layers if layer.output_name in feeds_layer]


def _parse_layer(graph: GraphEditor, node: NodeProto) -> Layer | None:
    if (operator := get_operator(node)) not in ("Conv", "MatMul", "Gemm"):
        return None
    weights, attributes = graph.get_constant(node.input[1]), get_attributes(node)
    if weights is None or weights.dtype != np.float32 or weights.ndim != (4 if operator == "Conv" else 2):
        return None
    if operator != "Conv":
        if attributes.get("transA") or attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1:
            return None
        weights, attributes = weights if attributes.get("transB") else weights.T, {}
    output_name, bias_names = node.output[0], list(filter(None, node.input[2:]))
    if operator == "MatMul" and (consumer := graph.get_only_consumer(output_name)) and get_operator(consumer) == "Add":
        for name in consumer.input:
            if (value := graph.get_constant(name)) is not None and value.shape == (len(weights),):
                output_name, bias_names = consumer.output[0], [name]
    bias = graph.get_constant(bias_names[0]) if bias_names else np.zeros(len(weights), np.float32)
    if bias is None or bias.shape != (len(weights),):
        return None
    return Layer(node.input[0], output_name, weights, bias, attributes)
