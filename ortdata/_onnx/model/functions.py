"""Replaces calls with their bodies: of a model's own functions, and of the standard's."""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError
from itertools import count

import onnx
from onnx import defs

from ortdata._ir import in_order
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
_Key = tuple[str, str, str]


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

    def called(nodes: Iterable[onnx.NodeProto]) -> list[_Key]:
        return [key for key in map(_key, all_nodes(nodes)) if key in functions]

    def inlined(nodes: Sequence[onnx.NodeProto], depth: int) -> Nodes:
        if depth > _MAX_SUBGRAPH_DEPTH:
            raise ValueError(f"The model's subgraphs nest over {_MAX_SUBGRAPH_DEPTH} deep.")
        result, pending = [], list(reversed(nodes))
        while pending:
            if function := functions.get(_key(node := pending.pop())):
                pending += body_of(function, node, f"{node.op_type}:{next(serial)}/")[::-1]
                # A subgraph that is passed as an attribute may be repeated, unforeseen.
                _check_size(next(size))
                continue
            for inner in subgraphs(node):
                replace_all(inner.node, inlined(inner.node, depth + 1))
            result.append(node)
        return result

    sizes: dict[_Key, int] = {}
    try:
        for key in in_order(called(model.graph.node), lambda key: called(functions[key].node)):
            sizes[key] = sum(1 + sizes.get(_key(n), 0) for n in all_nodes(functions[key].node))
            _check_size(sizes[key])
    except CycleError as error:
        raise ValueError(f"The model's function {error.args[1][1]!r:.200} calls itself.") from error
    _check_size(sum(sizes[key] for key in called(model.graph.node)))
    replace_all(model.graph.node, inlined(model.graph.node, 0))
    used = {node.domain for graph in all_graphs(model.graph) for node in graph.node} | {""}
    imports = [*(each for f in model.functions for each in f.opset_import), *model.opset_import]
    replace_all(model.opset_import, {o.domain: o for o in imports if o.domain in used}.values())
    model.ClearField("functions")


def _key(call: onnx.NodeProto) -> _Key:
    return call.domain, call.op_type, call.overload


def _check_size(nodes: int) -> None:
    if nodes > _MAX_INLINED_NODES:
        raise ValueError(f"The model's functions expand to over {_MAX_INLINED_NODES:,} nodes.")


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
