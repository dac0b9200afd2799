"""Picking by index, and its gradient."""

import numpy as np

from ortdata._autodiff import as_rows
from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.expressions import Chain, Expression
from ortdata._backends.native.table import ALL_TYPES, FLOATS, INTEGERS, decomposition, kernel
from ortdata._ir import Node, Tensor


def as_indices(assembler: Assembler, x: Strided) -> Strided:
    """A contiguous vector of int64."""
    if x.dtype != np.int64:
        wide = assembler.empty(np.int64, x.shape)
        assembler.call("chain", *Chain(wide.dtype, [(Expression(x), wide)]).arguments())
        x = wide
    return assembler.flatten(x)


@kernel("Gather", "Lookup", types=ALL_TYPES)
def _gather(assembler: Assembler, node: Node, x: Strided, indices: Strided) -> list[Strided]:
    axis, index = node["axis"] % x.rank, node.inputs[1].scalar
    if index is not None and isinstance(length := x.shape[axis], int) and -length <= index < length:
        return [assembler.reshape(x.sliced(axis, index % length, 1), node.output.shape)]
    table = assembler.flatten(x, axis, axis + 1)
    picked = assembler.empty(x.dtype, [table.shape[0], indices.size, table.shape[2]])
    assembler.call("gather", table, as_indices(assembler, indices), picked)
    return [assembler.reshape(picked, node.output.shape)]


@decomposition("GatherND")
def _gather_nd(node: Node) -> list[Tensor] | None:
    x, indices = node.inputs
    if not isinstance(indices.shape[-1], int):
        return None
    rows, shape = as_rows(x, indices, node["batch_dims"])
    return [x.reshape(shape).op("Gather", rows).reshape(node.output.shape)]


@kernel(
    "ScatterElements",
    types=FLOATS | INTEGERS,
    when=lambda node: node["reduction"] in ("none", "add"),
)
def _scatter(
    assembler: Assembler, node: Node, x: Strided, indices: Strided, updates: Strided
) -> list[Strided]:
    out, updates = assembler.copy(x), assembler.dense(assembler.assume(updates, indices.shape))
    settings = [node["axis"] % x.rank, node["reduction"] == "add"]
    assembler.call("scatter", out, as_indices(assembler, indices), updates, *settings)
    return [out]


@kernel("GatherGradient", "SparseRows")
def _ungather(assembler: Assembler, node: Node, grad: Strided, indices: Strided) -> list[Strided]:
    result = assembler.empty(grad.dtype, node.output.shape)
    if node["is_unwritten"]:
        return [result]
    table = assembler.flatten(result, node["axis"], node["axis"] + 1)
    picked = assembler.reshape(
        assembler.dense(grad), [table.shape[0], indices.size, table.shape[2]]
    )
    assembler.call("gather_gradient", table, as_indices(assembler, indices), picked)
    return [result]


@kernel("RowSums")
def _row_sums(assembler: Assembler, node: Node, grad: Strided, indices: Strided) -> list[Strided]:
    sums, rows = (assembler.empty(x.dtype, x.shape) for x in node.outputs)
    picked = assembler.reshape(assembler.dense(grad), [indices.size, sums.shape[1]])
    assembler.call("row_sums", picked, as_indices(assembler, indices), node["length"], sums, rows)
    return [sums, rows]
