"""Frees a batch size that is fixed in the file, where that is provably the same model.

The model is traced with a free number of rows. Where an exporter wrote the batch size into a
constant, the constant is replaced, and what it repeated for each row is expanded as the model runs.
The file is changed only if every node then keeps the rows apart, as `rowwise` decides.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortdata._autodiff import Mode
from ortdata._ir import Dim, Graph, Size, Tensor, listed, product
from ortdata._onnx.importer.expanded import (
    Repeat,
    can_spread,
    repeated_parameters,
    spread,
    uniform_axes,
)
from ortdata._onnx.importer.rowwise import RECURRENT, RowAxis, divides, row_axes, rows_after, stride
from ortdata._onnx.model import (
    Model,
    attribute,
    constant_node,
    constant_value,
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
from ortdata._onnx.parameters import torch_inputs
from ortdata._onnx.tracing import Replay, learnable_weights, needed_nodes

# With one row, a Reshape does not show which axis is the batch, so several are tried.
_MAX_RETRIES = 64
_MAX_SPREADS = 16
_REPEATING = frozenset({"Constant", "ConstantOfShape", "Expand", "Tile"})
_SHAPED = frozenset({"Expand", "Reshape", "Slice", "Squeeze", "Tile", "Unsqueeze"})

Reimport = Callable[[onnx.ModelProto, dict[str, np.ndarray]], Model]


class _Edit(NamedTuple):
    """New values for a node's inputs, by position. None leaves an input out."""

    inputs: dict[int, np.ndarray | None]


def free_batch_axis(model: Model, reimport: Reimport) -> Model:
    """The model with a free batch axis if that is proven, and with no weight repeated for rows."""
    if (size := model.fixed_rows) is None or not all(port.shape for port in model.inputs.values()):
        return model
    if size > 1 and can_spread(model) and (repeats := list(repeated_parameters(model, size))):
        model = _with_spread(model, repeats, None, reimport)
    proof = _Proof(model, size)
    while proof.obstacle is not None:
        if (further := _past_obstacle(proof, reimport)) is None:
            return model
        proof = further
    _write_free_axis(proof)
    return reimport(proof.model.skeleton, proof.model.weights)


def _past_obstacle(proof: "_Proof", reimport: Reimport) -> "_Proof | None":
    """A proof that gets further, once constants that meet the rows there are repeated for them."""
    model = proof.model
    choices = itertools.product(*([None, *each] for each in proof.suspects if can_spread(model)))
    for choice in itertools.islice(choices, 1, _MAX_SPREADS):
        repeats = {each.name: each for each in choice if each}.values()
        changed = _with_spread(model, repeats, next(iter(model.inputs)), reimport)
        if proof.obstacle in (further := _Proof(changed, proof.size)).passed:
            return further
    return None


def _with_spread(
    model: Model, repeats: Iterable[Repeat], rows_of: str | None, reimport: Reimport
) -> Model:
    skeleton, weights = copy_of(model.skeleton), dict(model.weights)
    for repeat in repeats:
        spread(skeleton.graph, weights, repeat, rows_of)
    return reimport(skeleton, weights)


def _write_free_axis(proof: "_Proof") -> None:
    model = proof.model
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


def _sources(node: onnx.NodeProto) -> list[str]:
    """The inputs whose values, and not only whose shapes, reach the node's outputs."""
    op = standard_op(node)
    return (
        []
        if op in ("Shape", "ConstantOfShape")
        else names_read(node)[: 1 if op in _SHAPED else None]
    )


class _Proof:
    """One attempt to show that a model keeps its rows apart.

    Attributes
    ----------
    obstacle : str or None
        The output of the furthest node that does not pass. None if the proof holds.
    suspects : list
        For each constant input of that node, the repeats that may have given it the batch size.
    passed : set
        The first output of each node that has passed.
    """

    def __init__(self, model: Model, size: int) -> None:
        graph = Graph()
        given = {
            name: graph.input(name, port.dtype, ["rows", *port.dims(name)[1:]])
            for name, port in model.inputs.items()
        }
        self._batch: Any = next(iter(given.values())).shape[0]
        self.rows = dict.fromkeys(given, RowAxis(0, self._batch, 1))
        self.edits: dict[str, _Edit] = {}
        # Constants that expand only to the file's batch size. They must end up unused.
        self._stuck: set[str] = set()
        # Training changes the parameters, so the proof may not rest on their values.
        learnable = {name for output in model.outputs for name in learnable_weights(model, output)}
        for name, weight in model.weights.items():
            if name in learnable and model.is_parameter(name):
                given[name] = graph.input(name, weight.dtype, weight.shape)
        self.model, self.size = model, size
        self._replay = Replay(model, given, Mode())
        self._declared = {each.name for each in torch_inputs(model.skeleton.graph).values()}
        self._declared &= learnable - model.constants
        self.passed: set[str] = set()
        self.suspects: list[list[Repeat]] = []
        self.obstacle = self._attempt()

    def _attempt(self) -> str | None:
        nodes = needed_nodes(self.model, self.model.outputs)
        untried: list[tuple[int, _Edit]] = []
        place, retries, furthest = 0, 0, -1
        while place < len(nodes):
            edit, *others = list(self._edits_for(nodes[place][1])) or [_Edit({})]
            untried += [(place, other) for other in reversed(others)]
            while not self._passes(*nodes[place], edit):
                if place > furthest:
                    furthest, self.suspects = place, self._suspects(nodes[place][1])
                if not untried or (retries := retries + 1) > _MAX_RETRIES:
                    return _key(nodes[furthest][1])
                place, edit = untried.pop()
            self.passed.add(_key(nodes[place][1]))
            place += 1
        self.suspects = []
        for name in self.model.outputs:
            if name not in self.rows or self.rows[name].length != self._batch:
                return name
        return None

    def _suspects(self, node: onnx.NodeProto) -> list[list[Repeat]]:
        others = [name for name in names_read(node) if name not in self.rows]
        return [found for name in others if (found := list(self._repeats_behind(name)))]

    def _repeats_behind(self, name: str) -> Iterator[Repeat]:
        """The values that this one is computed from and that may be repeated for the rows."""
        values, weights = self._replay.values, self.model.weights
        if self.size == 1:
            x = values.get(name)
            shape = (x.known_shape or ()) if isinstance(x, Tensor) else ()
            yield from (Repeat(name, shape, a) for a, n in enumerate(shape) if n == 1)
            return
        nodes, reached = walk_back(self.model.nodes, [name], _sources)
        for each in sorted(reached.intersection(weights) - self._declared):
            weight = weights[each]
            yield from (Repeat(each, weight.shape, a) for a in uniform_axes(weight, self.size))
        for _, node in nodes:
            y = values.get(key := _key(node))
            if isinstance(y, Tensor) and y.known_shape and standard_op(node) in _REPEATING:
                yield from (Repeat(key, y.shape, a) for a in self._repeated_axes(node, y))

    def _repeated_axes(self, node: onnx.NodeProto, y: Tensor) -> Iterable[int]:
        if node.op_type == "Constant":
            return uniform_axes(constant_value(node), self.size)
        given = (
            self._replay.values[node.input[0]].shape if node.op_type != "ConstantOfShape" else ()
        )
        before = [1] * (y.rank - len(given)) + list(given)
        return [a for a, n in enumerate(y.shape) if n == self.size and before[a] == 1]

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

    def _free_shapes(self, x: Tensor, rows: RowAxis, wanted: list[int]) -> Iterator[list[int]]:
        """Ways to write a Reshape's target that give `wanted` at the file's batch size."""
        before = list(x.shape)
        before[rows.axis] = rows.length // self._batch * self.size
        dims: list[Dim] = [n or before[axis] for axis, n in enumerate(wanted)]
        if -1 in dims:
            dims[dims.index(-1)] = product(before) // product([n for n in dims if n != -1])
        for axis in sorted(range(len(dims)), key=lambda axis: dims[axis] != self.size):
            step, after = stride(x, rows), product(dims[axis + 1 :])
            if divides(after, step) and divides(step * self.size, dims[axis] * after):
                free = [*dims[:axis], dims[axis] // self.size * self._batch, *dims[axis + 1 :]]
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
