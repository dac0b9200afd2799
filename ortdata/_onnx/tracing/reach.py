"""Which of a model's nodes and weights an output depends on."""

from collections.abc import Iterable, Sequence
from functools import cache

import onnx
from onnx import defs, helper

from ortdata._autodiff import DIFFERENTIABLE, LOWERINGS, RULES, SEQUENCE_OPERATORS
from ortdata._ir import Kind, is_float, operator, operator_of, schema_of
from ortdata._onnx.model import (
    Model,
    all_nodes,
    attribute,
    empty_caches,
    flattened,
    has_standard_body,
    label,
    names_read,
    standard_op,
    walk_back,
)
from ortdata._onnx.parameters import varying_names
from ortdata._onnx.tracing.recorded import detached_inputs

# Their bodies loop, or the IR has a shorter form.
_NEVER_EXPANDED = frozenset({"CastLike", "Range", "SequenceMap"})


def needed_nodes(model: Model, outputs: Iterable[str]) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes that compute these outputs, in order, each with its place in the model."""
    return walk_back(model.nodes, outputs, names_read)[0]


def needed_inputs(model: Model, output: str) -> list[str]:
    """Those that a batch must hold. A key-value cache need not be given."""
    reached = walk_back(model.nodes, [output], names_read)[1].difference(empty_caches(model))
    return [name for name in model.inputs if name in reached]


def learnable_weights(model: Model, output: str) -> list[str]:
    """The float initializers from which a gradient can flow to the output."""
    reached = _gradient_paths(model, output)[1]
    return [name for name, w in model.weights.items() if name in reached and is_float(w.dtype)]


def running_statistics(model: Model, output: str) -> list[str]:
    """The initializers that a forward pass in training mode updates."""
    names = [
        name
        for _, node in needed_nodes(model, [output])
        if operator_of(node).statistics and attribute(node, "training_mode")
        for name in (node.input[index] for index in operator_of(node).statistics)
    ]
    return [name for name in dict.fromkeys(names) if name in model.weights]


def obstacles(model: Model, output: str, parameters: Sequence[str]) -> list[str]:
    """Describe each node between these parameters and the output that has no gradient."""
    active = set(parameters)
    found = []
    for _, node in _gradient_paths(model, output)[0]:
        if active.intersection(_differentiable_inputs(node)):
            active.update(node.output)
            if not is_supported(node.op_type, node.domain):
                found.append(label(node))
    return found


def shape_conditions(model: Model) -> set[str]:
    """The conditions of If nodes that follow from shapes and constants alone."""
    conditions = {node.input[0] for node in all_nodes(model.nodes) if standard_op(node) == "If"}
    return conditions and conditions - varying_names(model.skeleton.graph, model.weights)


def is_supported(op: str, domain: str = "") -> bool:
    if (domain, op) in LOWERINGS:
        return True
    is_replaced = op in SEQUENCE_OPERATORS or op == "CastLike" or is_expanded(op)
    return not domain and (op in RULES or is_replaced or operator(op).kind is Kind.CONTROL_FLOW)


@cache
def is_expanded(op: str) -> bool:
    """Whether a standard operator is differentiated through the function that defines it."""
    schema = schema_of(op)
    if schema is None or op in RULES or op in _NEVER_EXPANDED or not has_standard_body(schema):
        return False
    return _may_be_float(schema.inputs) and _may_be_float(schema.outputs)


def _gradient_paths(model: Model, output: str) -> tuple[list[tuple[int, onnx.NodeProto]], set[str]]:
    """The nodes and the values through which a gradient can flow back from the output."""
    nodes = list(flattened(model.nodes))
    # A quantized weight's scale is multiplied with that of the activations, which is a constant.
    scales = {node.output[1] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
    nodes = [node for node in nodes if node.op_type != "Mul" or scales.isdisjoint(node.input)]
    detached = detached_inputs(model)

    def sources(node: onnx.NodeProto) -> list[str]:
        cut = detached.get(node.output[0]) or ()
        live = {name for place, name in enumerate(node.input) if place not in cut}
        return [n for n in _differentiable_inputs(node) if n in live or n not in node.input]

    return walk_back(nodes, [output], sources)


def _differentiable_inputs(node: onnx.NodeProto) -> list[str]:
    if (places := DIFFERENTIABLE.get((node.domain, node.op_type))) is not None:
        return [name for place, name in enumerate(node.input) if name and place in places]
    row = operator_of(node)
    if row.kind is Kind.GENERATOR or not _may_give_floats(node):
        return []
    fixed = {node.input[at] for at in (*row.statistics, *row.settings) if at < len(node.input)}
    return [name for name in names_read(node) if name not in fixed]


def _may_give_floats(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return is_float(helper.tensor_dtype_to_np_dtype(attribute(node, "to")))
    schema = schema_of(node.op_type, node.domain)
    return schema is None or _may_be_float(schema.outputs)


def _may_be_float(ports: Iterable[defs.OpSchema.FormalParameter]) -> bool:
    return any("float" in name for port in ports for name in port.types)
