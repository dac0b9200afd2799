"""Passes on to the runtime, as they are, nodes with a subgraph or from another domain."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, shape_inference

from ortdata._ir import (
    IR_VERSION,
    OPSET,
    ForeignBody,
    Graph,
    Size,
    Tensor,
    TensorType,
    read_attribute,
    read_type,
    type_proto,
)
from ortdata._onnx.model import (
    Model,
    Port,
    copy_of,
    names_read,
    outer_names,
    rename_values,
    subgraphs,
)


def add_foreign(
    graph: Graph, model: Model, node: onnx.NodeProto, values: Mapping[str, Any]
) -> list[Tensor]:
    graph.opsets |= {o.domain: o.version for o in model.skeleton.opset_import if o.domain}
    read = {name: values[name] for name in names_read(node)}
    # A subgraph may not reuse a name of the graph around it, which has the model's inputs.
    prefix, renamed = f"ortdata:{node.output[0]}/", copy_of(node)
    rename_values(renamed, lambda name: prefix + name)
    attributes = {each.name: read_attribute(each) for each in renamed.attribute}
    captures: list[Tensor] = []
    for name, body in attributes.items():
        if isinstance(body, onnx.GraphProto):
            outer = {inner: read[inner.removeprefix(prefix)] for inner in outer_names(body)}
            attributes[name] = ForeignBody(_with_named_nodes(body), outer)
            captures += outer.values()
    inputs = [values[name] for name in node.input]
    if node.op_type == "Loop" and not any(node.input[1:]):
        # A last input that is left out is not written, and Loop needs two.
        inputs[1:] = [graph.constant(True)]
    return graph.add_node(
        node.op_type,
        inputs,
        attributes,
        types=_output_types(graph, model, node, read),
        domain=node.domain,
        captures=captures,
    )


def _with_named_nodes(body: onnx.GraphProto) -> onnx.GraphProto:
    for node in body.node:
        node.name = "+".join(node.output)
        for inner in subgraphs(node):
            _with_named_nodes(inner)
    return body


def _output_types(
    graph: Graph, model: Model, node: onnx.NodeProto, read: Mapping[str, Tensor]
) -> list[TensorType]:
    """What ONNX infers, else what the file states, else the first input's type."""
    sizes: dict[Size, str] = {}
    inputs = [helper.make_value_info(name, type_proto(x, sizes)) for name, x in read.items()]
    opsets = [helper.make_opsetid(*each) for each in {"": OPSET, **graph.opsets}.items()]
    alone = helper.make_model(
        helper.make_graph([node], "alone", inputs, []), opset_imports=opsets, ir_version=IR_VERSION
    )
    inferred = {
        each.name: each.type for each in shape_inference.infer_shapes(alone).graph.value_info
    }
    file = model.skeleton.graph
    stated = {each.name: each for each in (*file.value_info, *file.output)}
    guess = next((x.dtype for x in read.values()), np.dtype(np.float32))
    types = []
    for index, name in enumerate(node.output):
        described = stated.get(name) or _carried(node, index)
        port = (
            Port.of(described) if described and described.type.ListFields() else Port(guess, None)
        )
        dtype, dims = read_type(inferred.get(name), {n: s for s, n in sizes.items()}, port.dtype)
        types.append((dtype, port.shape if dims is None else dims))
    return types


def _carried(node: onnx.NodeProto, index: int) -> onnx.ValueInfoProto | None:
    """A loop may change the shape of what it carries, so ONNX leaves it to the body to say."""
    if node.op_type == "Loop" and index < len(node.input) - 2:
        return subgraphs(node)[0].output[index + 1]
    return None
