"""Lookups and edits on an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import NodeProto, helper, numpy_helper, version_converter

from headcount.export.graph_wrapper import MIN_OPSET


class GraphEditor:
    """A mutable copy of a graph. Nodes may be added in any order: `serialize` sorts them and drops unused ones.

    `nodes` and `consumers` describe the original graph. `producers` and `constants` include the edits.
    """

    def __init__(self, serialized: bytes) -> None:
        model = onnx.load_from_string(serialized)
        if any(opset.domain == "" and opset.version < MIN_OPSET for opset in model.opset_import):
            model = version_converter.convert_version(model, MIN_OPSET)
        self._model, self._name_count = model, 0
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.nodes = list(model.graph.node)
        self.input = next(value for value in model.graph.input if value.name not in self._initializers)
        self.output_names = [value.name for value in model.graph.output]
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.consumers = defaultdict[str, list[NodeProto]](list)
        for node in self.nodes:
            for name in _iter_input_names(node):
                self.consumers[name].append(node)

    def get_constant(self, name: str) -> NDArray[Any] | None:
        """Return the value of an initializer or a Constant node, also behind Cast, Identity and Transpose."""
        if name in self._initializers:
            return numpy_helper.to_array(self._initializers[name])
        if (node := self.producers.get(name)) is None:
            return None
        operator, attributes = get_operator(node), get_attributes(node)
        if operator == "Constant" and "value" in attributes:
            return numpy_helper.to_array(attributes["value"])
        if operator not in ("Cast", "Identity", "Transpose") or (value := self.get_constant(node.input[0])) is None:
            return None
        if operator == "Cast":
            return value.astype(helper.tensor_dtype_to_np_dtype(attributes["to"]))
        return value.transpose(attributes.get("perm")) if operator == "Transpose" else value

    def get_only_consumer(self, name: str) -> NodeProto | None:
        """Return the node that reads the values of tensor `name`, if there is exactly one."""
        consumers = [node for node in self.consumers[name] if get_operator(node) != "Shape"]
        return consumers[0] if len(consumers) == 1 and name not in self.output_names else None

    def add_constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self._create_name("constant")
        self._initializers[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def add_node(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Add a node and return its output's name. An existing `output` name replaces that tensor's producer."""
        output = output or self._create_name(operator.lower())
        self.producers[output] = helper.make_node(operator, inputs, [output], output, **attributes)
        return output

    def rename_tensor(self, name: str) -> str:
        """Give a node's output a new name, in its producer and its consumers, and return that name."""
        new_name = self._create_name(name)
        self.producers[new_name] = self.producers.pop(name)
        self.producers[new_name].name = new_name  # `add_node` may reuse the old one, and node names must be unique.
        for node in self.producers.values():
            for names in (node.input, node.output):
                names[:] = [new_name if other == name else other for other in names]
        return new_name

    def serialize(self, output_names: list[str] | None = None, metadata: dict[str, str] | None = None) -> bytes:
        """Return the edited model. `output_names` replaces the graph's outputs."""
        dependencies: dict[str, list[str]] = {}
        pending = list(output_names or self.output_names)
        while pending:
            if (name := pending.pop()) not in dependencies:
                dependencies[name] = list(_iter_input_names(self.producers[name])) if name in self.producers else []
                pending += dependencies[name]
        order = list(TopologicalSorter(dependencies).static_order())
        nodes = {id(node): node for name in order if (node := self.producers.get(name))}
        outputs = (
            [onnx.ValueInfoProto(name=name) for name in output_names] if output_names else self._model.graph.output
        )
        initializers = [self._initializers[name] for name in order if name in self._initializers]
        model = helper.make_model(
            helper.make_graph(list(nodes.values()), self._model.graph.name, [self.input], outputs, initializers),
            ir_version=self._model.ir_version,
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
            producer_name="headcount",
        )
        helper.set_model_props(model, metadata or {})
        return bytes(model.SerializeToString())

    def _create_name(self, prefix: str) -> str:
        while True:
            self._name_count += 1
            name = f"{prefix}.{self._name_count}"
            if name not in self.producers and name not in self._initializers:
                return name


def get_operator(node: NodeProto | None) -> str | None:
    """Return the operator type of a node in the standard ONNX domain, and None for any other."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else None


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _iter_input_names(node: NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and those of the nodes in its subgraphs, which may refer to the outer graph."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for subgraph in (attribute.g, *attribute.graphs):
            for inner_node in subgraph.node:
                yield from _iter_input_names(inner_node)
