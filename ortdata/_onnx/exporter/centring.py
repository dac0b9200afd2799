"""Centres the input of each GroupNormalization, which changes nothing but its rounding.

The runtime runs the standard's definition of it, whose variance is a difference of squares. Far
from zero that cancels, to NaN or to a wrong number.
"""

import numpy as np
import onnx
from onnx import helper

from ortdata._onnx.model import all_graphs, attribute, constant_node, replace_all, standard_op

_SUFFIX = "/ortdata:centred"


def centre_groups(model: onnx.ModelProto) -> None:
    for graph in reversed(list(all_graphs(model.graph))):
        if any(map(_needs_centring, graph.node)):
            parts = [_centred(node) if _needs_centring(node) else [node] for node in graph.node]
            replace_all(graph.node, (node for part in parts for node in part))


def _needs_centring(node: onnx.NodeProto) -> bool:
    return standard_op(node) == "GroupNormalization" and not node.input[0].endswith(_SUFFIX)


def _centred(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    x, centred = node.input[0], node.output[0] + _SUFFIX
    by_group, axes, groups, means, differences, shape = (f"{centred}:{k}" for k in range(6))
    node.input[0] = centred
    return [
        constant_node(by_group, np.array([0, attribute(node, "num_groups"), -1], np.int64)),
        constant_node(axes, np.array([2], np.int64)),
        helper.make_node("Reshape", [x, by_group], [groups]),
        helper.make_node("ReduceMean", [groups, axes], [means]),
        helper.make_node("Sub", [groups, means], [differences]),
        helper.make_node("Shape", [x], [shape]),
        helper.make_node("Reshape", [differences, shape], [centred]),
        node,
    ]
