"""Rewrites a MatMul with a vector that comes after a Transpose as a product of matrices.

A default session of ONNX Runtime fuses the two nodes, and then computes something else.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, shape_inference

from ortdata._model import (
    all_graphs,
    constant_node,
    names_defined,
    names_read,
    replace_all,
    standard_op,
    unused_name,
)


def vector_operands(model: onnx.ModelProto) -> dict[str, int]:
    """For each such MatMul, by its output, the position of its vector."""
    transposed: set[str] = set()
    products = []
    for node in (node for graph in all_graphs(model.graph) for node in graph.node):
        if standard_op(node) == "Transpose" or transposed.intersection(names_read(node)):
            transposed.update(node.output)
            products += [node] * (standard_op(node) == "MatMul")
    vectors = set(_vectors(model)) if products else set()
    return {
        node.output[0]: int(node.input[1] in vectors)
        for node in products
        if (node.input[0] in vectors) != (node.input[1] in vectors)
    }


def as_matrix_products(model: onnx.ModelProto, operands: dict[str, int]) -> None:
    graphs = list(all_graphs(model.graph)) if operands else []
    taken = {name for graph in graphs for name in names_defined(graph)}
    for graph in reversed(graphs):
        parts = [
            _matrix_product(node, operands[node.output[0]], taken)
            if node.output[0] in operands
            else [node]
            for node in graph.node
        ]
        replace_all(graph.node, (node for part in parts for node in part))


def _vectors(model: onnx.ModelProto) -> Iterator[str]:
    for graph in all_graphs(shape_inference.infer_shapes(model).graph):
        yield from (tensor.name for tensor in graph.initializer if len(tensor.dims) == 1)
        values = (*graph.input, *graph.value_info, *graph.output)
        yield from (value.name for value in values if len(value.type.tensor_type.shape.dim) == 1)


def _matrix_product(node: onnx.NodeProto, position: int, taken: set[str]) -> list[onnx.NodeProto]:
    """In operators that mean the same at every opset."""
    (result,), inputs = node.output, list(node.input)
    shape, matrix, product, zero = (
        unused_name(f"{result}/{part}", taken) for part in ("shape", "matrix", "product", "zero")
    )
    vector, inputs[position] = inputs[position], matrix
    return [
        constant_node(shape, np.array([-1, 1] if position else [1, -1], np.int64)),
        constant_node(zero, np.array(0, np.int64)),
        helper.make_node("Reshape", [vector, shape], [matrix]),
        helper.make_node("MatMul", inputs, [product], node.name),
        helper.make_node("Gather", [product, zero], [result], axis=position - 2),
    ]
