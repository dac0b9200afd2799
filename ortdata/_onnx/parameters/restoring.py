"""Puts back what the dynamo exporter's optimizer takes from a new model, with its equal weights."""

import numpy as np
import onnx

from ortdata._onnx.model import (
    add_weight,
    attribute,
    copy_of,
    names_defined,
    replace_all,
    standard_op,
    unused_name,
)
from ortdata._onnx.parameters import records
from ortdata._onnx.parameters.names import module_of
from ortdata._onnx.parameters.roles import varying_names


def restore_biases(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
    """It drops a Gemm's or a Conv's bias that is all zeros."""
    inputs = records.torch_inputs(graph)
    for node in graph.node if inputs else ():
        if standard_op(node) not in ("Conv", "ConvTranspose", "Gemm") or len(node.input) != 2:
            continue
        sources = [inputs[each] for each in records.torch_call(node).arguments if each in inputs]
        biases = [name for kind, name in sources if kind == "PARAMETER" and name.endswith("bias")]
        weight = weights.get(node.input[1])
        if len(biases) == 1 and weight is not None and weight.ndim > 1:
            is_first = node.op_type == "Conv" or attribute(node, "transB")
            count = len(weight) if is_first else weight.shape[1] * (attribute(node, "group") or 1)
            zeros = np.zeros(count, weight.dtype)
            if biases[0] not in weights:
                add_weight(graph, weights, biases[0], zeros)
            if np.array_equal(weights[biases[0]], zeros):
                node.input.append(biases[0])


def restore_splits(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
    """It splits equal weights once for all modules, and applies them once to a common input.

    So the copies in a new decoder lose the keys and values of their cross-attention.
    """
    splits = (n for n in graph.node if standard_op(n) == "Split" and n.input[0] in weights)
    writers = {name: node for node in splits for name in node.output}
    if not writers or not records.torch_inputs(graph):
        return
    taken, varying = names_defined(graph), varying_names(graph, weights)
    renamed, nodes = dict[tuple[str, str], str](), list[onnx.NodeProto]()

    def own(name: str, reader: onnx.NodeProto) -> str:
        """The value as the reader's own module computes it."""
        if (node := writers.get(name)) is None or name in records.torch_call(reader).arguments:
            return name
        if not module_of(node):
            records.copy_scopes(reader, node)
        module = module_of(reader)
        is_twin = node.op_type == "Split" or records.leaf(module_of(node)) == records.leaf(module)
        if is_twin and module_of(node) != module and (name, module) not in renamed:
            records.copy_scopes(reader, node := copy_of(node))
            node.input[:] = [own(each, node) for each in node.input]
            for place, old in enumerate(node.output):
                taken.add(new := unused_name(old, taken))
                node.name = node.output[place] = renamed[old, module] = new
            nodes.append(node)
        return renamed.get((name, module), name)

    for node in graph.node:
        if (sources := [writers[x] for x in node.input if x in writers]) and module_of(node):
            node.input[:] = [own(name, node) for name in node.input]
            is_inside = module_of(sources[0]) == module_of(node)
            if is_inside and len(varying.intersection(node.input)) < 2:
                writers |= dict.fromkeys(node.output, node)
        nodes.append(node)
    if renamed:
        replace_all(graph.node, nodes)
