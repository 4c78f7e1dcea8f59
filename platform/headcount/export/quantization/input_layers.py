"""Rewrites for convolutions that read the image. They take its uint8 pixels directly, with no rounding error."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from headcount.export.quantization.graph_editor import GraphEditor, get_attributes, get_operator
from headcount.export.quantization.layers import Layer
from headcount.export.quantization.qdq_nodes import (
    add_rounding,
)

_NCHW = [0, 1, 2, 3]


class PixelTransform(NamedTuple):
    """A layer's input equals the graph's input, transposed by `permutation`, × `scale` + `offset`."""

    permutation: list[int]
    scale: float
    offset: float


def trace_pixel_transform(graph: GraphEditor, layer: Layer) -> PixelTransform | None:
    """Return the transform from the uint8 input to the layer's input, or None if it has another form."""
    name, permutation, scale, offset = layer.input_name, _NCHW, 1.0, 0.0
    while node := graph.producers.get(name):
        operator, attributes = get_operator(node), get_attributes(node)
        if operator == "Transpose" and len(attributes.get("perm", ())) == len(_NCHW):
            permutation = [attributes["perm"][axis] for axis in permutation]
        elif operator in ("Add", "Sub", "Mul", "Div"):
            if (operand := graph.get_constant(node.input[1])) is None or operand.size != 1 or operand.dtype.kind != "f":
                return None
            value = float(operand.item())
            offset += scale * {"Add": value, "Sub": -value}.get(operator, 0)
            scale = scale / value if operator == "Div" else scale * value if operator == "Mul" else scale
        elif operator != "Cast" or attributes["to"] != TensorProto.FLOAT:
            return None
        name = node.input[0]
    is_image = name == graph.input.name and graph.input.type.tensor_type.elem_type == TensorProto.UINT8
    has_explicit_pads = layer.attributes.get("auto_pad", b"NOTSET") == b"NOTSET"
    if is_image and layer.is_convolution and has_explicit_pads and scale > 0 and 0 <= round(-offset / scale) <= 255:
        return PixelTransform(permutation, scale, offset)
    return None


def add_padded_image(graph: GraphEditor, transform: PixelTransform, pads: list[int]) -> str:
    """Return the NCHW image, padded by (top, left, bottom, right) with the pixel value that normalizes to zero."""
    all_pads = np.zeros((2, 4), np.int64)
    all_pads[:, transform.permutation[2:]] = np.reshape(pads, (2, 2))
    fill = graph.add_constant(round(-transform.offset / transform.scale), np.uint8)
    pixels = graph.add_node("Pad", graph.input.name, graph.add_constant(all_pads.ravel(), np.int64), fill)
    # OpenVINO keeps the pixels in uint8 only if the Transpose comes last.
    pixels = add_rounding(graph, graph.add_node("Cast", pixels, to=TensorProto.FLOAT))
    if transform.permutation == _NCHW:
        return pixels
    return graph.add_node("Transpose", pixels, perm=transform.permutation)
