"""Frees a batch size that is fixed in the file, where that is provably the same model.

The model is traced with a dynamic number of rows. Where an exporter wrote the batch size into a
shape, the shape is replaced, and what it repeated for each row is repeated as the model runs. The
file is changed only if every node then keeps the rows apart.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import accumulate, chain, combinations, islice
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortdata._autodiff import Mode
from ortdata._ir import (
    Dim,
    Kind,
    RowAnalysis,
    Size,
    Tensor,
    in_order,
    is_static,
    listed,
    operator_of,
    places_in,
    product,
)
from ortdata._onnx.importer.edits import Edit, renamed
from ortdata._onnx.model import (
    Model,
    attribute,
    copy_of,
    drop_unread,
    input_at,
    names_defined,
    names_read,
    names_used,
    opset_of,
    replace_all,
    standard_op,
    unused_name,
    walk_back,
)
from ortdata._onnx.parameters import is_filled, torch_inputs, torch_origins
from ortdata._onnx.tracing import Replay, graph_inputs, needed_nodes

# How many plans may fail to get further than the best so far.
_MAX_RETRIES = 128
# How many sets of constants are repeated to get past one node.
_MAX_REPEATS = 24
# The first opset with Expand.
_EXPAND_OPSET = 8
_NAMED_AS_REPEATED = re.compile(r"(broadcast_to|expand|expand_as|repeat|tile)(_\d+)?")
_ARITHMETIC: dict[str, Any] = {"Add": operator.add, "Div": operator.floordiv, "Max": max}

Reimport = Callable[[onnx.ModelProto, dict[str, np.ndarray]], Model]


class _Repeat(NamedTuple):
    """A value that is the same all along this axis, and is repeated there for each row."""

    rank: int
    axis: int


class _Plan(NamedTuple):
    # By a node's place, how many of its possible edits are passed over.
    skipped: dict[int, int]
    repeats: dict[str, _Repeat]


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
        if _NAMED_AS_REPEATED.fullmatch(name) or (weight.ndim > 2 and not is_filled(weight)):
            for axis in _uniform_axes(weight, size)[:1]:
                repeats[name] = _Repeat(weight.ndim, axis)
    return reimport(*_edited(model, {}, repeats, None)) if repeats else model


def _edited(
    model: Model, edits: Mapping[str, Edit], repeats: Mapping[str, _Repeat], rows_of: str | None
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    skeleton, weights = copy_of(model.skeleton), dict(model.weights)
    graph = skeleton.graph
    taken, read_before, nodes = names_defined(graph), names_used(graph), []
    new_names: dict[str, str] = {}
    for node in graph.node:
        read = repeats.keys() & names_read(node)
        for name in sorted(read.difference(new_names)):
            length = 1 if name in weights and rows_of else model.fixed_rows or 1
            made, new_names[name] = Edit(name, taken).repeat(name, *repeats[name], length, rows_of)
            nodes += made
        parts = edits[_key(node)].applied(node) if _key(node) in edits else [node]
        nodes += (renamed(part, {name: new_names[name] for name in read}) for part in parts)
    # The runtime also runs nodes that no output needs, and the search has not seen those.
    needed = walk_back(nodes, [port.name for port in graph.output], names_read)[0]
    replace_all(graph.node, [node for _, node in needed])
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
        self._makers = {name: node for _, node in self._nodes for name in node.output}
        self._first_reader = {
            name: place
            for place, (_, node) in reversed(list(enumerate(self._nodes)))
            for name in names_read(node)
        }
        declared = torch_inputs(model.skeleton.graph).values()
        # A parameter that the file declares has its own shape, whatever its values.
        self._declared = {x.name for x in declared if x.name in given and size > 1}
        # By the first output of each node.
        self.edits: dict[str, Edit] = {}

    def find(self) -> _Plan | None:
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

    def _plans(self) -> Iterator[_Plan]:
        """Those under which every node passes. Each is given while its trace stands."""
        pending, last, stop = [_Plan({}, {})], _Plan({}, {}), 0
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
                pending += [_Plan(plan.skipped, plan.repeats | each) for each in found][::-1]

    def _trace(self, plan: _Plan, start: int, pending: list[_Plan]) -> int:
        """Gives the place of the first node that fails, and leaves other plans in `pending`."""
        for place in range(start, len(self._nodes)):
            index, node = self._nodes[place]
            before, new_names = [], {}
            for name in plan.repeats.keys() & names_read(node):
                rows_of, edit = next(iter(self._model.inputs)), Edit(name, self._taken)
                made, new_names[name] = edit.repeat(name, *plan.repeats[name], self._size, rows_of)
                before += made
            if not self._passes(index, before):
                return place
            node = renamed(node, new_names)
            edits = list(self._reshapes(node) if standard_op(node) == "Reshape" else ())
            choices = enumerate(edits or self._edits(node))
            for choice, edit in islice(choices, plan.skipped.get(place, 0), None):
                if self._passes(index, edit.applied(node)):
                    self.edits[_key(node)] = edit
                    if choice + 1 < len(edits):
                        pending.append(_Plan(plan.skipped | {place: choice + 1}, plan.repeats))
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

    def _edits(self, node: onnx.NodeProto) -> Iterator[Edit]:
        """The node as it is, and then with the file's batch size for the number of rows."""
        yield self._new_edit(node)
        given = {name: self._values[name] for name in node.input if name}
        fixed = {name: self._fixed(x) for name, x in given.items() if self._rows.counts(x)}
        if standard_op(node) in ("Slice", "Split") and (edit := self._picks(node)):
            yield edit
        if fixed and all(map(is_static, fixed.values())):
            edit = self._new_edit(node)
            for name, dims in fixed.items():
                edit.fix(name, np.array(dims, given[name].dtype).reshape(given[name].shape))
            yield edit

    def _reshapes(self, node: onnx.NodeProto) -> Iterator[Edit]:
        """Targets with the number of rows, which are the node's at the file's batch size."""
        x, target = (self._values[name] for name in node.input)
        rows, wanted, count = self._rows[x], listed(target), self._rows.count
        if not rows or wanted is None or self._rows.counts(target):
            return
        if 0 in wanted and attribute(node, "allowzero"):
            return
        before = [self._at_size(dim) for dim in x.shape]
        dims: list[Dim] = [n or before[axis] for axis, n in enumerate(wanted)]
        if -1 in dims:
            dims[dims.index(-1)] = product(before) // product([n for n in dims if n != -1])
        for axis, _ in places_in(tuple(dims), self._size, rows.place.stride(x.shape)):
            free = [*dims[:axis], dims[axis] // self._size * count, *dims[axis + 1 :]]
            # 0 copies a length, and -1 stands for one more.
            shape = [
                (0 if x.shape[at : at + 1] == (dim,) else -1) if isinstance(dim, Size) else dim
                for at, dim in enumerate(free)
            ]
            if shape.count(-1) <= 1:
                edit = self._new_edit(node)
                edit.reshape(node.input[0], shape, node.output[0])
                yield edit

    def _picks(self, node: onnx.NodeProto) -> Edit | None:
        """A Slice or a Split that takes whole batches out of several that were concatenated."""
        x, *given = (self._values[input_at(node, index)] for index in range(5))
        if not (rows := self._rows[x]) or any(g is not None and g.value is None for g in given):
            return None
        shape: Any = [self._at_size(dim) for dim in x.shape]
        settings: Any = [None if each is None else self._fixed(each) for each in given]
        axis = rows.place.axis
        block: Any = rows.place.inner * self._size
        if not is_static([block, *shape[axis:], *chain(*filter(None, settings))]):
            return None
        if node.op_type == "Split":
            along: Any = [attribute(node, "axis")]
            parts = len(node.output)
            ends = list(accumulate(settings[0] or [-(-shape[axis] // parts)] * parts))
            bounds = list(zip([0, *ends], ends, strict=False))
        else:
            starts, stops, along, steps = settings
            along, bounds = along or range(len(starts)), [(starts[0], stops[0])]
            if steps not in (None, [1]):
                return None
        cuts = [slice(*each).indices(shape[axis])[:2] for each in bounds]
        if [each % x.rank for each in along] != [axis] or any(n % block for n in chain(*cuts)):
            return None
        edit, shape[axis] = self._new_edit(node), shape[axis] // block
        for name, (start, stop) in zip(node.output, cuts, strict=True):
            edit.pick(node.input[0], shape, axis, range(start // block, stop // block), name)
        return edit

    def _repeats_for(self, node: onnx.NodeProto, plan: _Plan) -> Iterator[dict[str, _Repeat]]:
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
        found = [(n, _Repeat(self._values[n].rank, axis)) for n in names for axis in axes_of(n)]
        alike = defaultdict(list)
        for each in found:
            alike[each[1].axis].append(each)
        yield from map(dict, chain(combinations(found, 1), alike.values(), combinations(found, 2)))

    def _new_edit(self, node: onnx.NodeProto) -> Edit:
        return Edit(f"{_key(node)}.rows", self._taken)

    def _fixed(self, shape: Tensor) -> list[Any]:
        return [self._at_size(dim) for dim in listed(shape)]

    def _at_size(self, dim: Dim) -> Dim:
        """A length as it is at the file's batch size."""
        if isinstance(dim, int):
            return dim
        factors = [
            _ARITHMETIC[each.op](*map(self._at_size, each.operands))
            if each.op in _ARITHMETIC and self._rows.varies(Size(1, (each,)))
            else self._size
            if (each,) == self._rows.count.unknowns
            else Size(1, (each,))
            for each in dim.unknowns
        ]
        return product([dim.factor, *factors])


def _sources(node: onnx.NodeProto) -> list[str]:
    """The inputs whose values, and not only whose shapes, reach the node's outputs."""
    row = operator_of(node)
    if row.kind in Kind.SHAPE | Kind.GENERATOR:
        return []
    takes_one = row.kind in Kind.VIEW | Kind.SELECTION and row.indices is None
    return names_read(node)[: 1 if takes_one else None]
