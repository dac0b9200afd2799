"""Replaces calls with their bodies: of a model's own functions, and of the standard's."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import onnx
from onnx import defs

from ortdata._onnx.model.protos import (
    Nodes,
    all_graphs,
    all_nodes,
    copy_of,
    label,
    rename_values,
    replace_all,
    subgraphs,
)

_MAX_INLINED_NODES = 500_000
# Protocol buffers nest at most 100 messages, and a subgraph takes three.
_MAX_SUBGRAPH_DEPTH = 30


def body_of(function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str) -> Nodes:
    """The function's nodes, on the call's values and attributes. Other names get the prefix."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ValueError(f"Node {label(call)} has more inputs or outputs than its function.")
    names = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    nodes, copies = [copy_of(node) for node in function.node], []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:
            copies.append(
                onnx.NodeProto(op_type="Identity", input=[names[formal]], output=[actual])
            )
        elif actual:
            names[formal] = actual
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    for node in nodes:
        rename_values(node, lambda name: names.get(name, prefix + name))
    for node in list(all_nodes(nodes)):
        node.name = node.name and prefix + node.name
        _bind_attributes(node, given)
    return nodes + copies


def has_standard_body(schema: defs.OpSchema | None) -> bool:
    return schema is not None and bool(_body_versions(schema))


def standard_body(
    schema: defs.OpSchema, call: onnx.NodeProto, types: Sequence[onnx.TypeProto], prefix: str
) -> tuple[Nodes, int]:
    """The nodes that define an operator for inputs of these types, and their opset."""
    version = min(_body_versions(schema))
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise ValueError(f"Node {label(call)} has inputs or attributes that ONNX does not allow.")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    opset = next((each.version for each in function.opset_import if not each.domain), version)
    return body_of(function, call, prefix), opset


def inline_functions(model: onnx.ModelProto) -> None:
    if not model.functions:
        return
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    serial, size = count(), count()

    def inlined(nodes: Sequence[onnx.NodeProto], outer: frozenset[object], depth: int) -> Nodes:
        """`outer` holds the functions that are being called. Only subgraphs recurse."""
        if depth > _MAX_SUBGRAPH_DEPTH:
            raise ValueError(f"The model's subgraphs nest over {_MAX_SUBGRAPH_DEPTH} deep.")
        result, calls = [], {None: iter(nodes)}
        while calls:
            if (node := next(next(reversed(calls.values())), None)) is None:
                calls.popitem()
                continue
            key: Any = (node.domain, node.op_type, node.overload)
            if key in calls or key in outer:
                raise ValueError(f"The model's function {node.op_type!r:.200} calls itself.")
            if (outer or len(calls) > 1) and next(size) > _MAX_INLINED_NODES:
                raise ValueError(f"The model's functions hold over {_MAX_INLINED_NODES} nodes.")
            if key in functions:
                calls[key] = iter(body_of(functions[key], node, f"{node.op_type}:{next(serial)}/"))
                continue
            for inner in subgraphs(node):
                callers = outer.union(filter(None, calls))
                replace_all(inner.node, inlined(inner.node, callers, depth + 1))
            result.append(node)
        return result

    replace_all(model.graph.node, inlined(model.graph.node, frozenset(), 0))
    used = {node.domain for graph in all_graphs(model.graph) for node in graph.node} | {""}
    imports = [*(each for f in model.functions for each in f.opset_import), *model.opset_import]
    replace_all(model.opset_import, {o.domain: o for o in imports if o.domain in used}.values())
    model.ClearField("functions")


def _body_versions(schema: defs.OpSchema) -> list[int]:
    return [
        *schema.function_opset_versions,  # type: ignore[attr-defined]
        *schema.context_dependent_function_opset_versions,  # type: ignore[attr-defined]
    ]


def _bind_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for each in [each for each in node.attribute if each.ref_attr_name]:
        if each.ref_attr_name in given:
            name = each.name
            each.CopyFrom(given[each.ref_attr_name])
            each.name = name
        else:
            node.attribute.remove(each)
