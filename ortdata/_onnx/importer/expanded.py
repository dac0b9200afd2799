"""Takes the batch size out of what an exporter repeated for each row, such as a class token.

A weight that was repeated becomes one row again. Trained apart, its copies would give each place in
the batch a model of its own.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ortdata._onnx.model import (
    Model,
    constant_node,
    names_defined,
    names_read,
    opset_of,
    rename_values,
    replace_all,
    unused_name,
)
from ortdata._onnx.parameters import is_filled, torch_origins

_NAMED_AS_REPEATED = re.compile(r"(broadcast_to|expand|expand_as|repeat|tile)(_\d+)?")
# The first that has Expand.
_MIN_OPSET = 8


@dataclass(frozen=True)
class Repeat:
    """A value that does not depend on the data, and is the same all along one axis."""

    name: str
    shape: tuple[Any, ...]
    axis: int


def uniform_axes(array: np.ndarray, length: int) -> Iterator[int]:
    for axis, found in enumerate(array.shape):
        if found == length and (array == array.take([0], axis)).all():
            yield axis


def repeated_parameters(model: Model, rows: int) -> Iterator[Repeat]:
    """Those that torch.export records as computed from a parameter, and that hold it repeated."""
    for name, parameters in torch_origins(model.skeleton.graph).items():
        weight = model.weights.get(name)
        if weight is not None and weight.ndim > 1 and parameters and name not in parameters:
            is_named = _NAMED_AS_REPEATED.fullmatch(name)
            for axis in uniform_axes(weight, rows):
                if is_named or (weight.ndim > 2 and not is_filled(weight)):
                    yield Repeat(name, weight.shape, axis)
                    break


def can_spread(model: Model) -> bool:
    return opset_of(model.skeleton) >= _MIN_OPSET


def spread(
    graph: onnx.GraphProto, weights: dict[str, np.ndarray], repeat: Repeat, rows_of: str | None
) -> None:
    """Keep one slice, and expand it to the rows of that input, or else to its old length."""
    name, axis, taken = repeat.name, repeat.axis, names_defined(graph)
    nodes: list[onnx.NodeProto] = []

    def fresh(part: str) -> str:
        taken.add(found := unused_name(f"{name}.{part}", taken))
        return found

    def constant(values: list[int]) -> str:
        nodes.append(constant_node(fresh("Constant"), np.array(values, np.int64)))
        return nodes[-1].output[0]

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [fresh(op)], **attributes))
        return nodes[-1].output[0]

    if name in weights:
        one = name
        _keep_one_slice(graph, weights, repeat)
    else:
        one = add("Gather", name, constant([0]), axis=axis)
    if rows_of is None:
        shape = constant(list(repeat.shape))
    else:
        rows, later = add("Gather", add("Shape", rows_of), constant([0])), repeat.shape[axis + 1 :]
        shape = add("Concat", rows, constant([1] * len(later)), axis=0) if later else rows
    expanded = add("Expand", one, shape)
    first = next(place for place, node in enumerate(graph.node) if name in names_read(node))
    for node in graph.node[first:]:
        rename_values(node, lambda each: expanded if each == name else each)
    replace_all(graph.node, [*graph.node[:first], *nodes, *graph.node[first:]])


def _keep_one_slice(graph: onnx.GraphProto, weights: dict[str, np.ndarray], repeat: Repeat) -> None:
    weights[repeat.name] = weights[repeat.name].take([0], repeat.axis)
    next(stub for stub in graph.initializer if stub.name == repeat.name).dims[repeat.axis] = 1
    for value in (*graph.input, *graph.value_info):
        if value.name == repeat.name and (dims := value.type.tensor_type.shape.dim):
            dims[repeat.axis].dim_value = 1
