"""Operators that move elements. Most give a view, and move nothing."""

from functools import partial
from itertools import accumulate

import numpy as np

from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Strided
from ortdata._backends.native.table import ALL_TYPES, decomposition, kernel
from ortdata._ir import Node, Tensor, is_static, listed, product, slice_bounds

moving = partial(kernel, types=ALL_TYPES)


def _has_known_settings(node: Node) -> bool:
    return all(x is None or x.value is not None for x in node.inputs[1:])


@moving("Reshape", "Squeeze", "Unsqueeze", "Identity", reads=1, when=_has_known_settings)
def _reshape(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    return [assembler.reshape(x, node.output.shape)]


@moving("Expand", reads=1, when=_has_known_settings)
def _expand(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    for wanted, made in zip(listed(node.inputs[1])[::-1], node.output.shape[::-1], strict=False):
        assembler.require_broadcast(wanted, made)
    return [assembler.broadcast(x, node.output.shape)]


@moving("Tile", reads=1, when=_has_known_settings)
def _tile(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    for axis, count in enumerate(listed(node.inputs[1])):
        if count != 1:
            repeated = assembler.empty(
                x.dtype, [product(x.shape[:axis]), count, product(x.shape[axis:])]
            )
            once = assembler.flatten(x, axis, axis)
            assembler.copy(assembler.broadcast(once, repeated.shape), repeated)
            x = assembler.reshape(
                repeated, [*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]]
            )
    return [x]


@decomposition("Trilu")
def _triangle(node: Node) -> list[Tensor]:
    x, graph, diagonal = node.inputs[0], node.graph, node.input(1)
    rows, columns = map(graph.arange, x.shape[-2:])
    above = columns - rows.unsqueeze(1) - (0 if diagonal is None else diagonal.reshape([]))
    is_kept = above >= 0 if node["upper"] else above <= 0
    return [is_kept & x if x.dtype == bool else is_kept.where(x, graph.constant(0, x.dtype))]


@moving("Transpose", when=lambda node: node["perm"])
def _transpose(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    return [x.transposed(node["perm"])]


def _axes(node: Node, count: int) -> list[int]:
    axes = range(count) if node.input(3) is None else listed(node.inputs[3])
    return [axis % node.inputs[0].rank for axis in axes]


def _is_fixed_slice(node: Node) -> bool:
    if not all(x is None or x.is_constant for x in node.inputs[1:]):
        return False
    axes = _axes(node, node.inputs[1].size)
    return is_static([x.shape[axis] for x in (node.inputs[0], node.output) for axis in axes])


@moving("Slice", reads=1, when=lambda node: _is_fixed_slice(node) or slice_bounds(node))
def _slice(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    if bounds := slice_bounds(node):
        for axis, (start, count) in bounds.items():
            x = x.sliced(axis, start, count)
        return [x]
    starts = listed(node.inputs[1])
    steps = listed(node.input(4)) or [1] * len(starts)
    for axis, start, step in zip(_axes(node, len(starts)), starts, steps, strict=True):
        length, count = node.inputs[0].shape[axis], node.output.shape[axis]
        start = min(max(start + length if start < 0 else start, 0), length - (step < 0))
        x = x.sliced(axis, start, count, step if count != 1 and count != 0 else 1)
    return [x]


def _parts(assembler: Assembler, whole: Strided, axis: int, tensors: list[Tensor]) -> list[Strided]:
    lengths = [x.shape[axis] for x in tensors]
    *starts, end = accumulate(lengths, initial=0)
    assembler.require_equal(end, whole.shape[axis])
    return [whole.sliced(axis, start, n) for start, n in zip(starts, lengths, strict=True)]


@moving("Split", reads=1, when=_has_known_settings)
def _split(assembler: Assembler, node: Node, x: Strided) -> list[Strided]:
    return _parts(assembler, x, node["axis"], node.outputs)


@moving("Concat")
def _concat(assembler: Assembler, node: Node, *inputs: Strided) -> list[Strided]:
    # A Pad's filler is broadcast, and has no layout to keep.
    order = next((x for x in inputs if any(x.strides)), inputs[0]).memory_order()
    whole = assembler.empty(node.output.dtype, node.output.shape, order)
    for x, part in zip(inputs, _parts(assembler, whole, node["axis"], node.inputs), strict=True):
        assembler.copy(assembler.assume(x, part.shape), part)
    return [whole]


@decomposition("Pad")
def _pad(node: Node) -> list[Tensor] | None:
    x, value = node.inputs[0], node.input(2)
    pads, at_least = listed(node.inputs[1]), x.graph.guards.at_least
    if (
        node["mode"] != "constant"
        or pads is None
        or not all(y.is_constant for y in node.inputs[3:])
    ):
        return None
    axes = _axes(node, len(pads) // 2)
    padded = [each for each in zip(axes, pads, pads[len(axes) :], strict=False) if any(each[1:])]
    filler = x.graph.constant(0, x.dtype) if value is None else value.reshape([])
    for axis, before, after in padded:
        if not (at_least(before, 0) and at_least(after, 0)):
            if not is_static([before, after, x.shape[axis]]):
                return None
            if min(before + after, before, after) + x.shape[axis] <= 0:
                return None
            x = x.slice(axis, max(-before, 0), x.shape[axis] + min(after, 0))
        sides = [
            filler.expand([*x.shape[:axis], n, *x.shape[axis + 1 :]])
            if at_least(n, 0) and n
            else None
            for n in (before, after)
        ]
        x = x.graph.concat([part for part in (sides[0], x, sides[1]) if part is not None], axis)
    return [x]


def _counts_from_zero(node: Node) -> bool:
    start, stop, step = node.inputs
    return start.scalar == 0 and step.scalar == 1 and stop.value is not None


@kernel("Range", reads=0, when=_counts_from_zero, types=frozenset([np.dtype(np.int64)]))
def _range(assembler: Assembler, node: Node) -> list[Strided]:
    out = assembler.empty(np.int64, node.output.shape)
    assembler.call("integers", out, True)
    return [out]
