"""Rewrites a MatMul with a vector that comes after a Transpose as a product of matrices.

A default session of ONNX Runtime fuses the two nodes, and then computes something else.
"""

import onnx

from ortdata._onnx.model import (
    Model,
    NodeWriter,
    all_graphs,
    all_nodes,
    inferred_shapes,
    names_defined,
    names_read,
    replace_all,
    standard_op,
)


def vector_operands(model: Model) -> dict[str, int]:
    """For each such MatMul, by its output, the position of its vector."""
    transposed: set[str] = set()
    products = []
    for node in all_nodes(model.skeleton.graph.node):
        if standard_op(node) == "Transpose" or transposed.intersection(names_read(node)):
            transposed.update(node.output)
            products += [node] * (standard_op(node) == "MatMul")
    shapes = inferred_shapes(model.skeleton, model.weights) if products else {}
    vectors = {name for name, shape in shapes.items() if len(shape) == 1}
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


def _matrix_product(node: onnx.NodeProto, position: int, taken: set[str]) -> list[onnx.NodeProto]:
    """In operators that mean the same at every opset."""
    inputs, writer = list(node.input), NodeWriter(f"{node.output[0]}/", taken)
    shape = writer.constant([-1, 1] if position else [1, -1])
    inputs[position] = writer.add("Reshape", inputs[position], shape)
    product = writer.add("MatMul", *inputs, name=node.name)
    writer.add("Gather", product, writer.constant(0), output=node.output[0], axis=position - 2)
    return writer.nodes
