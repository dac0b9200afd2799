"""Recognises the nodes that act on each position alone, and adds them again on packed tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ortdata._ir import Kind, Node, Tensor, carried_axes, same_gradient
from ortdata._passes.compaction.layouts import PositionLayout
from ortdata._passes.compaction.packing import listed_along, listed_first


class Positionwise(NamedTuple):
    # The tensors that it reads by position, each with its layout.
    operands: Sequence[tuple[Tensor, PositionLayout]]
    # Its outputs, packed, from those operands, packed.
    build: Callable[..., Sequence[Tensor]]


def positionwise(node: Node, output: Tensor, layout: PositionLayout) -> Positionwise | None:
    """None if the node mixes positions. `layout` is that of this one of its outputs."""
    if any(x is not None and x.known_shape is None for x in (*node.inputs, *node.outputs)):
        return None
    # Whatever reads such a dimension would have the dense tensor computed.
    if any(None in x.own_shape for x in node.outputs):
        return None
    if node.local is not None:
        operands, mixed, build = node.local
        maps = [_aligned(x, output, mixed) for x in operands]
        return _along_list(layout, operands, maps, lambda *given: [build(*given)])
    if (same := node.forward) is not None and same.shape == output.shape:
        if not node.inputs:
            return Positionwise([(same, layout)], lambda x: [x.detach()])
        if node.rule is same_gradient and node.inputs == [same]:
            return _view(same, layout, layout)
    if node.domain or node.expansion or node.operator.is_random or node.op == "Resize":
        return None
    x = node.inputs[0]
    if node.operator.kind is Kind.RESHAPE:
        return _view(x, layout.reshaped(x.shape), layout)
    if node.op == "Transpose":
        order = [0, *(axis + 1 for axis in node["perm"])]
        before = layout.transposed(np.argsort(node["perm"]).tolist())
        return Positionwise([(x, before)], lambda packed: [packed.transpose(*order)])
    carried = carried_axes(output)

    def again(*given: Tensor) -> list[Tensor]:
        if node.op == "Expand":
            return [given[0].expand(layout.features)]
        inputs = (dict(enumerate(node.inputs)) | dict(zip(carried, given, strict=True))).values()
        return node.graph.ops(node.op, len(node.outputs), *inputs, **node.attributes)

    return _along_list(layout, [node.inputs[at] for at in carried], [*carried.values()], again)


def _aligned(x: Tensor, y: Tensor, mixed: set[int]) -> dict[int, int]:
    pairs = ((axis, axis + y.rank - x.rank) for axis in range(x.rank))
    return {axis: to for axis, to in pairs if to not in mixed}


def _view(x: Tensor, before: PositionLayout | None, after: PositionLayout) -> Positionwise | None:
    if before is None:
        return None
    return Positionwise(
        [(x, before)], lambda packed: [packed.reshape([packed.shape[0], *after.features])]
    )


def _along_list(
    layout: PositionLayout,
    operands: Sequence[Tensor],
    maps: Sequence[dict[int, int]],
    build: Callable[..., Sequence[Tensor]],
) -> Positionwise | None:
    """`build` takes tensors of the operands' own ranks, with one axis for the list of positions.

    Each map goes from an operand's axes to those of the output that they are carried to.
    """
    axes = layout.position_axes
    reached = {to for each in maps for to in each.values()}
    if not axes or not layout.is_pure(axis := axes[-1]) or not reached.issuperset(axes):
        return None
    varying: dict[int, PositionLayout] = {}
    for at, (x, carried) in enumerate(zip(operands, maps, strict=True)):
        if (own := layout.of_operand(x.shape, carried)) is None:
            return None
        if own.positions != 1:
            varying[at] = own
    if not varying or any(axis not in maps[at].values() for at in varying):
        return None

    def on_packed(*packed: Tensor) -> list[Tensor]:
        given = list(operands)
        for at, x in zip(varying, packed, strict=True):
            (own_axis,) = (each for each, to in maps[at].items() if to == axis)
            given[at] = listed_along(x, own_axis)
        return [listed_first(y, axis) for y in build(*given)]

    return Positionwise([(operands[at], own) for at, own in varying.items()], on_packed)
