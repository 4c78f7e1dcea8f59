"""Storing a large graph's weights once: as ONNX external data that points into weights.safetensors."""

import json
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_MIN_EXTERNAL_ELEMENTS = 1024
_PREFIX = "external/"


def externalize_weights(graph: bytes, weights: dict[str, NDArray[Any]], weights_file: bytes, file_name: str) -> bytes:
    """Replace each initializer that equals a float16 weight, or its transpose, by a reference into `weights_file`."""
    header_size = int.from_bytes(weights_file[:8], "little")
    header = json.loads(weights_file[8 : 8 + header_size])
    candidates: dict[tuple[tuple[int, ...], bytes], tuple[str, bool]] = {}
    for name, weight in weights.items():
        if weight.dtype == np.float16 and weight.size >= _MIN_EXTERNAL_ELEMENTS:
            if weight.ndim == 2:
                candidates[weight.T.shape, weight.T.astype(np.float32).tobytes()] = name, True
            candidates[weight.shape, weight.astype(np.float32).tobytes()] = name, False
    model, nodes = onnx.load_from_string(graph), []
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and (match := candidates.get((tuple(tensor.dims), tensor.raw_data))):
            (name, is_transposed), output = match, tensor.name
            start, end = header[name]["data_offsets"]
            tensor.CopyFrom(TensorProto(name=_PREFIX + output, data_type=TensorProto.FLOAT16, dims=weights[name].shape))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": file_name, "offset": 8 + header_size + start, "length": end - start}.items():
                tensor.external_data.add(key=key, value=str(value))
            cast_output = f"{tensor.name}/float32" if is_transposed else output
            nodes.append(helper.make_node("Cast", [tensor.name], [cast_output], to=TensorProto.FLOAT))
            if is_transposed:
                nodes.append(helper.make_node("Transpose", [cast_output], [output], perm=[1, 0]))
    _set_nodes(model, [*nodes, *model.graph.node])
    return bytes(model.SerializeToString())


def embed_weights(graph: bytes, weights_file: bytes) -> bytes:
    """Invert `externalize_weights`. No file is opened, whatever location the graph names."""
    model = onnx.load_from_string(graph)
    transposed = {node.input[0] for node in model.graph.node if node.op_type == "Transpose"}
    for tensor in model.graph.initializer:
        if tensor.name.startswith(_PREFIX):
            offset = next(int(entry.value) for entry in tensor.external_data if entry.key == "offset")
            weight = np.frombuffer(weights_file, np.float16, np.prod(tensor.dims), offset).reshape(tensor.dims)
            weight = weight.T if f"{tensor.name}/float32" in transposed else weight
            tensor.CopyFrom(numpy_helper.from_array(weight.astype(np.float32), tensor.name.removeprefix(_PREFIX)))
    _set_nodes(model, [node for node in model.graph.node if not any(name.startswith(_PREFIX) for name in node.input)])
    return bytes(model.SerializeToString())


def _set_nodes(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
