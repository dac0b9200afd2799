"""Swaps nodes of a finished graph for ones that the runtime's CPU provider runs faster.

Its element-wise kernels are built for the oldest processors, and Gemm for the one at hand. So
Gemm also wins at plain sums. On CUDA it does not, and would round its inputs to TF32.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ortdata._ir import Node, ReadOnce, Tensor, is_static, listed, reads, rewritten

# Up to here a node's fixed cost outweighs the memory that it moves.
_SMALL = 16_384
_COLUMNS_IN_A_PANEL = 128


def tuned_for_cpu(nodes: Sequence[Node], outputs: Sequence[Tensor]) -> list[Node]:
    return rewritten(nodes, outputs, _swapped)


def _swapped(node: Node, read_once: ReadOnce) -> Node | None:
    swap, shape = _SWAPS.get(node.op), node.output.known_shape
    if swap and node.output.dtype == np.float32 and shape is not None and is_static(shape):
        return swap(node, read_once)
    return None


def _scaled_sum(node: Node, read_once: ReadOnce) -> Node | None:
    """`y + x * scale` on row vectors, which is most of an optimizer, as one product."""
    shape, (a, b) = node.output.shape, reads(node)
    if len(shape) != 2 or shape[0] != 1 or not a.known_shape == b.known_shape == shape:
        return None
    for y, scaled in [(a, b), (b, a)][: 1 if node.op == "Sub" else 2]:
        x, scale = reads(product) if (product := read_once(scaled, "Mul")) else (None, None)
        if scale is not None and scale.known_shape == ():
            # The sign is not an `alpha`, since only an alpha of 1 gets the kernel for one row.
            factor = _as_matrix(scale, -1 if node.op == "Sub" else 1)
            return replace(node, op="Gemm", inputs=[factor, x, y])
    return None


def _as_matrix(scalar: Tensor, sign: int) -> Tensor:
    if scalar.is_constant:
        return (scalar * sign).reshape([1, 1])
    signs = scalar.graph.constant([[sign]], scalar.dtype)
    return scalar.graph.add_node("Mul", [scalar, signs], {})[0]


def _step_function(node: Node, read_once: ReadOnce) -> Node | None:
    """`x > 0` as floats in one node. The slope is so steep that only a denormal lies on it."""
    comparison = read_once(reads(node)[0], "Greater")
    if comparison is None or cast(int, node.output.size) > _SMALL:
        return None
    x, bound = reads(comparison)
    if bound.scalar != 0 or x.dtype != np.float32 or x.known_shape != node.output.shape:
        return None
    return replace(node, op="HardSigmoid", inputs=[x], attributes={"alpha": 2.0**127, "beta": 0.0})


def _without_reshaped_bias(node: Node, read_once: ReadOnce) -> Node | None:
    """Gemm broadcasts a row as well as a vector."""
    reshape = read_once(reads(node)[2], "Reshape") if len(node.inputs) == 3 else None
    is_vector = reshape and reshape.output.rank == 1
    if reshape and is_vector and reshape.inputs[0].known_shape == (1, *reshape.output.shape):
        return replace(node, inputs=[*node.inputs[:2], reshape.inputs[0]])
    return None


def _column_sums(node: Node, read_once: ReadOnce) -> Node | None:
    """A bias's gradient. A product with ones takes half the time."""
    x = reads(node)[0]
    if x.known_shape is None or x.rank != 2 or listed(node.input(1)) != [0] or not node["keepdims"]:
        return None
    if not is_static(x.shape) or x.size == 0:
        return None
    ones = x.graph.constant(np.ones([1, cast(int, x.shape[0])]), x.dtype)
    return replace(node, op="Gemm", inputs=[ones, x], attributes={})


def _transposed_ahead(node: Node, read_once: ReadOnce) -> Node | None:
    """Gemm would transpose A anew for each panel of B, which costs a third more."""
    if not node["transA"] or cast(int, node.output.shape[1]) <= _COLUMNS_IN_A_PANEL:
        return _without_reshaped_bias(node, read_once)
    (left,) = node.graph.add_node("Transpose", node.inputs[:1], {"perm": [1, 0]})
    return replace(
        node, inputs=[left, *node.inputs[1:]], attributes=node.attributes | {"transA": 0}
    )


_SWAPS: dict[str, Callable[[Node, ReadOnce], Node | None]] = {
    "Add": _scaled_sum,
    "Cast": _step_function,
    "Gemm": _transposed_ahead,
    "ReduceSum": _column_sums,
    "Sub": _scaled_sum,
}
