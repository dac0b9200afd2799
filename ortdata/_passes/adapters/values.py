"""An index of the values of a file, in which adapters look for their places."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ortdata._ir import is_float, operator
from ortdata._onnx.model import (
    Model,
    all_graphs,
    all_nodes,
    attribute,
    constant_value,
    opset_of,
    readers_of,
    writers_of,
)
from ortdata._passes.adapters.exposing import exposed

_FLOATS = {getattr(onnx.TensorProto, name) for name in ("BFLOAT16", "DOUBLE", "FLOAT", "FLOAT16")}


class Values:
    """Who writes and who reads each value of a file, once its matmuls are exposed."""

    def __init__(self, model: Model) -> None:
        self._graph = graph = model.skeleton.graph
        self.weights: Mapping[str, np.ndarray] = model.weights
        self._outputs = {port.name for each in all_graphs(graph) for port in each.output}
        opset = opset_of(model.skeleton)
        self.nodes = list(all_nodes([x for node in graph.node for x in exposed(node, opset)]))
        self._writers, self._readers = writers_of(self.nodes), readers_of(self.nodes)

    def writer(self, name: str) -> onnx.NodeProto | None:
        return self._writers.get(name)

    def readers(self, name: str) -> list[onnx.NodeProto]:
        return [node for node, _ in self._readers[name]]

    def reader(self, name: str, *ops: str) -> onnx.NodeProto | None:
        """The only node that reads this value, if it is one of these operators."""
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and readers[0].op_type in ops else None

    def numbers(self, name: str) -> list[Any] | None:
        """The elements of a value that the file states."""
        node = self.writer(name)
        is_constant = node is not None and node.op_type == "Constant"
        value = constant_value(node) if node and is_constant else self.weights.get(name)
        return None if value is None else value.ravel().tolist()

    def matrix(self, name: str) -> tuple[str, bool] | None:
        """The initializer of two axes that this value holds, and whether it is flipped."""
        flipped = False
        while (node := self.writer(name)) is not None and _carries(node):
            flipped ^= node.op_type == "Transpose" and attribute(node, "perm") != [0, 1]
            name = node.input[0]
        return (name, flipped) if name in self.weights and self.weights[name].ndim == 2 else None

    def users(self, name: str) -> list[onnx.NodeProto]:
        """The nodes that compute with this value, as it is or converted or transposed."""
        return [node for x in self._forms(name) for node in self.readers(x) if not _carries(node)]

    def count_uses(self, name: str) -> int:
        """How many `users` and outputs it reaches."""
        return len(self.users(name)) + len(self._outputs.intersection(self._forms(name)))

    def _forms(self, name: str) -> list[str]:
        forms = [name]
        for form in forms:
            forms += [node.output[0] for node in self.readers(form) if _carries(node)]
        return forms

    def is_quantized(self, weight: str) -> bool:
        rounds = any(node.op_type == "QuantizeLinear" for node in self.readers(weight))
        return rounds or not is_float(self.weights[weight].dtype)

    def float_type(self, name: str) -> np.dtype:
        """The type in which the file holds a value of floats."""
        return helper.tensor_dtype_to_np_dtype(self._floats.get(name, onnx.TensorProto.FLOAT))

    @cached_property
    def _floats(self) -> dict[str, int]:
        # Not ONNX's inference, which stops at the first of the runtime's own operators.
        found = {port.name: port.type.tensor_type.elem_type for port in self._graph.input}
        found |= {stub.name: stub.data_type for stub in self._graph.initializer}
        found = {name: element for name, element in found.items() if element in _FLOATS}
        for node in self.nodes:
            stated = [each.i if each.name == "to" else each.t.data_type for each in node.attribute]
            elements = [*filter(None, stated), *(found[n] for n in node.input if n in found)]
            if elements and elements[0] in _FLOATS:
                found |= dict.fromkeys(node.output, elements[0])
        return found


def _carries(node: onnx.NodeProto) -> bool:
    """Whether it gives its first input's matrix, in another type or transposed."""
    # The runtime's domain has a QuantizeLinear and a DequantizeLinear too.
    return operator(node.op_type).converts or node.op_type in ("Identity", "Transpose")
