"""Centres the input of each GroupNormalization, which changes nothing but its rounding.

The runtime runs the standard's definition of it, whose variance is a difference of squares. Far
from zero that cancels, to NaN or to a wrong number.
"""

import onnx

from ortdata._onnx.model import NodeWriter, all_graphs, attribute, replace_all, standard_op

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
    new, node.input[0] = NodeWriter(f"{centred}:"), centred
    groups = new.add("Reshape", x, new.constant([0, attribute(node, "num_groups"), -1]))
    differences = new.add("Sub", groups, new.add("ReduceMean", groups, new.constant([2])))
    new.add("Reshape", differences, new.add("Shape", x), output=centred)
    return [*new.nodes, node]
