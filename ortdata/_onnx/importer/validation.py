"""Puts a graph's nodes in order, and refuses a graph that could not run."""

from collections import Counter
from graphlib import CycleError

import onnx
from onnx import checker, defs

from ortdata._ir import COMPOSITE_DOMAIN, RUNTIME_DOMAIN, in_order
from ortdata._onnx.importer.attributes import check_attributes
from ortdata._onnx.model import (
    OLDEST_OPSET,
    all_graphs,
    all_nodes,
    label,
    names_defined,
    names_read,
    opset_of,
    replace_all,
    subgraphs,
)


def validate(model: onnx.ModelProto) -> None:
    _check_opset(opset_of(model))
    _check_names(model.graph)
    for graph in all_graphs(model.graph):
        _sort(graph)
    context = checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    # The runtime takes its own operators with no opset, and its optimizer relies on that.
    stated = {each.domain: each.version for each in model.opset_import}
    context.opset_imports = opsets = {RUNTIME_DOMAIN: 1} | stated
    for node in all_nodes(model.graph.node):
        if node.domain == COMPOSITE_DOMAIN:
            raise ValueError(
                f"The model has node {label(node)}, but that domain is ortdata's own, for the "
                "steps that it compiles. Give the model that was trained."
            )
        if node.domain not in opsets:
            raise ValueError(f"The model has node {label(node)}, but no opset for its domain.")
        if _is_checkable(node, opsets[node.domain]):
            try:
                checker.check_node(node, context)
            except checker.ValidationError as error:
                reason = f"{error!s:.300}"
                raise ValueError(
                    f"The model's node {label(node)} is not valid: {reason}"
                ) from error
        check_attributes(node)


def _check_opset(version: int) -> None:
    newest = defs.onnx_opset_version()
    if not OLDEST_OPSET <= version <= newest:
        remedy = "Upgrade onnx." if version > newest else "Export it again, at a newer opset."
        raise ValueError(
            f"The model has opset {version}, but must have one from {OLDEST_OPSET} to {newest}. "
            + remedy
        )


def _is_checkable(node: onnx.NodeProto, version: int) -> bool:
    # The runtime has operators that the standard lacks or has withdrawn. A subgraph cannot be
    # checked apart from the values around it.
    if subgraphs(node) or not defs.has(node.op_type, version, node.domain):
        return False
    return not defs.get_schema(node.op_type, version, node.domain).deprecated


def _check_names(graph: onnx.GraphProto) -> None:
    writers = Counter({port.name for port in graph.input} | {t.name for t in graph.initializer})
    writers.update(name for node in graph.node for name in node.output if name)
    if repeated := [name for name, count in writers.items() if count > 1]:
        raise ValueError(f"The model defines {repeated[0]!r:.200} more than once.")
    defined = names_defined(graph)
    for node in graph.node:
        if not any(node.output):
            raise ValueError(f"The model's node {label(node)} has no output.")
        if dangling := [name for name in names_read(node) if name not in defined]:
            raise ValueError(
                f"The model's node {label(node)} reads {dangling[0]!r:.200}, which is no input, "
                "initializer or output of a node."
            )
    if missing := [port.name for port in graph.output if port.name not in defined]:
        raise ValueError(f"Nothing in the model computes its output {missing[0]!r:.200}.")


def _sort(graph: onnx.GraphProto) -> None:
    """The runtime takes nodes in any order, so tools that edit models leave them so."""
    writer = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {
        index: [writer[name] for name in names_read(node) if name in writer]
        for index, node in enumerate(graph.node)
    }
    if all(earlier < index for index in needs for earlier in needs[index]):
        return
    try:
        order = in_order(needs, needs.__getitem__)
    except CycleError as error:
        node = graph.node[error.args[1]]
        raise ValueError(f"The model's nodes form a cycle: {label(node)} is on it.") from error
    replace_all(graph.node, [graph.node[index] for index in order])
