"""Has cuBLAS read a batched matmul's operands where they lie, before any transpose or scale.

The runtime's own pass for this is wrong where an operand is a vector.
"""

from typing import NamedTuple

import numpy as np

from ortdata._backends.compilation import Compilation
from ortdata._backends.fusion import scale_of
from ortdata._ir import RUNTIME_DOMAIN, Node, Tensor, computing, reads, rewrite


class _Operand(NamedTuple):
    source: Tensor
    scale: float = 1.0
    swaps_last_axes: bool = False
    # The first axis moves behind the other batch axes, as for steps that come before rows.
    moves_first_axis: bool = False


def read_operands_in_place(unit: Compilation) -> Compilation:
    rewrite(computing(unit.outputs.values()), _strided)
    return unit


def _strided(node: Node) -> list[Tensor] | None:
    is_matmul = (node.op, node.domain) == ("MatMul", "") and node.output.dtype == np.float32
    if not is_matmul or any(len(x.known_shape or ()) < 2 for x in reads(node)):
        return None
    left, right = reads(node)
    a, b = (_operand(x, may_move_first_axis=left.rank == right.rank) for x in (left, right))
    attributes = {
        "alpha": a.scale * b.scale,
        "transA": int(a.swaps_last_axes),
        "transB": int(b.swaps_last_axes),
        "transBatchA": int(a.moves_first_axis),
        "transBatchB": int(b.moves_first_axis),
    }
    inputs, shapes = [a.source, b.source], [node.output.own_shape]
    return node.graph.add_node("FusedMatMul", inputs, attributes, shapes, domain=RUNTIME_DOMAIN)


def _operand(x: Tensor, may_move_first_axis: bool) -> _Operand:
    """x as the kernel can read it from an earlier tensor."""
    source, scale, order = x, 1.0, list(range(x.rank))
    best = _Operand(x)
    while (node := source.node) is not None:
        if (factor := scale_of(node)) is not None:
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
