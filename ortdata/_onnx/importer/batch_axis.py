"""Frees a batch size that is fixed in the file, where that is provably the same model.

The model is traced with a dynamic number of rows. Where an exporter wrote the batch size into a
shape, the shape is replaced, and what it repeated for each row is repeated as the model runs. The
file is changed only if every node then keeps the rows apart.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np
import onnx

from ortdata._autodiff import Mode
from ortdata._ir import Kind, RowAnalysis, Tensor, in_order, operator_of
from ortdata._onnx.importer.edits import BatchEdit, BatchEditor, RepeatedAxis, repeating
from ortdata._onnx.model import (
    Model,
    copy_of,
    drop_unread,
    names_defined,
    names_read,
    names_used,
    opset_of,
    prune,
    replace_all,
    unused_name,
)
from ortdata._onnx.parameters import is_filled, is_round, torch_inputs, torch_origins
from ortdata._onnx.tracing import Replay, graph_inputs, needed_nodes

# How many plans may fail to get further than the best so far.
_MAX_RETRIES = 128
# How many sets of constants are repeated to get past one node.
_MAX_REPEATS = 24
# The first opset with Expand.
_EXPAND_OPSET = 8
_NAMED_AS_REPEATED = re.compile(r"(broadcast_to|expand|expand_as|repeat|tile)(_\d+)?")

Reimport = Callable[[onnx.ModelProto, dict[str, np.ndarray]], Model]


class _EditPlan(NamedTuple):
    # By a node's place, how many of its possible edits are passed over.
    skipped: dict[int, int]
    repeats: dict[str, RepeatedAxis]


def with_free_batch(model: Model, reimport: Reimport) -> Model | None:
    """The model with a dynamic batch axis, or None if no plan keeps the rows apart."""
    if not (size := model.fixed_rows) or not all(port.shape for port in model.inputs.values()):
        return None
    search = _Search(model, size)
    if (plan := search.find()) is None:
        return None
    skeleton, weights = _edited(model, search.edits, plan.repeats, next(iter(model.inputs)))
    graph = skeleton.graph
    axes = dict.fromkeys(model.inputs, 0) | search.output_axes()
    labels = {d.dim_param for port in graph.input for d in port.type.tensor_type.shape.dim}
    for port in (*graph.input, *graph.output):
        if port.name in axes and (dims := port.type.tensor_type.shape.dim):
            dims[axes[port.name]].dim_param = unused_name("batch", labels)
    for value in graph.value_info:
        if value.name not in weights and value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return reimport(skeleton, weights)


def without_repeated_parameters(model: Model, reimport: Reimport) -> Model:
    """Where the batch stays fixed, what torch.export records as a repeated parameter is one again.

    Trained apart, its copies would give each place in the batch a model of its own.
    """
    size, repeats = model.fixed_rows or 1, {}
    for name, parameters in torch_origins(model.skeleton.graph).items() if size > 1 else ():
        weight = model.weights.get(name)
        if weight is None or weight.ndim < 2 or not parameters or name in parameters:
            continue
        # A new bias or scale holds one round number throughout, and repeats nothing.
        is_new = is_filled(weight) and is_round(weight)
        if _NAMED_AS_REPEATED.fullmatch(name) or (weight.ndim > 2 and not is_new):
            for axis in _uniform_axes(weight, size)[:1]:
                repeats[name] = RepeatedAxis(weight.ndim, axis)
    return reimport(*_edited(model, {}, repeats, size)) if repeats else model


def _edited(
    model: Model,
    edits: Mapping[str, BatchEdit],
    repeats: Mapping[str, RepeatedAxis],
    rows: str | int,
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    skeleton, weights = copy_of(model.skeleton), dict(model.weights)
    graph = skeleton.graph
    taken, read_before = names_defined(graph), names_used(graph)
    nodes: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        read = {name: repeats[name] for name in names_read(node) if name in repeats}
        *before, reader = repeating(read, rows, taken).applied(node)
        # A value that several nodes read is repeated once, before the first.
        for part in (*before, *edits.get(_key(node), BatchEdit()).applied(reader)):
            nodes[_key(part)] = part
    replace_all(graph.node, nodes.values())
    prune(graph)
    for name in repeats.keys() & weights.keys():
        weights[name] = weights[name].take([0], repeats[name].axis)
    for stub in graph.initializer:
        stub.dims[:] = weights[stub.name].shape
    for value in (*graph.input, *graph.value_info):
        dims = value.type.tensor_type.shape.dim
        if value.name in repeats and value.name in weights and dims:
            dims[repeats[value.name].axis].dim_value = 1
    drop_unread(graph, read_before)
    return skeleton, weights


def _key(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output))


def _uniform_axes(array: np.ndarray, length: int) -> list[int]:
    axes = (axis for axis, found in enumerate(array.shape) if found == length)
    return [axis for axis in axes if (array == array.take([0], axis)).all()]


class _Search:
    """A depth-first search for a plan of edits under which a model keeps its rows apart.

    With one row, shapes do not show which axis is the batch, so an edit may prove wrong only
    further on. Each plan is traced from the first node at which it differs from the last.
    """

    def __init__(self, model: Model, size: int) -> None:
        self._model, self._size = model, size
        shapes = {name: ["rows", *port.dims(name)[1:]] for name, port in model.inputs.items()}
        given = graph_inputs(model, shapes)
        self._rows = RowAnalysis(given[name] for name in shapes)
        self._replay = Replay(model, given, Mode())
        self._values, self._nodes = self._replay.values, needed_nodes(model, model.outputs)
        self._taken = names_defined(model.skeleton.graph)
        self._editor = BatchEditor(self._values, self._rows, size, self._taken)
        self._first_input = next(iter(model.inputs))
        self._makers = {name: node for _, node in self._nodes for name in node.output}
        last_to_first = reversed(list(enumerate(self._nodes)))
        self._first_reader = {name: at for at, (_, n) in last_to_first for name in names_read(n)}
        declared = torch_inputs(model.skeleton.graph).values()
        # A parameter that the file declares has its own shape, whatever its values.
        self._declared = {x.name for x in declared if x.name in given and size > 1}
        # By the first output of each node.
        self.edits: dict[str, BatchEdit] = {}

    def find(self) -> _EditPlan | None:
        """Where it can be, every output has its rows first, and otherwise at least one."""
        passable = None
        for plan in self._plans():
            axes, ports = self.output_axes(), self._model.outputs
            are_first = [not at or (ports[n].shape or ())[:1] != (1,) for n, at in axes.items()]
            if len(axes) == len(ports) and any(are_first):
                if all(are_first):
                    return plan
                passable = passable or plan
        if passable:
            self._trace(passable, 0, [])
        return passable

    def output_axes(self) -> dict[str, int]:
        """For each output that has one entry for each row."""
        found = {name: self._rows[self._values[name]] for name in self._model.outputs}
        return {n: r.place.axis for n, r in found.items() if r and r.length == self._rows.count}

    def _plans(self) -> Iterator[_EditPlan]:
        """Those under which every node passes. Each is given while its trace stands."""
        pending, last, stop = [_EditPlan({}, {})], _EditPlan({}, {}), 0
        furthest, retries, repaired = -1, 0, set()
        while pending and (retries := retries + 1) <= _MAX_RETRIES:
            plan = pending.pop()
            changed = [place for place, _ in plan.skipped.items() ^ last.skipped.items()]
            repeats = plan.repeats.items() ^ last.repeats.items()
            changed += [self._first_reader[name] for name, _ in repeats]
            last, stop = plan, self._trace(plan, min([stop, *changed]), pending)
            if stop > furthest:
                furthest, retries = stop, 0
            if stop == len(self._nodes):
                yield plan
            elif (attempt := (stop, *plan.skipped.items())) not in repaired:
                repaired.add(attempt)
                found = islice(self._repeats_for(self._nodes[stop][1], plan), _MAX_REPEATS)
                pending += [_EditPlan(plan.skipped, plan.repeats | each) for each in found][::-1]

    def _trace(self, plan: _EditPlan, start: int, pending: list[_EditPlan]) -> int:
        """Gives the place of the first node that fails, and leaves other plans in `pending`."""
        for place in range(start, len(self._nodes)):
            index, node = self._nodes[place]
            read = {name: plan.repeats[name] for name in names_read(node) if name in plan.repeats}
            *before, node = repeating(read, self._first_input, self._taken).applied(node)
            if not self._passes(index, before):
                return place
            # Only which Reshape is right may show later.
            edits = list(self._editor.reshapes(node))
            choices = enumerate(edits or self._editor.others(node))
            for choice, edit in islice(choices, plan.skipped.get(place, 0), None):
                if self._passes(index, edit.applied(node)):
                    self.edits[_key(node)] = edit
                    if choice + 1 < len(edits):
                        pending.append(_EditPlan(plan.skipped | {place: choice + 1}, plan.repeats))
                    break
            else:
                return place
        return len(self._nodes)

    def _passes(self, index: int, nodes: list[onnx.NodeProto]) -> bool:
        values, rows = self._values, self._rows
        try:
            for node in nodes:
                self._replay.run(index, node)
                is_counted = any(rows.counts(values[name]) for name in names_read(node))
                for y in (values[name] for name in node.output if name):
                    if not isinstance(y, Tensor):
                        return False
                    # An Expand of the file's batch size to the number of rows leaves no node.
                    is_shape = y.value is not None and node.op_type != "Expand"
                    if rows[y] is None and is_counted and not is_shape:
                        return False
        except ValueError:
            return False
        return True

    def _repeats_for(
        self, node: onnx.NodeProto, plan: _EditPlan
    ) -> Iterator[dict[str, RepeatedAxis]]:
        """Sets of constants behind a node's inputs that may stand for one value in each row."""

        @cache
        def axes_of(name: str) -> list[int]:
            x = self._values[name]
            if name in self._declared or name not in self._taken or x.known_shape is None:
                return []
            axes = [axis for axis, length in enumerate(x.shape) if length == self._size]
            if self._size == 1 or not axes:
                return axes
            if (array := self._model.weights.get(name, x.value)) is not None:
                return _uniform_axes(array, self._size) if x.is_float or x.rank > 1 else []
            source = repeat.inputs[0].shape if (repeat := x.made_by("Expand", "Tile")) else x.shape
            return [a for a in axes if ((1,) * (x.rank - len(source)) + source)[a] == 1]

        def constant(names: list[str]) -> list[str]:
            found = (name for name in names if name not in plan.repeats)
            return [name for name in found if self._rows[self._values[name]] is None]

        def behind(name: str) -> list[str]:
            maker = self._makers.get(name) if self._size > 1 else None
            return constant(_sources(maker)) if maker and not axes_of(name) else []

        if opset_of(self._model.skeleton) < _EXPAND_OPSET:
            return
        names = in_order(constant(_sources(node)), behind)
        found = [
            (n, RepeatedAxis(self._values[n].rank, axis)) for n in names for axis in axes_of(n)
        ]
        alike = defaultdict(list)
        for each in found:
            alike[each[1].axis].append(each)
        yield from map(dict, chain(combinations(found, 1), alike.values(), combinations(found, 2)))


def _sources(node: onnx.NodeProto) -> list[str]:
    """The inputs whose values, and not only whose shapes, reach the node's outputs."""
    row = operator_of(node)
    if row.kind in Kind.SHAPE | Kind.GENERATOR:
        return []
    takes_one = row.kind in Kind.VIEW | Kind.SELECTION and row.indices is None
    return names_read(node)[: 1 if takes_one else None]
