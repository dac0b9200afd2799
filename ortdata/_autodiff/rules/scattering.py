"""Operators that write updates into a copy of a tensor, by index."""

import numpy as np

from ortdata._autodiff.rules.gathering import add_at, as_rows
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._ir import Node, Tensor


@lowering("ScatterND")
def _scatter_nd(call: Call) -> list[Tensor]:
    # ScatterND's own kernel loses updates when threads meet at a repeated index.
    x, indices, updates = call.inputs
    rows, shape = as_rows(x, indices)
    updates = updates.reshape([rows.size, shape[1]])
    places = rows.reshape([rows.size, 1]).expand(updates.shape)
    return [_scattered(x.reshape(shape), places, updates, 0, call["reduction"]).reshape(x.shape)]


@lowering("ScatterElements")
def _lower_scatter_elements(call: Call) -> list[Tensor]:
    x, indices, updates = call.inputs
    return [_scattered(x, indices, updates, call["axis"], call["reduction"])]


def _scattered(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    if reduction != "mean":
        return x.op("ScatterElements", indices, updates, axis=axis, reduction=reduction)
    total = _scattered(x, indices, updates, axis, "add")
    # x's own element counts as one of the terms.
    counts = add_at(x.shape, indices, x.graph.full(updates.shape, 1, x.dtype), axis) + 1
    return (total if x.is_float else total - total.op("Mod", counts)) / counts


@lowering("TensorScatter")
def _tensor_scatter(call: Call) -> list[Tensor]:
    (cache, update), starts = call.inputs[:2], call.input(2)
    axis = call["axis"] % cache.rank
    places = call.graph.arange(update.shape[axis]).reshape([-1] + [1] * (cache.rank - axis - 1))
    if starts is not None:
        places = places + starts.cast(np.int64).reshape([-1] + [1] * (cache.rank - 1))
    if call["mode"] == "circular":
        places = places.op("Mod", cache.shape[axis])
    return [_scattered(cache, places.expand(update.shape), update, axis, "none")]


@rule("ScatterElements")
def _scatter_elements(node: Node, grad: Tensor) -> Gradients:
    x, indices, updates = node.inputs

    def at_updates(whole: Tensor) -> Tensor:
        return whole.op("GatherElements", indices, axis=node["axis"]).assuming(updates.shape)

    def written(whole: Tensor, values: Tensor) -> Tensor:
        return whole.op("ScatterElements", indices, values, **node.attributes)

    def total(own: Tensor, values: Tensor) -> Tensor:
        return own + add_at(x.shape, indices, values, node["axis"])

    if node["reduction"] == "add":
        return grad, None, at_updates(grad)
    if node["reduction"] == "none":
        return written(grad, x.graph.full(updates.shape, 0, x.dtype)), None, at_updates(grad)
    if node["reduction"] == "mul":
        # Each factor's gradient is the product of the others, which a zero among them makes zero.
        own_zero, new_zero = (each.equals(0).cast(x.dtype) for each in (x, updates))
        zeros, whole = total(own_zero, new_zero), grad * written(x + own_zero, updates + new_zero)
        by_update = (at_updates(whole) / (updates + new_zero)).masked(
            at_updates(zeros).equals(new_zero)
        )
        return (whole / (x + own_zero)).masked(zeros.equals(own_zero)), None, by_update
    # The values that tie for the largest, or the smallest, share the gradient.
    own_won = x.equals(node.output).cast(x.dtype)
    new_won = updates.equals(at_updates(node.output)).cast(x.dtype)
    share = grad / total(own_won, new_won)
    return share * own_won, None, at_updates(share) * new_won
