"""Operators that write updates into a copy of a tensor, by index."""

from ortdata._autodiff.rules.gathering import add_at, as_rows
from ortdata._autodiff.rules.table import Call, Gradients, lowering, rule
from ortdata._builder import Node, Tensor


@lowering("ScatterND")
def _scatter_nd(call: Call) -> list[Tensor]:
    # ScatterND's own kernel loses updates when threads meet at a repeated index.
    x, indices, updates = call.inputs
    rows, shape = as_rows(x, indices)
    updates = updates.reshape([rows.size, shape[1]])
    places = rows.reshape([rows.size, 1]).expand(updates.shape)
    written = x.reshape(shape).op("ScatterElements", places, updates, reduction=call["reduction"])
    return [written.reshape(x.shape)]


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
