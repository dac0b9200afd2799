"""Operators that pick elements by index. Where an index repeats, its gradients add up."""

from collections.abc import Sequence

import numpy as np

from ortdata._autodiff.rules.table import Gradients, rule
from ortdata._ir import Dim, Node, ShapeError, Tensor, product

_LARGE = 2**16


def ungather(grad: Tensor, indices: Tensor, axis: int, shape: Sequence[Dim]) -> Tensor:
    """The gradient of `Gather(x, indices, axis)` for an x of this shape."""
    graph, length = grad.graph, shape[axis]
    before, after = product([*shape[:axis]]), product([*shape[axis + 1 :]])
    chosen = from_start(indices, length).reshape([1, indices.size, 1])
    rows = graph.arange(before).reshape([before, 1, 1]) * length + chosen
    # The kernel walks along the axis, which is twice as fast where that is the only one.
    places = (rows * after + graph.arange(after)).reshape([grad.size])
    added = add_at([product([*shape])], places, grad.reshape([grad.size]), 0).reshape(shape)
    return graph.composite("GatherGradient", [grad, indices], {"axis": axis}, [added], _regather)[0]


def _regather(node: Node, grad: Tensor) -> Gradients:
    """Scattering operators use `ungather` in their forward pass."""
    picked, indices = node.inputs
    return (grad.op("Gather", indices, axis=node["axis"]).reshape(picked.shape),)


def add_at(shape: Sequence[Dim], indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Zeros, with each update added at its index along the axis."""
    # ScatterElements adds in order on any number of threads. ScatterND's threads race.
    zeros = fresh_zeros(shape, updates.dtype, indices)
    return zeros.op("ScatterElements", indices, updates, axis=axis, reduction="add")


def fresh_zeros(shape: Sequence[Dim], dtype: np.dtype, indices: Tensor) -> Tensor:
    """Zeros made as the graph runs. Constant ones stay in each session, and are copied to write."""
    size = product([*shape])
    if not isinstance(size, int) or size < _LARGE:
        return indices.graph.full(shape, 0, dtype)
    first = indices.reshape([indices.size]).slice(0, 0, 1)
    return (first.cast(np.float32).sum() * 0).cast(dtype).expand(shape)


def padded(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    return x.op("Pad", [before, after], None, [axis])


def from_start(indices: Tensor, length: Dim) -> Tensor:
    """The same places, without negative indices."""
    return indices.cast(np.int64).op("Mod", length)


@rule("Gather")
def _gather(node: Node, grad: Tensor) -> Gradients:
    x, indices = node.inputs
    axis, index = node["axis"] % x.rank, indices.scalar
    if index is None:
        return (ungather(grad, indices, axis, x.shape),)
    one = grad.reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
    before = index if index >= 0 else x.shape[axis] + index
    after = -1 - index if index < 0 else x.shape[axis] - (index + 1)
    return (padded(one, axis, before, after),)


@rule("GatherElements")
def _gather_elements(node: Node, grad: Tensor) -> Gradients:
    x, indices = node.inputs
    return (add_at(x.shape, indices, grad, node["axis"]),)


@rule("TopK")
def _top_k(node: Node, grad: Tensor, _: None) -> Gradients:
    return (add_at(node.inputs[0].shape, node.outputs[1], grad, node["axis"]),)


@rule("GatherND")
def _gather_nd(node: Node, grad: Tensor) -> Gradients:
    x, indices = node.inputs
    rows, shape = as_rows(x, indices, node["batch_dims"])
    return (ungather(grad, rows, 0, shape).reshape(x.shape),)


@rule("Compress")
def _compress(node: Node, grad: Tensor) -> Gradients:
    x, condition = node.inputs
    axis, shape = (0, (x.size,)) if node["axis"] is None else (node["axis"] % x.rank, x.shape)
    return (ungather(grad, condition.op("NonZero"), axis, shape).reshape(x.shape),)


@rule("Unique")
def _unique(node: Node, grad: Tensor, *_: None) -> Gradients:
    """Of equal elements, the first gets the gradient."""
    x = node.inputs[0]
    axis, shape = (0, (x.size,)) if node["axis"] is None else (node["axis"] % x.rank, x.shape)
    firsts = x.graph.ops("Unique", 2, x, **node.attributes)[1]
    return (ungather(grad, firsts, axis, shape).reshape(x.shape),)


def as_rows(x: Tensor, indices: Tensor, batch_axes: int = 0) -> tuple[Tensor, list[Dim]]:
    """The rows that tuples of indices name, and the shape of the matrix that x then is.

    A tuple with an index out of range names the row after the last, which no operator accepts.
    """
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise ShapeError("The last axis of the indices of GatherND and ScatterND must be fixed.")
    batch, indexed = x.shape[:batch_axes], x.shape[batch_axes : batch_axes + depth]
    ones = [1] * (indices.rank - batch_axes)
    rows = x.graph.arange(product(batch)).reshape([*batch, *ones])
    count, fits = product(batch + indexed), x.graph.constant(True)
    for length, column in zip(indexed, indices.split(-1, [1] * depth), strict=True):
        column = (column < 0).where(column + length, column)
        rows, fits = rows * length + column, fits & (column >= 0) & (column < length)
    rows = fits.where(rows, x.graph.constant(count, np.int64))
    return rows, [count, product(x.shape[batch_axes + depth :])]
