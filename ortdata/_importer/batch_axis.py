"""Frees a batch size that is fixed in the file, where that is provably the same model.

The model is traced with a free number of rows. Where an exporter wrote the batch size into a
constant, the constant is replaced. The file is changed only if every node then keeps the rows
apart, as `_rowwise` decides.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortdata._autodiff import Mode, Replay, learnable_weights, needed_nodes
from ortdata._builder import Dim, Graph, Size, Tensor, listed, product
from ortdata._importer.rowwise import RECURRENT, Rows, divides, row_axes, rows_after, stride
from ortdata._model import (
    Model,
    attribute,
    constant_node,
    copy_of,
    drop_unread,
    input_at,
    names_defined,
    names_read,
    names_used,
    pop_attribute,
    replace_all,
    standard_op,
    unused_name,
    walk_back,
)

# With one row, a Reshape does not show which axis is the batch, so several are tried.
_MAX_RETRIES = 64


class _Edit(NamedTuple):
    """New values for a node's inputs, by position. None leaves an input out."""

    inputs: dict[int, np.ndarray | None]


def loosen(model: Model) -> bool:
    """Edit the model's skeleton, and say whether it was."""
    if model.fixed_rows is None or not all(port.shape for port in model.inputs.values()):
        return False
    proof = _Proof(model, model.fixed_rows)
    if not proof.succeeds():
        return False
    graph = model.skeleton.graph
    _apply(graph, proof.edits)
    axes = dict.fromkeys(model.inputs, 0) | {name: proof.rows[name].axis for name in model.outputs}
    labels = {d.dim_param for port in graph.input for d in port.type.tensor_type.shape.dim}
    for port in (*graph.input, *graph.output):
        if port.name in axes and (dims := port.type.tensor_type.shape.dim):
            dims[axes[port.name]].dim_param = unused_name("batch", labels)
    for value in graph.value_info:
        if value.name not in model.weights and value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return True


def _apply(graph: onnx.GraphProto, edits: dict[str, _Edit]) -> None:
    taken, read_before = names_defined(graph), names_used(graph)
    for place, node in reversed(list(enumerate(graph.node))):
        edit = edits.get(_key(node), _Edit({}))
        for index, value in edit.inputs.items():
            node.input[index] = "" if value is None else unused_name(f"{_key(node)}.shape", taken)
            if value is not None:
                pop_attribute(node, "allowzero")
                graph.node.insert(place, constant_node(node.input[index], value))
    # The runtime also runs nodes that no output needs, and the proof has not seen those.
    needed = walk_back(graph.node, [port.name for port in graph.output], names_read)[0]
    replace_all(graph.node, [node for _, node in needed])
    drop_unread(graph, read_before)


def _key(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output))


class _Proof:
    def __init__(self, model: Model, size: int) -> None:
        graph = Graph()
        given = {
            name: graph.input(name, port.dtype, ["rows", *port.dims(name)[1:]])
            for name, port in model.inputs.items()
        }
        self._batch: Any = next(iter(given.values())).shape[0]
        self.rows = dict.fromkeys(given, Rows(0, self._batch, 1))
        self.edits: dict[str, _Edit] = {}
        # Constants that expand only to the file's batch size. They must end up unused.
        self._stuck: set[str] = set()
        # Training changes the parameters, so the proof may not rest on their values.
        learnable = {name for output in model.outputs for name in learnable_weights(model, output)}
        for name, weight in model.weights.items():
            if weight.ndim and name in learnable and name not in model.constants:
                given[name] = graph.input(name, weight.dtype, weight.shape)
        self._model, self._size = model, size
        self._replay = Replay(model, given, Mode())

    def succeeds(self) -> bool:
        nodes = needed_nodes(self._model, self._model.outputs)
        untried: list[tuple[int, _Edit]] = []
        place, retries = 0, 0
        while place < len(nodes):
            edit, *others = list(self._edits_for(nodes[place][1])) or [_Edit({})]
            untried += [(place, other) for other in reversed(others)]
            while not self._passes(*nodes[place], edit):
                if not untried or (retries := retries + 1) > _MAX_RETRIES:
                    return False
                place, edit = untried.pop()
            place += 1
        found = [self.rows.get(name) for name in self._model.outputs]
        return all(rows and rows.length == self._batch for rows in found)

    def _passes(self, index: int, original: onnx.NodeProto, edit: _Edit) -> bool:
        node, values = copy_of(original), self._replay.values
        self.edits[_key(node)] = edit
        for position, value in edit.inputs.items():
            node.input[position] = "" if value is None else "ortdata:shape"
            if value is not None:
                values["ortdata:shape"] = self._replay.graph.constant(value)
                pop_attribute(node, "allowzero")
        try:
            self._replay.run(index, node)
            return all(self._follow(node, name) for name in node.output if name)
        except ValueError:
            return False

    def _follow(self, node: onnx.NodeProto, name: str) -> bool:
        values = self._replay.values
        y, read = values.get(name), names_read(node)
        self.rows.pop(name, None)
        self._stuck.discard(name)
        if not isinstance(y, Tensor):
            return False
        holds_rows = any(each in self.rows for each in read)
        if self._stuck.intersection(read):
            self._stuck.add(name)
            return not holds_rows
        if not holds_rows and not any(self._counts(values[each]) for each in read):
            return True
        if standard_op(node) == "Expand" and not holds_rows and not row_axes(y, self._batch):
            self._stuck.add(name)
            return True
        # Arithmetic on shapes is carried out on the free length itself.
        if y.value is not None:
            return True
        inputs, held = [values[n] for n in node.input], [self.rows.get(n) for n in node.input]
        if rows := rows_after(node, inputs, held, y, self._batch):
            self.rows[name] = rows
        return rows is not None

    def _counts(self, x: Tensor) -> bool:
        """Whether this is a shape that holds the number of rows."""
        if x.value is None or x.is_constant:
            return False
        lengths = Tensor(x.graph, "", x.dtype, tuple(x.value.flat))
        return bool(row_axes(lengths, self._batch))

    def _edits_for(self, node: onnx.NodeProto) -> Iterator[_Edit]:
        values, rows = self._replay.values, self.rows.get(input_at(node, 0))
        if rows and standard_op(node) in RECURRENT:
            yield _Edit({i: None for i in (5, 6) if _is_zero(values[input_at(node, i)])})
        elif rows and standard_op(node) == "Reshape" and values[node.input[1]].is_constant:
            x, wanted = values[node.input[0]], listed(values[node.input[1]])
            if 0 not in wanted or not attribute(node, "allowzero"):
                for shape in self._free_shapes(x, rows, wanted):
                    yield _Edit({1: np.array(shape, np.int64)})

    def _free_shapes(self, x: Tensor, rows: Rows, wanted: list[int]) -> Iterator[list[int]]:
        """Ways to write a Reshape's target that give `wanted` at the file's batch size."""
        before = list(x.shape)
        before[rows.axis] = rows.length // self._batch * self._size
        dims: list[Dim] = [n or before[axis] for axis, n in enumerate(wanted)]
        if -1 in dims:
            dims[dims.index(-1)] = product(before) // product([n for n in dims if n != -1])
        for axis in sorted(range(len(dims)), key=lambda axis: dims[axis] != self._size):
            step, after = stride(x, rows), product(dims[axis + 1 :])
            if divides(after, step) and divides(step * self._size, dims[axis] * after):
                free = [*dims[:axis], dims[axis] // self._size * self._batch, *dims[axis + 1 :]]
                if (spelt := _spelt(free, x)).count(-1) <= 1:
                    yield spelt


def _spelt(dims: list[Dim], x: Tensor) -> list[int]:
    return [
        (0 if x.shape[axis : axis + 1] == (dim,) else -1) if isinstance(dim, Size) else dim
        for axis, dim in enumerate(dims)
    ]


def _is_zero(x: Tensor | None) -> bool:
    while x is not None and x.value is None and (node := x.made_by("Expand", "Slice", "Reshape")):
        x = node.inputs[0]
    return x is not None and x.value is not None and x.is_constant and not x.value.any()
