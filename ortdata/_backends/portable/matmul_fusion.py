"""Merges the transposes and scales around a batched product into the runtime's FusedMatMul.

The runtime's own pass for this is wrong where an operand is a vector.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ortdata._ir import Node, ReadOnce, Tensor, reads, rewritten

_OP, _DOMAIN = "FusedMatMul", "com.microsoft"


class _Operand(NamedTuple):
    source: Tensor
    scale: float = 1.0
    swaps_last_axes: bool = False
    # The first axis moves behind the other batch axes, as for steps that come before rows.
    moves_first_axis: bool = False


def fuse_matmuls(nodes: Sequence[Node], outputs: Sequence[Tensor]) -> list[Node]:
    return rewritten(nodes, outputs, _fused)


def _fused(node: Node, read_once: ReadOnce) -> Node | None:
    if _is_fusable(node):
        return _with_operands(node)
    if (scale := _scale(node)) is not None:
        x = reads(node)[0]
        inner = read_once(x, "MatMul") or read_once(x, _OP)
        if inner and (inner.op == _OP or _is_fusable(inner)):
            attributes = inner.attributes | {"alpha": inner.attributes.get("alpha", 1.0) * scale}
            return replace(
                inner, op=_OP, domain=_DOMAIN, attributes=attributes, outputs=node.outputs
            )
    return None


def _is_fusable(node: Node) -> bool:
    is_product = (node.op, node.domain) == ("MatMul", "") and node.output.dtype == np.float32
    return is_product and all(len(x.known_shape or ()) >= 2 for x in reads(node))


def _with_operands(node: Node) -> Node | None:
    left, right = reads(node)
    a, b = (_operand(x, may_move_first_axis=left.rank == right.rank) for x in (left, right))
    if a.source is left and b.source is right:
        return None
    attributes = {
        "alpha": a.scale * b.scale,
        "transA": int(a.swaps_last_axes),
        "transB": int(b.swaps_last_axes),
        "transBatchA": int(a.moves_first_axis),
        "transBatchB": int(b.moves_first_axis),
    }
    inputs = [a.source, b.source]
    return replace(node, op=_OP, domain=_DOMAIN, inputs=inputs, attributes=attributes)


def _operand(x: Tensor, may_move_first_axis: bool) -> _Operand:
    """x as the kernel can read it from an earlier tensor."""
    source, scale, order = x, 1.0, list(range(x.rank))
    best = _Operand(x)
    while (node := source.node) is not None:
        if (factor := _scale(node)) is not None:
            scale *= factor
        elif (node.op, node.domain) == ("Transpose", "") and node["perm"]:
            order = [node["perm"][axis] for axis in order]
        else:
            break
        source = reads(node)[0]
        batch, last = order[:-2], order[-2:]
        moves = may_move_first_axis and x.rank > 2 and batch == list(range(1, x.rank - 1))
        if source.known_shape is not None and (moves or batch == list(range(x.rank - 2))):
            best = _Operand(source, scale, last[0] > last[1], moves)
    return best


def _scale(node: Node) -> float | None:
    """The factor, if the node only multiplies its first input by a number of a moderate size."""
    if node.op not in ("Mul", "Div") or node.domain or node.output.dtype != np.float32:
        return None
    x, factor = reads(node)
    if factor.scalar is None or x.known_shape is None or factor.rank > x.rank:
        return None
    if not 1e-6 < abs(factor.scalar) < 1e6:
        return None
    return factor.scalar if node.op == "Mul" else 1 / factor.scalar
