"""Replays a user's model in a graph, on tensors whose shapes are known."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import onnx
from onnx import defs, numpy_helper

from ortdata._autodiff.newer import in_older_operators
from ortdata._autodiff.passthrough import add_foreign
from ortdata._autodiff.reach import is_expanded, needed_nodes, shape_conditions
from ortdata._autodiff.rules import LOWERINGS, Call, Mode
from ortdata._autodiff.rules.sequences import SEQUENCE_OPERATORS
from ortdata._builder import (
    OPSET,
    Graph,
    ShapeError,
    Tensor,
    default_attributes,
    is_static,
    read_attribute,
    schema_of,
    type_proto,
    write_attribute,
)
from ortdata._model import (
    Model,
    at_opset,
    attribute,
    constant_value,
    has_standard_body,
    label,
    opset_of,
    standard_body,
    standard_op,
    subgraphs,
)

# By name: a tensor, a list of them for a sequence, or None for an input that is left out.
Values = dict[str, Any]


def trace(
    model: Model, outputs: Sequence[str], given: Mapping[str, Tensor], mode: Mode
) -> list[Tensor]:
    """The named outputs, from the given inputs and weights. Other weights are constants."""
    replay = Replay(model, given, mode)
    for index, node in needed_nodes(model, outputs):
        replay.run(index, node)
    return [replay.values[name] for name in outputs]


class Replay:
    def __init__(self, model: Model, given: Mapping[str, Tensor], mode: Mode) -> None:
        self.graph: Graph = next(iter(given.values())).graph
        self.values: Values = {"": None, **given}
        self.values |= {
            n: self.graph.constant(w) for n, w in model.weights.items() if n not in given
        }
        self._model, self._mode = model, mode
        self._is_exact = all(is_static(x.shape) for x in given.values())
        self._serial = count()

    def run(self, index: int, node: onnx.NodeProto) -> None:
        try:
            self._run_all([(index, node)], self.values)
        except ShapeError as error:
            raise ShapeError(f"At node {node.name or node.output[0]!r}: {error}") from error

    def _run_all(self, nodes: Iterable[tuple[int, onnx.NodeProto]], values: Values) -> None:
        for index, node in nodes:
            results = self._outputs(index, node, values)
            values |= {name: x for name, x in zip(node.output, results, strict=False) if name}

    def _outputs(self, index: int, node: onnx.NodeProto, values: Values) -> Sequence[Any]:
        op, inputs = standard_op(node), [values[name] for name in node.input]
        if op == "Constant":
            return [self.graph.constant(constant_value(node))]
        if op == "Identity":
            return inputs
        if op == "If" and (branch := self._known_branch(node, inputs[0])):
            return self._enter(index, branch, values)
        if op not in SEQUENCE_OPERATORS and any(isinstance(x, list) for x in inputs):
            raise ValueError(f"Node {label(node)} reads a sequence, which is not supported there.")
        add = partial(self._operator, index, node, values)
        precision = self._mode.precision
        return add(inputs) if precision is None else precision.apply(op, add, inputs)

    def _operator(
        self, index: int, node: onnx.NodeProto, values: Values, inputs: list[Any]
    ) -> Sequence[Any]:
        op = standard_op(node)
        given = {each.name: read_attribute(each) for each in node.attribute}
        schema = schema_of(node.op_type, node.domain)
        if op and schema and (newer := sorted(set(given) - set(schema.attributes))):
            return self._expand(index, node, inputs, f"its attribute {newer[0]}")
        settings = default_attributes(node.op_type, node.domain) | given
        call = Call(
            self.graph,
            self._mode,
            index,
            node.op_type,
            inputs,
            node.input,
            settings,
            len(node.output),
            partial(self._standard, index),
        )
        if (results := self._lowered(node, call)) is not None:
            return results
        if not op or not schema or subgraphs(node):
            return add_foreign(self.graph, self._model, node, values)
        if is_expanded(op) or schema.since_version > OPSET:
            return self._expand(index, node, inputs, "that operator")
        made = self.graph.ops(op, len(node.output), *inputs, **given)
        return [softmax_last(made[0])] if op == "Reshape" else made

    def _standard(
        self, index: int, op: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int
    ) -> Sequence[Any]:
        names = ["" if x is None else f"in{place}" for place, x in enumerate(inputs)]
        node = onnx.NodeProto(op_type=op, input=names, output=[f"out{n}" for n in range(outputs)])
        node.attribute.extend(
            write_attribute(op, "", name, value)
            for name, value in attributes.items()
            if value is not None
        )
        return self._outputs(index, node, dict(zip(names, inputs, strict=True)))

    def _lowered(self, node: onnx.NodeProto, call: Call) -> Sequence[Any] | None:
        if standard_op(node) in SEQUENCE_OPERATORS:
            return [SEQUENCE_OPERATORS[call.op](call)]
        if not node.domain and (result := in_older_operators(call)) is not None:
            return [result]
        lower = LOWERINGS.get((node.domain, node.op_type))
        return lower(call) if lower else None

    def _known_branch(self, node: onnx.NodeProto, condition: Tensor) -> onnx.GraphProto | None:
        if condition.scalar is not None:
            return attribute(node, "then_branch" if condition.scalar else "else_branch")
        if not self._is_exact and node.input[0] in shape_conditions(self._model):
            raise ShapeError("The branch that If takes depends on a length that is not known.")
        return None

    def _enter(self, index: int, branch: onnx.GraphProto, outer: Values) -> list[Any]:
        own = {t.name: self.graph.constant(numpy_helper.to_array(t)) for t in branch.initializer}
        values = outer | own
        self._run_all(self._numbered(index, branch.node), values)
        return [values[port.name] for port in branch.output]

    def _expand(self, index: int, node: onnx.NodeProto, inputs: list[Any], what: str) -> list[Any]:
        """Replay the standard's own definition of the operator."""
        version = max(opset_of(self._model.skeleton), OPSET)
        found = defs.has(node.op_type, version)
        schema = defs.get_schema(node.op_type, version) if found else defs.get_schema(node.op_type)
        if is_expanded(node.op_type) and not has_standard_body(schema):
            schema = defs.get_schema(node.op_type, OPSET)
        if not has_standard_body(schema):
            raise ValueError(
                f"Node {label(node)} is not supported: models are trained at opset {OPSET}, which "
                f"lacks {what}. Export the model at opset {OPSET} or older."
            )
        types = [onnx.TypeProto() if x is None else type_proto(x, {}) for x in inputs]
        body, opset = standard_body(schema, node, types, f"ortdata:{next(self._serial)}/")
        values = dict(zip(node.input, inputs, strict=True)) | {"": None}
        self._run_all(self._numbered(index, at_opset(body, opset, {})), values)
        return [values[name] for name in node.output]

    def _numbered(
        self, index: int, nodes: Iterable[onnx.NodeProto]
    ) -> Iterable[tuple[int, onnx.NodeProto]]:
        """Places for a node's inner nodes that no other node has. Random masks depend on them."""
        return (((index + 1) << 32 | place, node) for place, node in enumerate(nodes))


def softmax_last(x: Tensor) -> Tensor:
    """Move a Reshape before the softmax that it follows, as opsets before 13 need one."""
    moved = x.made_by("Reshape")
    link = moved.inputs[0].made_by("Softmax", "LogSoftmax") if moved else None
    if link is None or x.known_shape is None or link.output.known_shape is None:
        return x
    scores = link.inputs[0]
    if link["axis"] not in (-1, scores.rank - 1) or scores.shape[-1:] != x.shape[-1:]:
        return x
    return scores.reshape(x.shape).op(link.op, axis=-1)
