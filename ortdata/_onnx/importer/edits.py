"""The edits that take a batch size out of a node, in operators that all opsets from 8 on share."""

import operator
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortdata._ir import Dim, RowAnalysis, Size, is_static, listed, places_in, product
from ortdata._onnx.model import (
    NodeWriter,
    attribute,
    copy_of,
    input_at,
    rename_values,
    standard_op,
    unused_name,
)

_ARITHMETIC: dict[str, Any] = {"Add": operator.add, "Div": operator.floordiv, "Max": max}


class BatchEdit(NamedTuple):
    """Nodes to put before a node, which then reads other values, or else in its place."""

    nodes: Sequence[onnx.NodeProto] = ()
    new_names: Mapping[str, str] | None = {}

    def applied(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if self.new_names is None:
            last = copy_of(self.nodes[-1])
            last.MergeFrom(onnx.NodeProto(name=node.name, metadata_props=node.metadata_props))
            return [*self.nodes[:-1], last]
        if names := self.new_names:
            rename_values(node := copy_of(node), lambda name: names.get(name, name))
        return [*self.nodes, node]


class RepeatedAxis(NamedTuple):
    """An axis along which a value is the same, and which stands for the rows."""

    rank: int
    axis: int


def repeating(
    repeats: Mapping[str, RepeatedAxis], rows: str | int, taken: Container[str]
) -> BatchEdit:
    """Repeats each value's first slice so many times, or once for each row of that input."""
    nodes, new_names = [], {}
    for name, (rank, axis) in sorted(repeats.items()):
        new = NodeWriter(f"{name}.", taken)
        one = new.add("Gather", name, new.constant([0]), axis=axis)
        if isinstance(rows, str):
            shape = new.add("Gather", new.add("Shape", rows), new.constant([0]))
        else:
            shape = new.constant([rows])
        if later := rank - axis - 1:
            shape = new.add("Concat", shape, new.constant([1] * later), axis=0)
        new_names[name] = new.add("Expand", one, shape, output=unused_name(f"{name}.rows", taken))
        nodes += new.nodes
    return BatchEdit(nodes, new_names)


class BatchEditor:
    """Proposes edits, each of which leaves a node as it is at the file's batch size."""

    def __init__(
        self, values: Mapping[str, Any], rows: RowAnalysis, size: int, taken: Container[str]
    ) -> None:
        self._values, self._rows, self._size, self._taken = values, rows, size, taken

    def reshapes(self, node: onnx.NodeProto) -> Iterator[BatchEdit]:
        """For a Reshape, a target with the number of rows in each place where they may lie."""
        if standard_op(node) != "Reshape":
            return
        x, target = (self._values[name] for name in node.input)
        rows, wanted = self._rows[x], listed(target)
        if not rows or wanted is None or self._rows.counts(target):
            return
        before = self._at_size(x.shape)
        dims = [
            n or (0 if attribute(node, "allowzero") else before[at]) for at, n in enumerate(wanted)
        ]
        if -1 in dims:
            dims[dims.index(-1)] = product(before) // product([n for n in dims if n != -1])
        for axis, _ in places_in(tuple(dims), self._size, rows.place.stride(x.shape)):
            free = [*dims[:axis], dims[axis] // self._size * self._rows.count, *dims[axis + 1 :]]
            # 0 copies a length, and -1 stands for one more.
            shape = [
                (0 if x.shape[at : at + 1] == (dim,) else -1) if isinstance(dim, Size) else dim
                for at, dim in enumerate(free)
            ]
            if shape.count(-1) <= 1 and 0 not in dims:
                new = self._writer(node)
                new.add("Reshape", node.input[0], new.constant(shape), output=node.output[0])
                yield BatchEdit(new.nodes, None)

    def others(self, node: onnx.NodeProto) -> Iterator[BatchEdit]:
        """No edit; a cut between whole batches; the file's batch size for the number of rows."""
        yield BatchEdit()
        if standard_op(node) in ("Slice", "Split") and (edit := self._whole_batches(node)):
            yield edit
        counts = {name: x for name in node.input if self._rows.counts(x := self._values[name])}
        fixed = {name: self._at_size(listed(x)) for name, x in counts.items()}
        if fixed and all(map(is_static, fixed.values())):
            new = self._writer(node)
            names = {
                name: new.constant(np.reshape(fixed[name], x.shape), x.dtype)
                for name, x in counts.items()
            }
            yield BatchEdit(new.nodes, names)

    def _whole_batches(self, node: onnx.NodeProto) -> BatchEdit | None:
        """For a Slice or a Split that takes apart batches that were concatenated."""
        x, *given = (self._values[input_at(node, index)] for index in range(5))
        if not (rows := self._rows[x]) or any(g is not None and g.value is None for g in given):
            return None
        axis, shape = rows.place.axis, self._at_size(x.shape)
        starts, stops, axes, steps = (self._at_size(listed(each) or []) for each in given)
        block = product([rows.place.inner, self._size])
        length, *after = shape[axis:]
        if not isinstance(block, int) or not is_static([length, *after, *starts, *stops]):
            return None
        if node.op_type == "Split":
            parts = len(node.output)
            stops = list(accumulate(starts or [-(-length // parts)] * parts))
            starts, axes = [0, *stops[:-1]], [attribute(node, "axis")]
        cuts = [slice(*each).indices(length)[:2] for each in zip(starts, stops, strict=True)]
        is_along_rows = [each % x.rank for each in axes or range(len(starts))] == [axis]
        if not is_along_rows or steps not in ([], [1]) or any(n % block for n in chain(*cuts)):
            return None
        new, before = self._writer(node), [0] * axis
        split = new.constant([*before, length // block, -1, *after])
        apart = new.add("Reshape", node.input[0], split)
        for name, (start, stop) in zip(node.output, cuts, strict=True):
            batches = new.constant(range(start // block, stop // block))
            picked = new.add("Gather", apart, batches, axis=axis)
            new.add("Reshape", picked, new.constant([*before, -1, *after]), output=name)
        return BatchEdit(new.nodes, None)

    def _writer(self, node: onnx.NodeProto) -> NodeWriter:
        return NodeWriter(f"{node.output[0]}.batch.", self._taken)

    def _at_size(self, dims: Sequence[Dim]) -> list[Any]:
        """Lengths as they are at the file's batch size."""

        def factor(part: Size) -> Dim:
            ((op, operands),) = part.unknowns
            if op in _ARITHMETIC and self._rows.varies(part):
                return _ARITHMETIC[op](*self._at_size(operands))
            return self._size if part == self._rows.count else part

        return [
            product([dim.factor, *(factor(Size(1, (each,))) for each in dim.unknowns)])
            if isinstance(dim, Size)
            else dim
            for dim in dims
        ]
