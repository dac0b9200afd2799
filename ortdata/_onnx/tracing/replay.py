"""Replays a user's model in a graph, on tensors whose shapes are known."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import count
from math import prod
from typing import Any, NoReturn

import onnx
from onnx import defs, numpy_helper

from ortdata._autodiff import (
    LOWERINGS,
    SEQUENCE_OPERATORS,
    Call,
    LimitError,
    Mode,
    Subgraph,
    UnsupportedOperatorError,
    conditional,
    looped,
    scanned,
    scanned_by_row,
    with_gradient,
)
from ortdata._ir import (
    OPSET,
    Graph,
    Kind,
    NodeSource,
    ShapeError,
    Tensor,
    default_attributes,
    is_static,
    operator_of,
    read_attribute,
    schema_of,
    type_proto,
    write_attribute,
)
from ortdata._onnx.model import (
    Model,
    all_nodes,
    at_opset,
    attribute,
    constant_value,
    has_standard_body,
    invariant_states,
    label,
    names_read,
    opset_of,
    outer_names,
    standard_body,
    standard_op,
    subgraphs,
)
from ortdata._onnx.parameters import layer_of
from ortdata._onnx.tracing.newer import in_older_operators
from ortdata._onnx.tracing.passthrough import add_foreign
from ortdata._onnx.tracing.reach import is_expanded, needed_nodes, shape_conditions
from ortdata._onnx.tracing.recorded import (
    detached_inputs,
    with_embedding_options,
    with_unclear_gradient,
)

# By name: a tensor, a list of them for a sequence, or None for an input that is left out.
Values = dict[str, Any]
# Odd and large, so that no iteration shares its random samples with another step or rank.
_ITERATIONS_APART = 2654435761
# In elements: of a constant that is computed, of copies of a smaller tensor, and of any tensor.
_MAX_CONSTANT, _MAX_COPIES, _MAX_TENSOR = 2**28, 2**32, 2**36


def trace(
    model: Model, outputs: Sequence[str], given: Mapping[str, Tensor], mode: Mode
) -> list[Tensor]:
    """The named outputs, from the given inputs and weights. Other weights are constants."""
    replay = Replay(model, given, mode)
    for index, node in needed_nodes(model, outputs):
        replay.run(index, node)
    return [replay.values[name] for name in outputs]


class Replay:
    """Adds a model's nodes to a graph, and holds the tensor for each of the model's names."""

    def __init__(self, model: Model, given: Mapping[str, Tensor], mode: Mode) -> None:
        self.graph: Graph = next(iter(given.values())).graph
        self.values: Values = {"": None, **given}
        self.values |= {
            n: self.graph.constant(w) for n, w in model.weights.items() if n not in given
        }
        self._model, self._mode = model, mode
        self._is_exact = all(is_static(x.shape) for x in given.values())
        self._serial = count()
        self._detached = detached_inputs(model)

    def run(self, index: int, node: onnx.NodeProto) -> None:
        source = NodeSource(node.name or node.output[0], layer_of(node))
        try:
            with self.graph.within(source):
                self._run_all([(index, node)], self.values)
        except ShapeError as error:
            raise ShapeError(f"At {source}: {error}") from error

    def _run_all(self, nodes: Iterable[tuple[int, onnx.NodeProto]], values: Values) -> None:
        for index, node in nodes:
            results = self._outputs(index, node, values)
            for x in results:
                _check_size(node, values, x)
            if self._detached.get(node.output[0], ()) is None:
                results = [with_unclear_gradient(node, x) for x in results]
            values |= {name: x for name, x in zip(node.output, results, strict=False) if name}

    def _outputs(self, index: int, node: onnx.NodeProto, values: Values) -> Sequence[Any]:
        op, inputs = standard_op(node), [values[name] for name in node.input]
        for place in self._detached.get(node.output[0]) or ():
            if isinstance(x := inputs[place], Tensor) and x.is_float and not self._is_known(x):
                inputs[place] = x.detach()
        if op == "Constant":
            return [self.graph.constant(constant_value(node))]
        if op == "Identity":
            return inputs
        if op == "If" and (branch := self._known_branch(node, inputs[0])):
            return self._enter(index, branch, values)
        if operator_of(node).kind is Kind.CONTROL_FLOW:
            return self._control_flow(index, node, values)
        if op not in SEQUENCE_OPERATORS and any(isinstance(x, list) for x in inputs):
            raise ValueError(f"Node {label(node)} reads a sequence, which is not supported there.")
        source = self.graph.source
        with self.graph.within(source and source._replace(op=op)):
            return self._operator(index, node, values, inputs)

    def _operator(
        self, index: int, node: onnx.NodeProto, values: Values, inputs: list[Any]
    ) -> Sequence[Any]:
        op = standard_op(node)
        given = {each.name: read_attribute(each) for each in node.attribute}
        schema = schema_of(node.op_type, node.domain)
        if op and schema and (newer := sorted(set(given) - set(schema.attributes))):
            return self._expand(index, node, inputs, f"its attribute {newer[0]}")
        if (results := self._lowered(node, self._call(index, node, inputs, given))) is not None:
            return results
        if not op or not schema or subgraphs(node):
            return add_foreign(self.graph, self._model, node, values)
        if is_expanded(op) or schema.since_version > OPSET:
            return self._expand(index, node, inputs, "that operator")
        made = self.graph.ops(op, len(node.output), *inputs, **given)
        if op == "Gather":
            return [with_embedding_options(node, inputs[1], made[0])]
        return [_softmax_last(made[0])] if op == "Reshape" else made

    def _call(
        self, index: int, node: onnx.NodeProto, inputs: list[Any], given: dict[str, Any]
    ) -> Call:
        settings = default_attributes(node.op_type, node.domain) | given
        described = node.op_type, inputs, node.input, settings, len(node.output)
        return Call(self.graph, self._mode, index, *described, partial(self._standard, index))

    def _control_flow(self, index: int, node: onnx.NodeProto, values: Values) -> Sequence[Any]:
        """A node that cannot be traced runs as it is, and fails only if a gradient reaches it."""
        if node.op_type == "Scan" and opset_of(self._model.skeleton) < 9:
            # Its form is gone from the opset that is written.
            return self._trace_bodies(index, node, values)
        try:
            return self._trace_bodies(index, node, values)
        except ValueError as error:
            read, cause = [values[name] for name in names_read(node)], error
            if isinstance(error, LimitError) or any(isinstance(x, list) for x in read):
                raise

        def refuse(*_: object) -> NoReturn:
            kind = ShapeError if isinstance(cause, ShapeError) else UnsupportedOperatorError
            raise kind(f"No gradient can pass through {label(node)}. {cause}") from cause

        return with_gradient(add_foreign(self.graph, self._model, node, values), read, refuse)

    def _trace_bodies(self, index: int, node: onnx.NodeProto, values: Values) -> Sequence[Any]:
        given = {each.name: read_attribute(each) for each in node.attribute}
        call = self._call(index, node, [values[name] for name in node.input], given)
        outer = dict.fromkeys(name for body in subgraphs(node) for name in outer_names(body))
        names = [name for name in outer if not self._is_known(values[name])]

        def run(body: Any, inputs: Sequence[Any], captured: Sequence[Any], i: Tensor | None) -> Any:
            ports = [port.name for port in body.input]
            bound = dict(zip([*ports, *names], [*inputs, *captured], strict=True))
            return self._within_body(i)._enter(index, body, values | bound)

        def subgraph(name: str) -> Subgraph:
            return Subgraph([values[each] for each in names], partial(run, given[name]))

        if op := next(filter(None, map(self._unrepeatable, all_nodes([node]))), None):
            raise UnsupportedOperatorError(f"Its body has {op}.")
        if node.op_type == "If":
            branches = subgraph("then_branch"), subgraph("else_branch")
            return conditional(call, *branches, self._is_exact)
        if node.op_type == "Loop":
            return looped(call, subgraph("body"), invariant_states(node))
        if opset_of(self._model.skeleton) < 9:
            return scanned_by_row(call, subgraph("body"))
        return scanned(call, subgraph("body"))

    def _unrepeatable(self, node: onnx.NodeProto) -> str | None:
        """What the node is, if it would not do the same when its body is traced again."""
        if standard_op(node) == "BatchNormalization" and attribute(node, "training_mode"):
            return "BatchNormalization in training mode"
        is_random = operator_of(node).is_random and node.op_type != "Dropout"
        return node.op_type if is_random and not self._mode.is_seeded else None

    def _is_known(self, x: Any) -> bool:
        return isinstance(x, Tensor) and (x.value is not None or x in self.graph.encodings)

    def _within_body(self, iteration: Tensor | None) -> "Replay":
        """A replay whose random samples differ from one iteration to the next."""
        inner = copy(self)
        if iteration is not None:
            inner._mode = self._mode.in_iteration(iteration + 1, _ITERATIONS_APART)
        return inner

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
        """Places for a node's inner nodes that no other node has. They seed random samples."""
        return (((index + 1) << 32 | place, node) for place, node in enumerate(nodes))


def _check_size(node: onnx.NodeProto, values: Values, made: object) -> None:
    """A few bytes of a file could otherwise ask for any amount of memory, or of time."""
    if (size := _least_size(made)) <= _MAX_CONSTANT:
        return
    inputs, limit = [values[name] for name in node.input if name], _MAX_TENSOR
    is_copy = operator_of(node).kind in Kind.SELECTION | Kind.GENERATOR
    if is_copy and all(size > _least_size(x) for x in inputs):
        limit = _MAX_CONSTANT if all(x.is_constant for x in inputs) else _MAX_COPIES
    if size > limit:
        what = "constant" if limit == _MAX_CONSTANT else "tensor"
        raise LimitError(
            f"Node {label(node)} makes a {what} of {size:,} elements, but the limit is {limit:,}."
        )


def _least_size(x: object) -> int:
    """With each dynamic dimension as 1."""
    shape = x.known_shape if isinstance(x, Tensor) else None
    return prod(dim for dim in shape or () if isinstance(dim, int))


def _softmax_last(x: Tensor) -> Tensor:
    """Move a Reshape before the softmax that it follows, as opsets before 13 need one."""
    moved = x.made_by("Reshape")
    link = moved.inputs[0].made_by("Softmax", "LogSoftmax") if moved else None
    if link is None or x.known_shape is None or link.output.known_shape is None:
        return x
    scores = link.inputs[0]
    if link["axis"] not in (-1, scores.rank - 1) or scores.shape[-1:] != x.shape[-1:]:
        return x
    return scores.reshape(x.shape).op(link.op, axis=-1)
