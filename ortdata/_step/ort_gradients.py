"""Gradients from onnxruntime-training's builder.

The builder is asked about one node at a time, with exact shapes. Given a whole graph, it sums
wrongly over symbolic axes, can kill the process, and stops at the first operator that it lacks.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
from onnx import helper, numpy_helper

from ortdata._autodiff import Rule, gradients, own_rule
from ortdata._ir import (
    IR_VERSION,
    OPSET,
    Node,
    ShapeError,
    Tensor,
    is_static,
    read_attribute,
    read_type,
    write_attribute,
)
from ortdata._runtime import gradient_model
from ortdata._step.ort_sound_nodes import is_sound

# Axes and shapes are smaller than this, and the builder reads their values.
_MAX_SHOWN = 64


def foreign_gradients(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """`gradients`, by the builder's rules where those are sound, and by ortdata's elsewhere."""
    if not all(is_static(x.shape) for x in loss.graph.inputs):
        # The trainer then builds a graph for each batch shape.
        raise ShapeError("autodiff='onnxruntime' needs exact shapes.")
    return gradients(loss, parameters, _rule_of)


def _rule_of(node: Node, active: set[Tensor]) -> Rule | None:
    wanted = [index for index, x in enumerate(node.inputs) if x in active]
    return Rule(partial(_ask, wanted)) if is_sound(node) else own_rule(node, active)


def _ask(wanted: list[int], node: Node, *grads: Tensor | None) -> list[Tensor | None]:
    inputs = {f"in{index}": x for index, x in enumerate(node.inputs) if x is not None}
    outputs = {f"out{index}": y for index, y in enumerate(node.outputs)}
    upstream = {
        name: node.graph.full(y.shape, 0, y.dtype) if grad is None else grad
        for (name, y), grad in zip(outputs.items(), grads, strict=True)
        if y.is_float
    }
    model = _alone(node, inputs, outputs).SerializeToString()
    built = gradient_model(model, tuple(upstream), tuple(f"in{index}" for index in wanted))
    values = inputs | outputs | {f"{name}_grad": grad for name, grad in upstream.items()}
    _splice(onnx.load_from_string(built).graph, values)
    # An alias keeps rewrites from looking into the builder's nodes, whose shapes may be open.
    return [
        node.graph.alias(values[f"in{index}_grad"], shape=x.shape) if index in wanted else None
        for index, x in enumerate(node.inputs)
    ]


def _alone(node: Node, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> onnx.ModelProto:
    """A model of just this node."""
    names = ["" if x is None else f"in{index}" for index, x in enumerate(node.inputs)]
    proto = helper.make_node(node.op, names, list(outputs), "node", domain=node.domain)
    proto.attribute.extend(
        write_attribute(node.op, node.domain, *attribute) for attribute in node.attributes.items()
    )
    values: dict[str, Any] = {name: x.value for name, x in inputs.items() if x.is_constant}
    shown = {name: value for name, value in values.items() if value.size <= _MAX_SHOWN}
    graph = helper.make_graph(
        [proto],
        "node",
        [_port(name, x) for name, x in inputs.items() if name not in shown],
        [_port(name, y) for name, y in outputs.items()],
        [numpy_helper.from_array(value, name) for name, value in shown.items()],
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def _port(name: str, x: Tensor) -> onnx.ValueInfoProto:
    shape: Any = x.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _splice(built: onnx.GraphProto, values: dict[str, Any]) -> None:
    """Add each node that the builder made, just as it is, and record its outputs by name."""
    graph, dtype = values["out0"].graph, values["out0"].dtype
    types = {port.name: port.type for port in (*built.value_info, *built.output)}
    values |= {w.name: graph.constant(numpy_helper.to_array(w)) for w in built.initializer}
    for node in built.node:
        if node.name == "node":
            continue
        results = graph.add_node(
            node.op_type,
            [values[name] if name else None for name in node.input],
            {attribute.name: read_attribute(attribute) for attribute in node.attribute},
            types=[read_type(types.get(name), {}, dtype) for name in node.output],
            domain=node.domain,
        )
        values |= zip(node.output, results, strict=True)
