"""Adding preprocessing and postprocessing nodes around an ONNX graph."""

import onnx

MIN_OPSET = 17
IMAGE_INPUT = "uint8[batch, height, width, 3] image"
DENSITY_OUTPUT = "float[batch, 1, rows, columns] density"


def wrap_graph(network: onnx.ModelProto, signature: str, preprocessing: str, postprocessing: str) -> onnx.ModelProto:
    """Return a model that runs `preprocessing`, `network` and `postprocessing`.

    The strings use ONNX's text syntax at `MIN_OPSET`, and `signature` is "(inputs) => (outputs) <initializers>".
    `preprocessing` defines `network_input`, and `postprocessing` reads `network_output`.
    """
    model = onnx.compose.add_prefix(network, "network/", rename_functions=False)
    graph = model.graph
    names = {"network_input": graph.input[0].name, "network_output": graph.output[0].name}
    before, after = (
        onnx.parser.parse_graph(f"headcount {signature} {{{body}}}") for body in (preprocessing, postprocessing)
    )
    for node in (*before.node, *after.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    nodes = [*before.node, *graph.node, *after.node]
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(before.input)
    graph.output.extend(before.output)
    used_names = {name for node in (*before.node, *after.node) for name in node.input}
    graph.initializer.extend(tensor for tensor in before.initializer if tensor.name in used_names)
    return model
