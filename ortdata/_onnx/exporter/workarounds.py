"""Rewrites the nodes of an export that a default session of ONNX Runtime would compute wrongly."""

import onnx

from ortdata._onnx.model import (
    Model,
    NodeWriter,
    all_graphs,
    all_nodes,
    attribute,
    inferred_shapes,
    names_defined,
    names_read,
    replace_nodes,
    standard_op,
)

_CENTRED = "/ortdata:centred"


def work_around_runtime(proto: onnx.ModelProto, model: Model) -> None:
    """Edits the proto, which is the model's file."""
    if vectors := _vector_operands(model):
        taken = {name for graph in all_graphs(proto.graph) for name in names_defined(graph)}
        replace_nodes(proto.graph, lambda node: _on_matrices(node, vectors, taken))
    replace_nodes(proto.graph, _centred)


def _vector_operands(model: Model) -> dict[str, int]:
    """For each MatMul that comes after a Transpose and has one vector, that one's position."""
    transposed, matmuls = set[str](), []
    for node in all_nodes(model.skeleton.graph.node):
        if standard_op(node) == "Transpose" or transposed.intersection(names_read(node)):
            transposed.update(node.output)
            matmuls += [node] * (standard_op(node) == "MatMul")
    shapes = inferred_shapes(model.skeleton, model.weights) if matmuls else {}
    vectors = {name for name, shape in shapes.items() if len(shape) == 1}
    return {
        node.output[0]: int(node.input[1] in vectors)
        for node in matmuls
        if (node.input[0] in vectors) != (node.input[1] in vectors)
    }


def _on_matrices(
    node: onnx.NodeProto, vectors: dict[str, int], taken: set[str]
) -> list[onnx.NodeProto] | None:
    """The runtime fuses a Transpose into a MatMul with a vector, which then gives other values."""
    if (position := vectors.get(node.output[0])) is None:
        return None
    inputs, new = list(node.input), NodeWriter(f"{node.output[0]}/", taken)
    shape = new.constant([-1, 1] if position else [1, -1])
    inputs[position] = new.add("Reshape", inputs[position], shape)
    matrix = new.add("MatMul", *inputs, name=node.name)
    # Unlike Squeeze, it is the same at every opset.
    new.add("Gather", matrix, new.constant(0), output=node.output[0], axis=position - 2)
    return new.nodes


def _centred(node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
    """GroupNormalization's variance is a difference of squares, which cancels far from zero."""
    if standard_op(node) != "GroupNormalization" or node.input[0].endswith(_CENTRED):
        return None
    x, centred = node.input[0], node.output[0] + _CENTRED
    new, node.input[0] = NodeWriter(f"{centred}:"), centred
    groups = new.add("Reshape", x, new.constant([0, attribute(node, "num_groups"), -1]))
    differences = new.add("Sub", groups, new.add("ReduceMean", groups, new.constant([2])))
    new.add("Reshape", differences, new.add("Shape", x), output=centred)
    return [*new.nodes, node]
