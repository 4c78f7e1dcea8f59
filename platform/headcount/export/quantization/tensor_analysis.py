"""Decides which feature maps can be stored as integers."""

from collections.abc import Mapping

from onnx import NodeProto

from headcount.export.quantization.graph_editor import GraphEditor, get_attributes, get_operator
from headcount.export.quantization.layers import Layer


def find_integer_only_tensors(graph: GraphEditor, layers: Mapping[str, Layer]) -> set[str]:
    """Return the tensors whose float32 values no consumer needs. `layers` is keyed by output name."""
    names = set[str]()

    def accepts_integers(node: NodeProto, name: str) -> bool:
        if layer := layers.get(node.output[0]):
            return layer.is_convolution
        return node.output[0] in names and name in list_scalable_operands(graph, node)

    for node in reversed(graph.nodes):
        name = node.output[0]
        consumers = [consumer for consumer in graph.consumers[name] if get_operator(consumer) != "Shape"]
        if consumers and name not in graph.output_names and all(accepts_integers(user, name) for user in consumers):
            names.add(name)
    return names


def list_scalable_operands(graph: GraphEditor, node: NodeProto) -> list[str]:
    """Return the data inputs of a node that commutes with per-channel scaling, and [] for any other node."""
    attributes = get_attributes(node)
    match get_operator(node):
        case "Relu" | "MaxPool" if len(node.output) == 1:
            return [node.input[0]]
        case "Resize" if attributes.get("mode", b"nearest") == b"nearest":
            return [node.input[0]]
        case "Slice" if len(node.input) > 3:
            axes = graph.get_constant(node.input[3])
            return [node.input[0]] if axes is not None and 1 not in axes % 4 else []
        case "Add" | "Concat" if all(graph.get_constant(name) is None for name in node.input):
            return list(node.input) if attributes.get("axis", 1) in (1, -3) else []
    return []
