"""Moves the weights inside If, Loop and Scan to the main graph, where a body can read them too."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from ortdata._ir import Kind, is_float, operator_of
from ortdata._onnx.model import (
    add_weight,
    all_graphs,
    all_nodes,
    constant_value,
    names_defined,
    rename_values,
    replace_all,
    standard_op,
    unused_name,
    walk_back,
)
from ortdata._onnx.parameters.roles import is_view
from ortdata._onnx.parameters.values import is_filled

# Smaller arrays of integers are shapes and axes, which the runtime looks for in the body itself.
_QUANTIZED_FROM = 65


def hoist_weights(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
    _, *bodies = all_graphs(graph)
    if not bodies:
        return
    names = Counter(name for each in (graph, *bodies) for name in names_defined(each))
    found = [_initializers(body) for body in bodies]
    if not any(is_float(x.dtype) and x.ndim for each in (weights, *found) for x in each.values()):
        in_layers = _layer_inputs(graph)
        found = [own | _constants(body, in_layers) for own, body in zip(found, bodies, strict=True)]
    # Inner bodies come first, since refilling a body copies those within it.
    for body, own in reversed(list(zip(bodies, found, strict=True))):
        ports = {port.name for port in (*body.input, *body.output)}
        new = {n: unused_name(n, names) if names[n] > 1 else n for n in own if n not in ports}
        names.update(new.values())
        for old, name in new.items():
            add_weight(graph, weights, name, own[old])
        for field in (body.initializer, body.value_info):
            replace_all(field, [each for each in field if each.name not in new])
        replace_all(body.node, [node for node in body.node if node.output[0] not in new])
        for node in body.node:
            rename_values(node, lambda name, new=new: new.get(name, name))  # type: ignore[misc]


def _initializers(body: onnx.GraphProto) -> dict[str, np.ndarray]:
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer}
    return {n: x for n, x in arrays.items() if is_float(x.dtype) or x.size >= _QUANTIZED_FROM}


def _constants(body: onnx.GraphProto, in_layers: set[str]) -> dict[str, np.ndarray]:
    nodes = [n for n in body.node if standard_op(n) == "Constant" and n.output[0] in in_layers]
    arrays = {node.output[0]: constant_value(node) for node in nodes}
    floats = {n: x for n, x in arrays.items() if is_float(x.dtype) and x.ndim}
    return {n: x for n, x in floats.items() if x.size == 1 or not is_filled(x)}


def _layer_inputs(graph: onnx.GraphProto) -> set[str]:
    nodes = list(all_nodes(graph.node))
    matmuls = {node.output[0] for node in nodes if standard_op(node) == "MatMul"}
    read = [
        name
        for node in nodes
        for place, name in enumerate(node.input)
        if place in operator_of(node).parameters
        or (standard_op(node) == "Add" and matmuls.intersection(node.input))
    ]
    return walk_back(nodes, read, _moved)[1]


def _moved(node: onnx.NodeProto) -> Sequence[str]:
    return node.input if is_view(node) or operator_of(node).kind in Kind.MOVEMENT else ()
