"""Small questions about, and edits to, the messages of a user's model."""

import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import count
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortdata._ir import default_attributes, read_attribute

Nodes = list[onnx.NodeProto]
_MAX_SPARSE_ELEMENTS = 2**28


def label(node: onnx.NodeProto) -> str:
    op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"{op} {(node.name or next(filter(None, node.output), ''))[-100:]!r}"


def standard_op(node: onnx.NodeProto) -> str:
    """The operator, or nothing if another domain may give its name another meaning."""
    return "" if node.domain else node.op_type


def attribute(node: onnx.NodeProto, name: str) -> Any:
    """An attribute, else its default in the standard, else None."""
    given = next((each for each in node.attribute if each.name == name), None)
    if given is None:
        return default_attributes(node.op_type, node.domain).get(name)
    return read_attribute(given)


def pop_attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for index, each in enumerate(node.attribute):
        if each.name == name:
            return read_attribute(node.attribute.pop(index))
    return default


def set_attribute(node: onnx.NodeProto, name: str, value: Any) -> None:
    pop_attribute(node, name)
    node.attribute.append(helper.make_attribute(name, value))


def input_at(node: onnx.NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def set_input(node: onnx.NodeProto, index: int, name: str) -> None:
    node.input.extend([""] * (index + 1 - len(node.input)))
    node.input[index] = name


def constant_node(name: str, value: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def constant_value(node: onnx.NodeProto) -> np.ndarray:
    (given,) = node.attribute
    if given.name == "sparse_value":
        return dense(given.sparse_tensor)
    kinds = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(read_attribute(given), kinds.get(given.name.removesuffix("s")))


def dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    if (size := prod(sparse.dims)) > _MAX_SPARSE_ELEMENTS:
        raise ValueError(
            f"The model's sparse tensor {sparse.values.name!r:.200} stands for {size:,} elements, "
            f"but the limit is {_MAX_SPARSE_ELEMENTS:,}."
        )
    values, at = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array.flat[at if at.ndim == 1 else np.ravel_multi_index(tuple(at.T), array.shape)] = values
    return array


def is_plain(values: np.ndarray | np.dtype) -> bool:
    """Whether ONNX stores such an array's bytes as they are: not text, nor a packed type."""
    dtype = values if isinstance(values, np.dtype) else values.dtype
    return dtype.isbuiltin == 1 and dtype.kind in "biuf" and sys.byteorder == "little"


def copy_of(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def replace_all(field: Any, messages: Iterable[Any]) -> None:
    """Refill a repeated field, perhaps with messages that it now holds."""
    kept = list(messages)
    del field[:]
    field.extend(kept)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner.node)


def writers_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, onnx.NodeProto]:
    return {name: node for node in nodes for name in node.output if name}


def readers_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, list[tuple[onnx.NodeProto, int]]]:
    """For any name, the nodes that have it as an input, each with its place there."""
    found = defaultdict(list)
    for node in nodes:
        for index, name in enumerate(node.input):
            found[name].append((node, index))
    return found


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs read."""
    captured = (name for inner in subgraphs(node) for name in outer_names(inner))
    return [name for name in (*node.input, *captured) if name]


def outer_names(graph: onnx.GraphProto) -> list[str]:
    local = names_defined(graph)
    read = [*(n for node in graph.node for n in names_read(node)), *(x.name for x in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in local]


def names_defined(graph: onnx.GraphProto) -> set[str]:
    ports = {port.name for port in graph.input} | {tensor.name for tensor in graph.initializer}
    return ports | {name for node in graph.node for name in node.output if name}


def unused_name(wanted: str, taken: Container[str]) -> str:
    names = (f"{wanted}_{n}" if n else wanted for n in count())
    return next(name for name in names if name not in taken)


class NodeWriter:
    """Collects new nodes, whose outputs have names that start with `prefix` and are not taken."""

    def __init__(self, prefix: str, taken: Container[str] = ()) -> None:
        self.nodes: Nodes = []
        self._prefix, self._taken = prefix, taken

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or unused_name(f"{self._prefix}{op}{len(self.nodes)}", self._taken)
        self.nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))


def rename_values(node: onnx.NodeProto, new_name: Callable[[str], str]) -> None:
    """Rename every value that the node or its subgraphs read or write."""
    node.input[:] = [name and new_name(name) for name in node.input]
    node.output[:] = [name and new_name(name) for name in node.output]
    for inner in subgraphs(node):
        rename_graph(inner, new_name)


def rename_graph(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = new_name(value.name)
    for node in graph.node:
        rename_values(node, new_name)


def replace_nodes(outer: onnx.GraphProto, rule: Callable[[onnx.NodeProto], Nodes | None]) -> None:
    """Put in each node's place those that the rule gives for it, if any, in subgraphs too."""
    for graph in reversed(list(all_graphs(outer))):
        if any(parts := [*map(rule, graph.node)]):
            pairs = zip(parts, graph.node, strict=True)
            replace_all(graph.node, (each for part, node in pairs for each in part or [node]))


def walk_back(
    nodes: Iterable[onnx.NodeProto],
    outputs: Iterable[str],
    sources: Callable[[onnx.NodeProto], Iterable[str]],
) -> tuple[list[tuple[int, onnx.NodeProto]], set[str]]:
    """The nodes that following `sources` back reaches, with their places, and the names."""
    reached = set(outputs)
    found = []
    for index, node in reversed(list(enumerate(nodes))):
        if reached.intersection(node.output):
            reached.update(sources(node))
            found.append((index, node))
    return found[::-1], reached


def prune(graph: onnx.GraphProto) -> set[str]:
    """Remove the nodes that no output needs, which the runtime would run. Gives the names left."""
    needed = walk_back(graph.node, [port.name for port in graph.output], names_read)[1]
    _remove(graph.node, lambda node: needed.isdisjoint(node.output))
    return needed


def trim(graph: onnx.GraphProto) -> None:
    """`prune`, and then remove the inputs and initializers that nothing reads."""
    needed = prune(graph)
    for field in (graph.initializer, graph.input, graph.value_info):
        _remove(field, lambda value: value.name not in needed)


def names_used(graph: onnx.GraphProto) -> set[str]:
    read = {name for node in graph.node for name in names_read(node)}
    return read | {port.name for port in graph.output}


def drop_unread(graph: onnx.GraphProto, names: Iterable[str]) -> None:
    """Remove those of these constants that nothing reads, of which the runtime would warn."""
    unread = set(names) - names_used(graph) - {port.name for port in graph.input}
    _remove(graph.node, lambda node: standard_op(node) == "Constant" and node.output[0] in unread)
    for field in (graph.initializer, graph.value_info):
        _remove(field, lambda value: value.name in unread)


def _remove(field: Any, is_unwanted: Callable[[Any], bool]) -> None:
    """Unlike `replace_all`, this copies none of the messages that stay."""
    for index in reversed(range(len(field))):
        if is_unwanted(field[index]):
            del field[index]
