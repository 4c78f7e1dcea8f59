"""Emulates bfloat16 in a float32 graph, so that a CPU without bfloat16 instructions can measure its drift."""

from headcount.export.quantization.graph_editor import GraphEditor, get_attributes, get_operator

_PRODUCT_OPERATORS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def emulate_bfloat16(serialized: bytes) -> bytes:
    """Round both operands and the output of every convolution and matrix product to bfloat16.

    This includes the output layer, so the estimate does not rely on a runtime keeping the logits in float32.
    """
    graph = GraphEditor(serialized)

    def add_rounding(name: str, output: str | None = None) -> str:
        # Veltkamp splitting keeps the top 8 of 24 significand bits. OpenVINO would remove a pair of Cast nodes.
        factor = graph.add_node("CastLike", graph.add_constant(2**16), name)
        shifted = graph.add_node("Add", graph.add_node("Mul", name, factor), name)
        return graph.add_node("Sub", shifted, graph.add_node("Sub", shifted, name), output=output)

    for node in graph.nodes:
        if get_operator(node) in _PRODUCT_OPERATORS:
            operands = map(add_rounding, node.input[:2])
            product = graph.add_node(node.op_type, *operands, *node.input[2:], **get_attributes(node))
            add_rounding(product, node.output[0])
    return graph.serialize()
