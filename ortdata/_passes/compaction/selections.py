"""The nodes at which demand starts: those that let only some positions of an operand through."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ortdata._ir import Kind, Node, Tensor, carried_axes, owners, product
from ortdata._passes.compaction.layouts import PositionLayout
from ortdata._passes.compaction.needs import Masked, Need, Picked

IsEarly = Callable[[Tensor], bool]


class Selector(NamedTuple):
    operand: Tensor
    layout: PositionLayout
    need: Need
    # If only some positions of its output are needed: the operand's position that each one holds.
    numbers: Tensor | None = None


def selection(
    node: Node, is_early: IsEarly, among: tuple[PositionLayout, Need] | None
) -> Selector | None:
    """`among` is what is needed of the node's output, unless all is."""
    late = [x for x in node.inputs if x is not None and not is_early(x)]
    tensors = [x for x in (*node.inputs, node.output) if x is not None]
    if len(late) != 1 or node.domain or any(x.known_shape is None for x in tensors):
        return None
    (x,), first = late, node.inputs[0]
    # Masks are computed first, and so cannot wait for a dimension that the model gives.
    given_by = map(node.graph.tensor_named, owners(*x.shape, *node.output.shape))
    if not all(each.node is None or is_early(each) for each in given_by):
        return None
    with node.graph.within(None, order=0):
        if node.op == "Mul":
            factor = node.inputs[x is first]
            return None if _hides_little(factor) else _masked(x, ~factor.equals(0))
        if node.op == "Where" and x is not first:
            return _masked(x, first if x is node.inputs[1] else ~first)
        if node.op == "MatMul" and x is not first and x.rank == first.rank == 3:
            return _masked(x, abs(first).sum(1, keepdims=True).swap_last_axes() > 0)
        if node.operator.kind is Kind.SELECTION and x is first:
            return _picked(node, x, among)
    return None


def _hides_little(x: Tensor) -> bool:
    """Whether it is a constant with few zeros, such as a frozen scale for each feature."""
    return x.value is not None and int(np.count_nonzero(x.value)) > 0.9 * x.value.size


def _masked(x: Tensor, mask: Tensor) -> Selector | None:
    """The positions are the one or two axes along which the mask varies."""
    shape = (1,) * (x.rank - mask.rank) + mask.shape
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(shape) != x.rank or len(axes) not in (1, 2) or _hides_little(mask):
        return None
    if any(shape[axis] != x.shape[axis] for axis in axes):
        return None
    need = Need(mask.size, frozenset([Masked(mask.reshape([mask.size]))]))
    return Selector(x, PositionLayout.along(x.shape, axes), need)


def _picked(node: Node, x: Tensor, among: tuple[PositionLayout, Need] | None) -> Selector | None:
    """The same node, on the positions' numbers, shows which ones it takes."""
    rank = min(x.rank - 1, 2)
    if node.op == "GatherND":
        depth = node.inputs[1].shape[-1]
        axes = [node["batch_dims"] + depth - 1] if isinstance(depth, int) else None
    elif node.op in ("Gather", "Slice"):
        axes = [axis for axis in range(x.rank) if axis not in carried_axes(node.output)[0]]
    else:
        return None
    if not axes or max(axes) >= rank:
        return None
    size, features = product(x.shape[:rank]), x.shape[rank:]
    numbers = x.graph.arange(size).reshape([*x.shape[:rank], *[1] * len(features)])
    picked = numbers.op(node.op, *node.inputs[1:], **node.attributes)
    shape = node.output.shape[: node.output.rank - len(features)]
    picked = picked.assuming([*shape, *[1] * len(features)]).reshape([product(shape)])
    layout = PositionLayout.along(x.shape, range(rank))
    if among and among[0] == PositionLayout.along(node.output.shape, range(len(shape))):
        return Selector(x, layout, Need(size, frozenset([Picked(picked, among[1])])), picked)
    return Selector(x, layout, Need(size, frozenset([Picked(picked, None)])))
