"""Writes the part of a graph that some outputs need as an ONNX model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortdata._backends.compilation import Compilation, CompileOptions, Pipeline
from ortdata._backends.portable.passes import PORTABLE
from ortdata._ir import (
    COMPOSITE_DOMAIN,
    IR_VERSION,
    OPSET,
    Body,
    ForeignBody,
    Node,
    NodeSource,
    Size,
    Tensor,
    computing,
    reads,
    unaliased,
    write_attribute,
)


@dataclass(frozen=True)
class Serialized:
    model: onnx.ModelProto
    # Large constants, which are inputs of the model so that every session shares one copy.
    constants: dict[str, np.ndarray]
    # The elements of the largest tensor, which is infinite if a dimension is dynamic.
    largest: float
    # The CUDA source of each kernel that must be loaded before the model, by its name.
    kernels: Mapping[str, str]


def serialize(
    outputs: Mapping[str, Tensor],
    target: Pipeline = PORTABLE,
    options: CompileOptions | None = None,
    *,
    keep_inputs: Sequence[Tensor] = (),
    embed_up_to: float = inf,
) -> Serialized:
    """Unused inputs are left out, unless kept. Constants over `embed_up_to` bytes become inputs."""
    graph = next(iter(outputs.values())).graph
    unit = Compilation(graph, outputs, options or CompileOptions())
    with graph.reverting():
        for run_pass in target:
            unit = run_pass(unit)
        return _written(unit, keep_inputs, embed_up_to)


def _written(unit: Compilation, keep_inputs: Sequence[Tensor], embed_up_to: float) -> Serialized:
    graph, outputs = unit.graph, unit.outputs
    nodes = computing(outputs.values()) if unit.nodes is None else list(unit.nodes)
    used = dict.fromkeys(
        [*map(unaliased, outputs.values()), *(x for node in nodes for x in reads(node))]
    )
    constants = {x: x.value for x in used if x.node is None and x.value is not None}
    large = {x: value for x, value in constants.items() if value.nbytes > embed_up_to}
    inputs = [x for x in (*graph.inputs, *unit.parts) if x in used or x in keep_inputs]
    proto = _Writer().graph([*inputs, *large], nodes, outputs)
    proto.initializer.extend(
        numpy_helper.from_array(value, x.name) for x, value in constants.items() if x not in large
    )
    opsets = {"": OPSET} | {domain: graph.opsets.get(domain, 1) for domain in _domains(proto)}
    model = helper.make_model(
        proto,
        producer_name="ortdata",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    )
    arrays = {x.name: np.ascontiguousarray(value) for x, value in large.items()}
    largest = unit.largest or max(map(_elements, used))
    return Serialized(model, arrays, largest, unit.kernels)


def _domains(graph: onnx.GraphProto) -> list[str]:
    bodies = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    own = [node.domain for node in graph.node if node.domain]
    return own + [domain for body in bodies for domain in _domains(body)]


def _elements(tensor: Tensor) -> float:
    return size if tensor.known_shape is not None and isinstance(size := tensor.size, int) else inf


class _Writer:
    def __init__(self) -> None:
        self._renamed: dict[Tensor, str] = {}
        self._lengths: dict[Size, str] = {}
        self._serial = count()

    def graph(
        self, inputs: Sequence[Tensor], nodes: list[Node], outputs: Mapping[str, Tensor]
    ) -> onnx.GraphProto:
        # A node writes straight to an output. Only what no node of this graph makes is copied.
        unclaimed = {x for node in nodes for x in node.outputs}
        copies = {}
        for name, tensor in outputs.items():
            if (tensor := unaliased(tensor)) in unclaimed:
                unclaimed.remove(tensor)
                self._renamed[tensor] = name
            else:
                copies[name] = tensor
        of_regions = [x for node in nodes if node.domain == COMPOSITE_DOMAIN for x in node.outputs]
        return helper.make_graph(
            [*map(self._node, nodes), *(self._copy(x, name) for name, x in copies.items())],
            "ortdata",
            [self._port(self._name(x), x) for x in inputs],
            [self._port(name, x) for name, x in outputs.items()],
            # The runtime cannot infer what a region gives.
            value_info=[self._port(x.name, x) for x in of_regions if x not in self._renamed],
        )

    def _name(self, tensor: Tensor | None) -> str:
        if tensor is None:
            return ""
        computed = unaliased(tensor)
        return self._renamed.get(computed, computed.name)

    def _label(self, op: str, source: NodeSource | None = None) -> str:
        """A name of its own, which onnxruntime 1.19 needs, that starts with the user's node's."""
        prefix = "" if source is None else f"{source.node}/{'gradient/' * source.is_backward}"
        return f"{prefix}{op}:{next(self._serial)}"

    def _copy(self, tensor: Tensor, name: str) -> onnx.NodeProto:
        return helper.make_node("Identity", [self._name(tensor)], [name], self._label("Identity"))

    def _node(self, node: Node) -> onnx.NodeProto:
        inputs, outputs = map(self._name, node.inputs), map(self._name, node.outputs)
        proto = onnx.NodeProto(
            op_type=node.op,
            domain=node.domain,
            name=self._label(node.op, node.source),
            input=inputs,
            output=outputs,
        )
        proto.attribute.extend(
            write_attribute(node.op, node.domain, name, self._attribute(value))
            for name, value in node.attributes.items()
        )
        return proto

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body):
            outputs = {self._label("ortdata:result"): x for x in value.outputs}
            return self.graph(value.inputs, value.nodes, outputs)
        if isinstance(value, ForeignBody):
            proto = onnx.GraphProto()
            proto.node.extend(
                self._copy(x, name) for name, x in value.captures.items() if self._name(x) != name
            )
            proto.MergeFrom(value.proto)
            return proto
        return value

    def _port(self, name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        dims = None
        if tensor.known_shape is not None:
            dims = [self._length(dim) if isinstance(dim, Size) else dim for dim in tensor.shape]
        element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
        return helper.make_tensor_value_info(name, element, dims)

    def _length(self, size: Size) -> str:
        return self._lengths.setdefault(size, f"n{len(self._lengths)}")
