"""Rewrites the nodes that the runtime refuses to record in a CUDA graph."""

import onnx
from onnx import helper

_MAX_CONCAT_INPUTS = 32


def make_capturable(graph: onnx.GraphProto) -> None:
    nodes = [part for node in graph.node for part in _in_stages(node)]
    del graph.node[:]
    graph.node.extend(nodes)


def _in_stages(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """A wide Concat, such as packs the gradients of many small weights, as a tree of them."""
    if node.op_type != "Concat" or len(node.input) <= _MAX_CONCAT_INPUTS:
        return [node]
    inputs, axis = list(node.input), node.attribute[0].i
    parts = []
    for first in range(0, len(inputs), _MAX_CONCAT_INPUTS):
        name = f"{node.name}:{first} of {len(inputs)}"
        some = inputs[first : first + _MAX_CONCAT_INPUTS]
        parts.append(helper.make_node("Concat", some, [name], name, axis=axis))
    top = helper.make_node("Concat", [p.name for p in parts], node.output, node.name, axis=axis)
    return [*parts, *_in_stages(top)]
